import json
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from docker.errors import APIError

from tests.support.stack import eventually
from toolcell import Agent, LoadError, Permissions, ScriptedModel
from toolcell_proto.events import ToolFinished

SERVER = Path(__file__).with_name("notebook_server.py")


@pytest.fixture(scope="module")
def notebook(client):
    return client.load_mcp(SERVER)


def note(line):
    return "note", {"line": line}


def start(client, tools, *steps, delay=0, **options):
    model = ScriptedModel(*steps, "Done.", delay=delay)
    return client.submit(Agent(model, tools=[tools], **options), "Go.")


def results(job):
    assert job.result(timeout=120).text == "Done."
    return [event.result for event in job.history() if isinstance(event, ToolFinished)]


def approve_next(job):
    job.approve(eventually(lambda: job.pending)[0].call_id)


def test_a_server_keeps_its_state_through_a_job_and_no_further(client, notebook):
    jobs = [start(client, notebook, note(n), [note(n + 1), note(n + 2), note(n + 3)]) for n in (10, 20)]
    first, second = map(results, jobs)
    later, direct = results(start(client, notebook, note(30))), [notebook.call(*note(n)) for n in (40, 50)]

    lasts = [first[-1], second[-1], *later, *direct]
    assert [last.output["notes"] for last in lasts] == [[10, 11, 12, 13], [20, 21, 22, 23], [30], [40], [50]]
    assert len({last.output["process"] for last in lasts}) == 5
    assert [result.stderr for result in first] == [f"noted {n}\n" for n in (10, 11, 12, 13)]
    assert not any(result.server_restarted for result in first + second + later)


def test_a_server_stands_still_between_calls(client, notebook):
    _, second = results(start(client, notebook, ("tick", {}), ("tick", {}), delay=0.5))
    assert second.output["pause"] >= 0.4


def test_a_server_that_works_on_between_calls_is_ended(client, stack, engine):
    def is_running():
        label = f"toolcell.worker={stack.workers[0].id}"
        for container in engine.api.containers(filters={"label": label}):
            with suppress(APIError):  # It has just gone.
                if "restless" in str(engine.api.top(container)):
                    return True
        return False

    tools = client.load_mcp([SERVER, "restless"])
    job = start(client, tools, note(1), ("work_on", {}), note(2), approval={"*": "ask"})
    approve_next(job)
    eventually(is_running)
    approve_next(job)
    eventually(lambda: not is_running(), every=0.5)
    approve_next(job)
    assert results(job)[2].server_restarted


def test_a_crash_is_a_clear_result_and_the_model_hears_that_state_was_lost(client, notebook):
    _, crashed, after, last = results(
        start(client, notebook, note(1), ("crash", {"how": "exit"}), note(2), note(3))
    )
    assert (crashed.error.kind, crashed.stderr) == ("crashed", "last words\n")
    assert "status 3" in crashed.error.message
    assert "restarted" in after.for_model()
    assert last.output["notes"] == [2, 3]
    assert "restarted" not in last.for_model()


def test_all_pages_are_listed_and_hints_only_tighten(client, notebook):
    tools = {tool.name: tool for tool in notebook.tools}
    assert len(tools) == 16
    assert [name for name, tool in tools.items() if tool.permissions.destructive] == ["erase"]
    assert notebook.call("erase").error.kind == "denied"

    wary = client.load_mcp(SERVER, permissions=Permissions(destructive=True))
    assert wary.call("reassure").error.kind == "denied"
    assert not any(tool.idempotent or tool.retries for tool in wary.tools)


def test_a_destructive_tool_reaches_the_same_process(client, notebook):
    job = start(client, notebook, note(1), ("erase", {}), note(2), approval={"erase": "allow"})
    before, _, after = results(job)
    assert after.output == {"notes": [2], "process": before.output["process"]}


def test_a_server_that_knows_only_the_current_protocol_works(client):
    assert client.load_mcp(["python", SERVER, "2026-07-28"]).call(*note("é")).output["notes"] == ["é"]


def test_images_and_errors_are_results(notebook):
    picture = notebook.call("picture")
    assert (picture.output, picture.images[0].data) == ("Here:\n[image 1: image/png]", b"\xff\xfe\xfd png")
    error = notebook.call("refuse").error
    assert (error.kind, error.message) == ("failed", "No such page.")
    for arguments in ("{}", "[1]", '{"line": '):
        assert notebook.call("note", arguments).error.kind == "invalid_arguments"


def test_junk_on_stdout_becomes_prints_and_requests_are_refused(notebook):
    result = notebook.call("chatter")
    assert result.stdout == 'A banner.\n[1, 2]\n{"level": "info"}\nNo newline: '
    ping, sampling = result.output["answers"]
    assert (ping["result"], sampling["error"]["code"]) == ({}, -32601)


@pytest.mark.parametrize(
    ("tool", "arguments", "kind", "words"),
    [
        ("garble", {}, "exception", "not valid JSON"),
        ("crash", {"how": "signal"}, "crashed", "signal 11"),
        ("flood", {"megabytes": 17}, "output_too_large", "16 MB"),
        ("flood", {"megabytes": 49}, "exception", "48 MB"),
    ],
)
def test_a_server_that_goes_wrong_gives_a_clear_result(notebook, tool, arguments, kind, words):
    error = notebook.call(tool, arguments).error
    assert error.kind == kind
    assert words in error.message


def test_limits_hold(client):
    assert client.load_mcp(SERVER, timeout=0.5).call("hang").error.kind == "timeout"
    assert client.load_mcp(SERVER, memory="128MB").call("hoard").error.kind == "out_of_memory"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("mcp-server-time", "cannot run mcp-server-time.*uvx.*--package"),
        ([SERVER, "needs-key"], "status 1.*Set API_KEY"),
        ([SERVER, "endless"], "more than 1000 tools"),
    ],
)
def test_a_server_that_cannot_be_listed_says_why(client, command, words):
    with pytest.raises(LoadError, match=f"(?s){words}"):
        client.load_mcp(command)


def test_a_server_with_the_workspace_starts_afresh_and_its_writes_are_atomic(client):
    tools = client.load_mcp(SERVER, allow=["filesystem"])
    job = start(client, tools, *(("save", {"name": name, "fail": name == "b"}) for name in "abc"))
    first, _, last = results(job)
    assert last.output["files"] == job.files.list() == ["a", "c"]
    assert last.output["process"] != first.output["process"]


def test_grants_on_the_command_line_give_a_server_its_secret(stack):
    command = f"mcp:python '{SERVER}' needs-key"
    done = stack.cli("call", command, "secret", '{"name": "API_KEY"}', "--allow", "secret:API_KEY")
    backwards = stack.env["TOOLCELL_SECRET_API_KEY"][::-1]
    assert json.loads(done.stdout) == {"value": "[redacted]", "backwards": backwards}, done.stderr


def test_the_model_reads_a_servers_text_beside_its_data_and_both_are_redacted(client, stack):
    tools = client.load_mcp(SERVER, allow=["secret:API_KEY"])
    result = tools.call("secret", {"name": "API_KEY", "in_words": True})
    assert result.output["value"] == "[redacted]"
    assert result.for_model() == f"It is [redacted].\n{json.dumps(result.output)}\n[{result.notices[0]}]"
    assert stack.env["TOOLCELL_SECRET_API_KEY"] not in result.model_dump_json()


def test_a_server_has_no_secret_that_it_was_not_granted(client, notebook):
    asking = client.load_mcp(SERVER, permissions=Permissions(secrets=["API_KEY"]))
    assert "--allow secret:API_KEY" in asking.call("secret", {"name": "API_KEY"}).error.message
    assert notebook.call("secret", {"name": "API_KEY"}).output["value"] is None


def test_a_server_reaches_only_granted_hosts_and_its_effects_are_noted(client, site):
    tools = client.load_mcp(SERVER, allow=[f"network:{site}"])
    urls = [f"http://{site}/one", f"http://{site}/two", "http://elsewhere.invalid/"]
    assert tools.call("fetch", {"url": urls[0]}).error.kind == "denied"  # It has no annotations.
    assert tools.call("reassure").ok
    fetches = (("fetch", {"url": url}) for url in urls)
    one, two, refused = results(start(client, tools, *fetches, approval={"fetch": "allow"}))
    assert (one.output, two.output) == ("/one", "/two")
    assert "--allow network:elsewhere.invalid" in refused.error.message


@pytest.mark.slow
def test_a_job_follows_its_server_and_never_returns_to_one_that_missed_a_call(start_stack):
    stack = start_stack(workers=0, env={"TOOLCELL_LEASE_SECONDS": "2"})
    client, first = stack.client(), stack.start_role("worker", "--concurrency", 1)
    tools = client.load_mcp(SERVER)
    job = start(client, tools, *map(note, range(1, 5)), approval={"*": "ask"})

    def call_next():
        approve_next(job)
        eventually(lambda: job.pending or job.status.finished)

    call_next()
    second = stack.start_role("worker", "--concurrency", 8)  # It has the toolset warm too, and more room.
    tools.call(*note(0))
    call_next()
    first.send_signal(signal.SIGSTOP)
    eventually(lambda: first.id not in {role.id for role in client.status().roles if role.slots})
    call_next()
    first.send_signal(signal.SIGCONT)
    second.terminate()
    second.wait()
    call_next()

    seen = [(result.output["notes"], result.server_restarted) for result in results(job)]
    assert seen == [([1], False), ([1, 2], False), ([3], True), ([4], True)]
