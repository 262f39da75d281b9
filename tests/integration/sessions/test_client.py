"""Sessions as a program opens, uses, copies and closes them, and as agents and MCP clients get them."""

import asyncio
import io
import os
import subprocess
import sys

import pytest

from tests.support.stack import eventually
from toolcell import Agent, AsyncClient, NotFoundError, ScriptedModel, UsageError, code_tools

MODELS_TOOLS = {
    "run_python",
    "run_shell",
    "read_file",
    "write_file",
    "edit_file",
    "list_files",
    "search_files",
}


def printed(result):
    assert result.ok, result.error
    return result.output["stdout"].strip()


def wait_for(name):
    return f"until [ -e {name} ]; do sleep 0.01; done"


def test_a_session_keeps_its_state_and_leaves_its_files(client):
    with client.session(files=client.workspace({"in.txt": "41"})) as session:
        session.run_python("x = int(open('in.txt').read())")
        assert printed(session.run_python("x + 1")) == "42"
        session.run_shell("cp in.txt out.txt")
    session.close()

    session.files.write("after.txt", "42")
    assert (session.files.read("out.txt"), session.files.read("after.txt")) == (b"41", b"42")
    for use in (
        lambda: session.run_python("x"),
        lambda: client.session(id=session.id),
        lambda: client.submit(Agent(ScriptedModel("Done."), tools=[session.tools]), "Go."),
        session.fork,
    ):
        with pytest.raises(NotFoundError, match="was closed"):
            use()
    session.files.delete()
    with pytest.raises(NotFoundError):
        session.files.list()


def test_a_session_is_found_only_by_its_tenant(stack, shared_session):
    shared_session.run_python("found = 'yes'")
    other, stranger = stack.client(), stack.client("stranger")
    assert printed(other.session(id=shared_session.id).run_python("print(found)")) == "yes"
    assert (
        printed(other.toolset(shared_session.tools.id).call("run_python", {"code": "print(found)"})) == "yes"
    )
    assert shared_session.id in [each.id for each in other.sessions()]
    assert stranger.sessions() == []
    with pytest.raises(NotFoundError):
        stranger.session(id=shared_session.id)
    with pytest.raises(UsageError, match="only its id"):
        other.session(id=shared_session.id, allow=["network"])


def test_a_client_closes_the_sessions_that_it_made_unless_they_are_kept(stack):
    owner, finder = stack.client("owner"), stack.client("owner")
    made, kept = owner.session(), owner.session(keep=True)
    finder.session(id=made.id)
    finder.close()
    assert len(owner.sessions()) == 2
    owner.close()
    assert [each.id for each in stack.client("owner").sessions()] == [kept.id]
    kept.close()


@pytest.mark.slow
def test_a_session_ends_with_a_program_that_never_closes_its_client(stack):
    program = "import toolcell; print(toolcell.Client(tenant='careless').session())"
    assert b"<Session" in subprocess.check_output([sys.executable, "-c", program], env=os.environ | stack.env)
    assert stack.client("careless").sessions() == []


@pytest.mark.parametrize(
    ("options", "words"),
    [({"memory": "100GB"}, "at most"), ({"disk": "1MB", "files": {"big": bytes(2 * 1024**2)}}, "disk")],
)
@pytest.mark.slow
def test_a_session_that_is_refused_raises_at_once_and_leaves_nothing(stack, options, words):
    client = stack.client("refused")
    with pytest.raises(UsageError, match=words):
        client.session(**options)
    assert client.sessions() == []
    assert not list(stack.redis.connection.hscan_iter("toolcell:workspaces", "refused/*"))


@pytest.mark.slow
def test_env_is_there_for_cells_and_commands(client):
    with client.session(env={"TZ": "XYZ-3", "ODD": "a'\n\"é"}) as session:
        assert printed(session.run_python("import time; print(time.strftime('%z'))")) == "+0300"
        assert printed(session.run_shell('printf %s "$ODD"')) == "a'\n\"é"


def test_a_call_may_have_less_time_than_the_session_allows_but_not_more(shared_session):
    assert shared_session.run_python("while True: pass", timeout=0.2).error.kind == "timeout"
    with pytest.raises(UsageError, match="60 at most"):
        shared_session.run_python("1", timeout=61)
    with pytest.raises(UsageError, match="above 0"):
        shared_session.run_shell("true", timeout=0)


@pytest.mark.parametrize("tool", ["run_shell", "run_python"])
def test_output_arrives_while_a_call_runs_and_only_once(shared_session, tool):
    pieces, flag = [], f"/tmp/seen-{tool}"

    def on_output(piece):
        pieces.append(piece)
        shared_session.files.write(flag, "")

    code = f"echo first; {wait_for(flag)}; echo second; echo third >&2"
    if tool == "run_python":
        code = f"import os; _ = os.system({code!r})"
    assert getattr(shared_session, tool)(code, on_output=on_output, timeout=20).ok
    texts = ["".join(each.text for each in pieces if each.stream == name) for name in ("stdout", "stderr")]
    assert texts == ["first\nsecond\n", "third\n"]


def test_a_key_belongs_to_one_session(session):
    arguments = {"command": "echo x >> /tmp/keyed; wc -l < /tmp/keyed"}
    with session.fork() as other:
        other.run_shell("echo x > /tmp/keyed")
        results = [each.tools.call("run_shell", arguments, key="k") for each in (session, other, session)]
    assert list(map(printed, results)) == ["1", "2", "1"]


def test_a_sessions_tools_serve_agents_and_other_loops(client, shared_session):
    tools = shared_session.tools
    assert {tool.name for tool in tools.tools} == MODELS_TOOLS
    assert tools.call("run_command", {"command": "true"}).error.kind == "unknown_tool"

    [run_python] = tools.only("run_python").functions()
    run_python("count = 1")
    model = ScriptedModel(("run_python", {"code": "count += 1; open('by-agent', 'w').close()"}), "Done.")
    assert Agent(model, tools=[tools]).run("Count.").ok
    assert printed(shared_session.run_python("count")) == "2"
    assert "by-agent" in shared_session.files.list()

    with pytest.raises(UsageError, match=r"session\.files\.write"):
        tools.call("list_files", workspace=client.workspace())
    with pytest.raises(UsageError, match=r"session\.files\.write"):
        client.submit(Agent(model, tools=[tools]), "Count.", files={"a": "1"})


def test_files_are_read_and_written_while_a_command_runs(shared_session):
    def on_output(_):
        shared_session.files.write("new/reply", shared_session.files.read("early") + b"2")

    command = f"printf é > early; echo written >&2; {wait_for('new/reply')}; cp new/reply late"
    assert shared_session.run_shell(command, on_output=on_output, timeout=20).ok
    assert shared_session.files.read("late") == "é2".encode()


def test_what_a_background_process_wrote_is_read(client, shared_session):
    shared_session.run_shell("(sleep 0.1; echo late > late.txt; touch /tmp/wrote) &")
    eventually(lambda: "late.txt" in shared_session.files.list(), 20)
    shared_session.files.remove("late.txt")
    assert shared_session.run_shell("test -e late.txt").output["exit_code"] == 1


@pytest.mark.parametrize("path", ["/tmp/deep/a b é", "deep/a b é"])
@pytest.mark.parametrize("size", [0, 4 * 1024**2, 4 * 1024**2 + 1])
def test_a_file_of_any_size_goes_in_and_out_and_keeps_its_mode(shared_session, path, size):
    data = os.urandom(size)
    shared_session.files.write(path, "old")
    shared_session.run_shell(["chmod", "700", path])
    shared_session.files.write(path, io.BytesIO(data))
    assert shared_session.files.read(path) == data
    assert printed(shared_session.run_shell(["stat", "-c", "%s %a", path])) == f"{size} 700"
    assert printed(shared_session.run_shell(["ls", "-A", os.path.dirname(path)])) == "a b é"  # noqa: PTH120


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/tmp", IsADirectoryError),
        ("/tmp/closed", PermissionError),
        ("/tmp/closed/a", NotADirectoryError),
        ("/tmp/pipe", OSError),
        ("/dev/zero", OSError),
    ],
)
def test_a_path_that_the_sandbox_refuses_has_the_systems_error_as_its_cause(shared_session, path, cause):
    shared_session.run_shell("mkfifo /tmp/pipe; touch /tmp/closed; chmod 0 /tmp/closed")
    for use in (shared_session.files.read, lambda path: shared_session.files.write(path, "")):
        with pytest.raises(UsageError, match=path) as caught:
            use(path)
        assert type(caught.value.__cause__) is cause


def test_a_missing_file_is_not_found(shared_session):
    for path in ("/tmp/missing", "missing"):
        with pytest.raises(NotFoundError):
            shared_session.files.read(path)


def test_a_fork_is_independent_and_names_what_it_did_not_get(session):
    session.run_python("items = [1]")
    session.run_shell("echo a > here; echo b > /tmp/there; sleep 600 &")
    with session.fork() as copy:
        first = copy.run_python("items.append(2); items")
        assert (printed(first), first.lost.processes) == ("[1, 2]", ("sleep 600",))
        assert printed(copy.run_shell("cat here /tmp/there; rm here /tmp/there")) == "a\nb"
    kept = session.run_python("items")
    assert (printed(kept), kept.lost) == ("[1]", None)
    assert printed(session.run_shell("cat here /tmp/there")) == "a\nb"


def test_an_async_session_takes_gathered_cells_in_order(stack):
    async def main():
        pieces = []

        async def on_output(piece):
            pieces.append(piece.text)

        async with AsyncClient(settings=stack.settings()) as client, client.session() as session:
            await asyncio.gather(*map(session.run_python, ["a = []", *(f"a.append({n})" for n in range(8))]))
            async with await asyncio.create_task(session.fork()) as copy:
                await copy.run_python("print(*a)", on_output=on_output)
        assert "".join(pieces) == "0 1 2 3 4 5 6 7\n"

    asyncio.run(main())


def test_an_agents_code_tools_last_through_a_conversation_and_no_further(client):
    def ask(code, **options):
        model = ScriptedModel(("run_python", {"code": code}), "{{results[-1].stdout}}")
        job = client.submit(Agent(model, tools=[code_tools()]), "Go.", **options)
        assert job.result().ok
        return job

    first = ask("x = 41; open('a', 'w').close(); x")
    assert {tool.name for tool in first.spec().agent.toolsets[0].tools} == MODELS_TOOLS
    assert ask("import os; x + 1, os.listdir()", after=first).result().text == "(42, ['a'])\n"
    assert ask("'x' in globals()").result().text == "False\n"


@pytest.mark.parametrize(
    ("own", "agents", "network", "packages"),
    [([], ["network"], False, False), (["network:a.com"], ["network", "packages"], ("a.com",), True)],
)
def test_the_code_tools_take_only_packages_from_an_agents_grants(client, own, agents, network, packages):
    job = client.submit(Agent(ScriptedModel("Hi."), tools=[code_tools(allow=own)], allow=agents), "Hello.")
    tools = job.spec().agent.toolsets[0].tools
    assert {(tool.permissions.network, tool.permissions.packages) for tool in tools} == {(network, packages)}
    description = next(tool.description for tool in tools if tool.name == "run_shell")
    assert ("only a.com" in description, "`pip install` works" in description) == (bool(network), packages)


def test_a_closed_session_leaves_no_result_in_redis(stack):
    def results():
        return set(stack.redis.connection.scan_iter("toolcell:result:*"))

    with stack.client().session() as session:
        before = results()
        for _ in range(40):
            session.run_python("1")
        assert len(results() - before) < 32
    assert results() <= before
