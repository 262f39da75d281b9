import json
import os
import subprocess
import sys

import pytest

from tests.support.providers import ProviderServer, Say

pytestmark = pytest.mark.slow

MODEL = ("--model", "google:gemini-3.8-flash")


@pytest.fixture(scope="module")
def provider():
    with ProviderServer() as server:
        yield server


@pytest.fixture(scope="module")
def stack(start_module_stack, provider):
    return start_module_stack(env=provider.env, workers=0, orchestrators=0)


def test_status_says_why_a_job_waits_and_cancel_ends_it(stack):
    job = stack.cli("submit", "Wait for me.", *MODEL).stdout.strip()
    assert "no orchestrator serves the queue 'steps'" in stack.cli("status", job).stdout
    queues = json.loads(stack.cli("status", "--json").stdout)["queues"]
    assert {queue["name"]: queue["depth"] for queue in queues}["steps"] == 1

    assert json.loads(stack.cli("cancel", job, "--json").stdout) == {"id": job, "status": "cancelled"}
    assert [job, "cancelled"] == stack.cli("jobs").stdout.splitlines()[1].split()[:2]
    watched = stack.cli("watch", job, "--json")
    assert (watched.returncode, json.loads(watched.stdout.splitlines()[-1])["type"]) == (1, "finish")


def test_watching_a_group_says_why_it_stands_still(stack):
    stack.cli("submit", "-", "--group", "stuck", *MODEL, input="From a pipe.")
    command = [sys.executable, "-m", "toolcell", "watch", "--group", "stuck"]
    with subprocess.Popen(command, env=os.environ | stack.env, stderr=subprocess.PIPE, text=True) as watching:
        try:
            assert "no orchestrator serves" in watching.stderr.readline()
        finally:
            watching.kill()
            [job] = stack.client().jobs(group="stuck")
            job.cancel()
    assert job.summary.title == "From a pipe."


def test_a_file_of_jobs_runs_once_and_its_results_are_exported(stack, provider, tmp_path):
    def repeat(request):
        return Say(request.body["contents"][0]["parts"][0]["text"].upper())

    provider.expect(*[repeat] * 4)
    stack.start_role("orchestrator", wait=False)
    path, exported = tmp_path / "my jobs.jsonl", tmp_path / "results.jsonl"
    submit = ("submit", "--jsonl", path, "--group", "shouts", "--json", *MODEL)
    lines = ['"café"', "", '{"prompt": "two", "context": {"row": 2}}', '"café"']

    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert json.loads(stack.cli(*submit).stdout)["submitted"] == 3
    path.write_text("\n".join(['"new"', *lines]), "utf-8")
    assert json.loads(stack.cli(*submit).stdout) == {
        "group": "shouts",
        "submitted": 1,
        "already_submitted": 3,
    }

    assert stack.cli("watch", "--group", "shouts").stdout == "4 succeeded\n"
    stack.cli("jobs", "--group", "shouts", "--export", exported)
    results = [json.loads(line) for line in exported.read_text().splitlines()]
    assert [result["text"] for result in results] == ["CAFÉ", "TWO", "CAFÉ", "NEW"]
    assert (results[1]["context"], len(provider.requests)) == ({"row": 2}, 4)


def test_a_bad_line_is_named_before_anything_is_submitted(stack, tmp_path):
    (path := tmp_path / "jobs.jsonl").write_text('"fine"\n\n{"promt": "typo"}\n')
    failed = stack.cli("submit", "--jsonl", path, "--group", "typos", *MODEL)

    assert (failed.returncode, "line 3" in failed.stderr, "promt" in failed.stderr) == (2, True, True)
    assert stack.client().jobs(group="typos") == []


def test_a_misspelt_group_is_an_error_and_spares_the_last_export(stack, tmp_path):
    (exported := tmp_path / "results.jsonl").write_text("precious")
    for command in (("jobs", "--export", exported), ("cancel",)):
        failed = stack.cli(*command, "--group", "shuots")
        assert (failed.returncode, "no jobs in the group" in failed.stderr) == (2, True)
    assert exported.read_text() == "precious"
