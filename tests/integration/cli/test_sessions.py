import asyncio
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from tests.support.cells import FETCH, PICTURE, SHOW_PICTURE
from tests.support.providers import ProviderServer, Say
from tests.support.stack import eventually, run_cli
from toolcell import NotFoundError

pytestmark = pytest.mark.slow


class Terminal:
    """`toolcell session` on a terminal of its own, so that Ctrl-C is a signal as it is for a person."""

    def __init__(self, env, *arguments):
        self._master, slave = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", sys.executable, "-m", "toolcell", "session", *map(str, arguments)],
            env={**os.environ, **env, "TERM": "xterm"},
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        os.close(slave)
        self._unread = b""

    def __enter__(self):
        self.id = re.search("Session ([0-9a-f]+)", self.read_until(">>> "))[1]
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._master], [], [], 120)[0], self._unread
            self._unread += os.read(self._master, 65536)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def press(self, keys, until=">>> "):
        os.write(self._master, keys.encode())
        return self.read_until(until)


def test_a_person_works_at_the_prompt(stack, client, tmp_path):
    (tmp_path / "my café.txt").write_text("given")
    out = tmp_path / "results"
    with Terminal(stack.env, "--file", tmp_path / "my café.txt", "--out", out) as terminal:
        terminal.press("def double(n):\r", "... ")
        terminal.press("    return 2 * n\r", "... ")
        terminal.press("\r")
        assert "42\r\n" in terminal.press("double(21)\r")
        assert "422\r\n" in terminal.press("\x1b[A\x1b[D1\r")  # Up, left: the last line, edited.
        assert "given" in terminal.press("!cat my*\r")
        pasted = "def f():\n    n = 50\n\n    return n + 5\nf()"
        assert "55\r\n" in terminal.press(f"\x1b[200~{pasted}\x1b[201~\r")

        terminal.press("import time; kept = 7; print(6 * 11); time.sleep(280)\r", "66\r\n")
        assert "Cancelled" in terminal.press("\x03")
        assert "77\r\n" in terminal.press("kept * 11\r")

        shown = terminal.press("print('\\033]0;title\\a')\r")
        assert "\\x1b]0;title\\x07" in shown and "\x1b]" not in shown
        assert (
            Path(re.search(r"Figure: (.*\.png)", terminal.press(f"{SHOW_PICTURE}\r"))[1]).read_bytes()
            == PICTURE
        )

        terminal.press("open('made', 'w').write('here')\r")
        shown = terminal.press("import os; last = 1; os._exit(1)\r") + terminal.press("1\r")
        assert "Lost: " in shown
        terminal.press("\x04", "Saved 2 files")
        assert terminal.process.wait(60) == 0
    assert (out / "made").read_text() == "here"
    with pytest.raises(NotFoundError):
        client.session(id=terminal.id)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)])
def test_a_prompt_that_is_told_to_end_closes_its_session(stack, client, number):
    with Terminal(stack.env) as terminal:
        # Python's readline misses a signal that comes between showing the prompt and waiting for a key.
        eventually(lambda: "(sleeping)" in Path(f"/proc/{terminal.process.pid}/status").read_text())
        terminal.process.send_signal(number)
        assert terminal.process.wait(60) == 128 + number
    with pytest.raises(NotFoundError):
        client.session(id=terminal.id)


def test_piped_code_gives_its_output_and_exit_code_and_a_refusal_names_the_flag(stack):
    code = f"\ufeffimport os\r\nprint(os.environ['A'])\r\ntry: {FETCH}\r\nexcept OSError: exit(3)\r\n"
    ran = stack.cli("session", "--env", "A=b=é", input=code)
    assert (ran.returncode, ran.stdout) == (3, "b=é\n"), ran.stderr
    assert "--allow network:shop.invalid" in ran.stderr


def test_a_pipe_gets_the_output_as_it_is_and_a_cut_is_reported(stack):
    code = r"print('a\rb\r\n\x1b', *range(30_000))"
    command = [sys.executable, "-m", "toolcell", "session", "-c", code]
    ran = subprocess.run(command, env={**os.environ, **stack.env}, capture_output=True, check=True)
    assert re.search(rb"stdout was cut: [\d,]+ bytes", ran.stderr)
    assert ran.stdout.startswith(b"a\rb\r\n\x1b 0 1 2")


def test_what_was_saved_is_downloaded_when_the_last_changes_are_lost(stack, tmp_path):
    (tmp_path / "given").write_text("1")
    options = "--disk", "16MB", "--file", tmp_path / "given", "--out", tmp_path / "out"
    ran = stack.cli("session", *options, "-c", "!truncate -s 10M a b")
    assert ran.returncode == 1 and "are lost" in ran.stderr
    assert (tmp_path / "out" / "given").read_text() == "1"


def test_a_kept_session_is_listed_attached_to_forked_and_closed(stack):
    def cli(*arguments):
        return stack.cli(*arguments, env={"TOOLCELL_TENANT": "keeper"})

    id = cli("session", "--keep", "--allow", "network:shop.invalid").stdout.strip()
    assert cli("session", id, "-c", "total = 42\n!echo in > a; echo out > /tmp/a").returncode == 0
    assert re.search(rf"{id} +awake .*network:shop.invalid", cli("sessions").stdout)
    assert cli("files", id, "/tmp/a").stdout == "out\n"

    fork = cli("sessions", "--fork", id).stdout.strip()
    assert json.loads(cli("session", fork, "-c", "total", "--json").stdout)["output"]["stdout"] == "42\n"
    cli("sessions", "--close", id, "--close", fork)
    assert cli("files", id, "a").stdout == "in\n"
    assert cli("session", id).returncode == 2


def test_a_kept_session_outlives_an_embedded_stack(engine, tmp_path):
    env = {"TOOLCELL_HOME": str(tmp_path)}
    with Terminal(env, "--keep") as terminal:
        terminal.press("import time; total = 42; print(6 * 11); time.sleep(280)\r", "66\r\n")
        terminal.press("\x03")
        terminal.press("\x04", f"toolcell session {terminal.id}")
        assert terminal.process.wait(60) == 0
    ran = run_cli("session", terminal.id, "-c", "total", env=env)
    assert ran.stdout == "42\n", ran.stderr


def test_call_starts_clean_with_the_variables_given(stack):
    ran = stack.cli("call", "code", "run_shell", '{"command": "echo $A"}', "--env", "A=b")
    assert json.loads(ran.stdout)["stdout"] == "b\n"


def test_a_jobs_code_keeps_state_and_its_watcher_sees_a_flag_that_works(start_stack, tools_path):
    cells = ["total = 41", f"print(total + 1); {FETCH}"]
    with ProviderServer() as provider:
        provider.expect(*[Say(calls=[("run_python", {"code": code})]) for code in cells], Say("Done."))
        ran = start_stack(env=provider.env).cli(
            *("run", "Go.", "--model", "google:gemini-3.8-flash"),
            *("--tools", "code", "--tools", tools_path, "--allow", "network"),
        )
    assert "| 42" in ran.stderr and "--allow code=network:shop.invalid" in ran.stderr, ran.stderr


def test_the_code_of_an_mcp_connection_keeps_state(stack):
    arguments = ["-m", "toolcell", "mcp", "--tools", "code", "--env", "A=41"]
    server = StdioServerParameters(command=sys.executable, args=arguments, env={**os.environ, **stack.env})

    async def converse():
        async with Client(server) as client:
            await client.call_tool("run_python", {"code": "import os; total = int(os.environ['A'])"})
            return await client.call_tool("run_python", {"code": "total + 1"})

    assert asyncio.run(converse()).structured_content["stdout"] == "42\n"
