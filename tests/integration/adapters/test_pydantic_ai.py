"""pydantic-ai's own suite for workspaces, and what it leaves unchecked."""

from functools import partial

import anyio
import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from toolcell import UsageError
from toolcell.adapters.pydantic_ai import ToolcellBackend, ToolcellWorkspace

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def shared_backend(async_client):
    return ToolcellBackend(async_client, memory="256MB")


@pytest.fixture
def workspace(shared_backend):
    return Workspace(shared_backend)


@pytest.mark.slow
class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture(autouse=True)
    def _nothing_is_skipped(self, monkeypatch):
        monkeypatch.setattr(pytest, "skip", pytest.fail)

    @pytest.fixture
    def backend(self, shared_backend):
        return shared_backend

    @pytest.fixture
    def fresh_backend(self, async_client):
        return partial(ToolcellBackend, async_client)

    @pytest.fixture
    def attach_backend(self, async_client):
        return lambda ref: ToolcellBackend(async_client, ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await (await backend.session()).close()

        return destroy


def shell_agent(capability):
    """Its model runs the prompt as a command, and answers with the output."""

    def reply(messages, _):
        part = messages[-1].parts[-1]
        is_done = isinstance(part, ToolReturnPart)
        return ModelResponse(
            [TextPart(part.content) if is_done else ToolCallPart("sh", {"line": part.content})]
        )

    async def sh(ctx: RunContext, line: str) -> str:
        result = await ctx.workspace.run(line, shell=True)
        return result.stdout + result.stderr

    return Agent(FunctionModel(reply), tools=[sh], capabilities=[capability])


async def test_a_conversation_keeps_its_session_and_a_new_one_gets_its_own(async_client):
    agent = shell_agent(ToolcellWorkspace(async_client, files={"a.txt": b"given\n"}, env={"WORD": "more"}))

    first = await agent.run("echo $WORD >> a.txt; whoami")
    second = await agent.run("cat a.txt", message_history=first.all_messages())
    other = await agent.run("cat a.txt")

    assert (first.output, second.output, other.output) == ("nobody\n", "given\nmore\n", "given\n")
    session = await second.workspace.backend.session()
    await session.close()
    assert await session.files.read("a.txt") == b"given\nmore\n"
    with pytest.raises(WorkspaceUnavailableError, match="closed"):
        await agent.run("true", message_history=second.all_messages())


async def test_another_providers_ref_is_left_to_it(async_client):
    ref = WorkspaceRef(provider="local", id="/")

    assert ToolcellWorkspace(async_client).get_workspace(None, ref=ref) is None
    with pytest.raises(UsageError, match="not a toolcell session"):
        ToolcellBackend(async_client, ref=ref)


async def test_a_wrong_client_or_option_is_refused_where_it_is_written(client, async_client):
    with pytest.raises(UsageError, match=r"is a Client\. Give a toolcell\.AsyncClient"):
        ToolcellWorkspace(client)
    with pytest.raises(UsageError, match=r"no option package\. It has packages"):
        ToolcellWorkspace(async_client, package=["six"])


async def test_a_cancelled_first_use_leaves_no_session(async_client):
    async def ids():
        return {session.id for session in await async_client.sessions()}

    before, backend = await ids(), ToolcellBackend(async_client, memory="200MB")
    async with anyio.create_task_group() as group:
        group.start_soon(backend.working_dir)
        while await ids() <= before:
            await anyio.sleep(0.001)
        group.cancel_scope.cancel()

    with anyio.fail_after(30):
        while await ids() - before - {backend.ref and backend.ref.id}:
            await anyio.sleep(0.02)


async def test_moving_and_copying_keep_modes_and_links(workspace):
    await workspace.write_text("tree/run", "#!/bin/sh\necho ran")
    await workspace.run("chmod +x tree/run; ln -s run tree/link", shell=True)

    await workspace.copy("tree", "copied")
    await workspace.move("copied", "-moved")

    assert (await workspace.run("./-moved/run; readlink ./-moved/link", shell=True)).stdout == "ran\nrun\n"


async def test_a_copy_that_fails_leaves_nothing(workspace):
    await workspace.run("mkdir -p half/from; cd half/from; touch a b; chmod 0 b", shell=True)

    with pytest.raises(PermissionError):
        await workspace.copy("half/from", "half/to")

    assert [entry.name for entry in await workspace.list_dir("half")] == ["from"]


async def test_a_timeout_carries_what_was_printed(workspace):
    with pytest.raises(WorkspaceTimeoutError) as raised:
        await workspace.run("echo so far; sleep 60", shell=True, timeout=1)

    assert raised.value.stdout == "so far\n"


async def test_a_timeout_above_the_sessions_is_cut_to_it(workspace):
    assert (await workspace.run(["true"], timeout=10**6)).exit_code == 0


async def test_too_much_output_is_an_error_and_never_a_shortened_success(workspace):
    with pytest.raises(WorkspaceOutputLimitError, match="Send the output to a file"):
        await workspace.run("head -c 11M /dev/zero | tr '\\0' x", shell=True)


async def test_a_command_that_runs_out_of_memory_is_killed_and_says_why(workspace):
    result = await workspace.run(["python3", "-c", "import time; x = b'x' * 2**29; time.sleep(60)"])

    assert result.exit_code == 137
    assert "memory" in result.stderr


async def test_a_loss_is_told_to_the_next_command_even_after_file_operations(workspace, caplog):
    hog = "import time; x = b'x' * 2**29; time.sleep(60)"
    line = f'(until [ -e go ]; do sleep 0.05; done; exec python3 -c "{hog}") & echo $!'
    started = await workspace.run(line, shell=True)
    await workspace.write_text("go", "")

    with anyio.fail_after(60):
        while await workspace.exists(f"/proc/{started.stdout.strip()}"):
            await anyio.sleep(0.1)

    assert "time.sleep(60)" in (await workspace.run(["true"])).stderr
    assert (await workspace.run(["true"])).stderr == ""
    assert "time.sleep(60)" in caplog.text


async def test_a_write_to_the_image_is_refused_as_not_permitted(workspace):
    with pytest.raises(PermissionError, match="Read-only file system: '/etc/new'"):
        await workspace.write_text("/etc/new", "text")
