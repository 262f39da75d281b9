"""`toolcell run` and `toolcell demo`, with a terminal and without."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest

from tests.support.providers import MODELS, Say
from toolcell.cli.demo import load_demo_tools

DELETE = ("delete_file", {"path": "a.txt"})


@pytest.fixture
def arguments(tools_path, tmp_path):
    (tmp_path / "a.txt").write_text("old")
    return ["run", "Tidy up.", "--tools", tools_path, "--model", MODELS[0], "--file", tmp_path / "a.txt"]


class Terminal:
    def __init__(self, arguments, env):
        self._ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "toolcell", *arguments]
        self.process = subprocess.Popen(
            command, env=os.environ | env, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)
        self._unread = b""

    def read_to(self, words):
        while words.encode() not in self._unread:
            self._unread += os.read(self._ours, 4096)
        read, _, self._unread = self._unread.partition(words.encode())
        return read.decode()

    def type(self, line):
        os.write(self._ours, f"{line}\n".encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


def test_at_a_terminal_text_streams_and_each_approval_is_asked(agent_stack, provider, arguments, request):
    opening = Say("Let me tidy.", [("delete_file", {"path": "b.txt"}), DELETE], hold_before="tidy.")
    provider.expect(opening, Say("All tidy."))
    terminal = Terminal(arguments, agent_stack.env)
    request.addfinalizer(terminal.close)

    terminal.read_to("Let me")
    opening.resume.set()
    assert 'Approval needed: delete_file({"path": "b.txt"})' in terminal.read_to("Run it?")
    terminal.type("n")
    terminal.read_to("Reason")
    terminal.type("Not that one.")
    assert 'Approval needed: delete_file({"path": "a.txt"})' in terminal.read_to("Run it?")
    terminal.type("y")
    terminal.read_to("All tidy.")

    assert terminal.process.wait(60) == 0
    denied, deleted = provider.requests[1].results
    assert "Not that one." in denied and deleted == "deleted a.txt"


def test_without_a_terminal_it_says_how_to_approve_and_does_not_hang(
    agent_stack, client, provider, arguments
):
    provider.expect(Say(calls=[DELETE]), Say("All tidy."))

    done = agent_stack.cli(*arguments)

    assert done.returncode == 1
    call_id = re.search(r"toolcell approve (\S+)", done.stderr)[1]
    job = client.job(call_id.partition(".")[0])
    job.approve(call_id)
    assert job.result(timeout=60).text == "All tidy."


def test_the_demo_says_that_it_is_scripted_and_answers_from_real_results(agent_stack):
    done = agent_stack.cli("demo", "--json")

    assert done.returncode == 0, done.stderr
    assert [job["text"] for job in json.loads(done.stdout)["jobs"]] == [
        "15 + 27 is 42, and strawberry has 3 r's.",
        "On my second visit the counter was 1 again. The loop ended with a timeout.",
        "I deleted draft.txt. Deleting thesis.txt was denied.",
        "The longest word is painstaking.",
        "They have 3 r's in all.",
    ]
    assert "The model is scripted" in done.stderr
    assert "execute_tool sum_numbers" in done.stderr  # A line of the trace.


def test_the_demos_tools_need_no_packages_even_in_a_checkout(agent_stack):
    assert not load_demo_tools(agent_stack.client()).inner.spec.source.dependencies


def test_the_demo_with_a_real_model_stops_at_its_first_failure(agent_stack, provider):
    provider.expect(Say("It is 42."), Say(ending="blocked"))

    done = agent_stack.cli("demo", "--model", MODELS[0])

    assert done.returncode == 1 and "It is 42." in done.stdout and "blocked" in done.stderr
    assert "scripted" not in done.stdout
