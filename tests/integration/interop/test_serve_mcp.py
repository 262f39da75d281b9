"""`toolcell mcp`, with the official client."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters, types

from tests.support.stack import eventually

ORDER = {"lines": [{"item": "tea", "count": 2}, {"item": "cup"}]}
COMMAND = [sys.executable, "-m", "toolcell", "mcp", "--tools"]


@pytest.fixture
def talk(stack, shop_path):
    def talk(conversation, *flags, **options):
        words = [*COMMAND[1:], str(shop_path), *map(str, flags)]
        server = StdioServerParameters(command=COMMAND[0], args=words, env={**os.environ, **stack.env})

        async def run():
            async with Client(server, **options) as client:
                await conversation(client)

        asyncio.run(run())

    return talk


@pytest.fixture
def busy(client):
    return lambda: sum(role.busy for role in client.status().roles if role.name == "worker")


def text_of(result):
    return result.content[0].text


def test_the_official_client_lists_and_calls_tools(talk, busy, tmp_path):
    async def listing(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["shop_order"].description == "Place an order."
        assert tools["shop_order"].input_schema["required"] == ["lines"]
        hints = {
            name: {hint for hint, value in tool.annotations.model_dump().items() if value}
            for name, tool in tools.items()
        }
        assert hints["shop_order"] == {"read_only_hint", "idempotent_hint"}
        assert hints["refund"] == {"destructive_hint"}
        assert hints["rates"] == {"open_world_hint"}
        assert hints["append"] == set()

    async def results(client):
        placed = await client.call_tool("shop_order", ORDER)
        assert placed.structured_content == json.loads(text_of(placed))
        assert placed.structured_content == {"items": 3, "speed": "slow", "note": None}
        _, image = (await client.call_tool("logo")).content
        assert (image.mime_type, b64decode(image.data)) == ("image/png", b"\xff\xfe\xfd png")

    async def failures(client):
        for name, arguments, words in [
            ("whoami", {}, "Nobody is signed in"),
            ("shop_order", {"lines": 3}, "invalid_arguments"),
            ("rates", {}, "--allow network:rates.invalid"),
            ("refund", {"order_id": 7}, "cannot ask"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error
            assert words in text_of(result)
        with pytest.raises(MCPError, match="Did you mean 'logo'"):
            await client.call_tool("lego")

    async def files(client):
        await client.call_tool("append", {"name": "my list.txt", "text": "b"})
        assert text_of(await client.call_tool("append", {"name": "my list.txt", "text": "c"})) == "abc"
        assert (tmp_path / "out" / "my list.txt").read_text() == "abc"

    async def cancelling(client):
        waiting = asyncio.create_task(client.call_tool("wait"))
        await asyncio.to_thread(eventually, busy)
        assert not (await client.call_tool("shop_order", ORDER)).is_error
        waiting.cancel()
        await asyncio.to_thread(eventually, lambda: not busy(), 30)  # The tool's own timeout is 60 s.

    async def conversation(client):
        for part in (listing, results, failures, files, cancelling):
            await part(client)

    (tmp_path / "my list.txt").write_text("a")
    talk(conversation, "--file", tmp_path / "my list.txt", "--out", tmp_path / "out")


@pytest.mark.parametrize("mode", ["2026-07-28", "legacy"])
def test_a_tool_that_needs_approval_asks_through_the_client(talk, mode):
    questions = []
    answers = [
        types.ElicitResult(action="decline"),
        types.ElicitResult(action="accept", content={"approve": False}),
        types.ElicitResult(action="accept", content={"approve": True}),
    ]

    async def person(_, params):
        questions.append(params.message)
        return answers[len(questions) - 1]

    async def conversation(client):
        assert "--allow" in text_of(await client.call_tool("rates"))
        *denied, approved = [await client.call_tool("refund", {"order_id": n}) for n in range(3)]
        assert all(result.is_error and "A person denied" in text_of(result) for result in denied)
        assert text_of(approved) == "refunded 2"

    talk(conversation, mode=mode, elicitation_callback=person)
    assert questions == [f'Run refund with {{"order_id": {n}}}?' for n in range(3)]


def begin(shop_path, env, tool, arguments, **more):
    """A server that has been sent one call, by a client of the oldest version."""
    server = subprocess.Popen(
        [*COMMAND, shop_path], env={**os.environ, **env}, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    for message in (
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": tool, "arguments": arguments, **more}},
    ):
        server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        server.stdin.flush()
        if message.get("id") == 1:
            assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "toolcell"
    return server


@pytest.mark.slow
def test_stdout_holds_only_the_protocol_even_with_the_embedded_stack(engine, shop_path, tmp_path):
    with begin(shop_path, {"TOOLCELL_HOME": str(tmp_path)}, "shop_order", ORDER) as server:
        assert json.loads(server.stdout.readline())["result"]["isError"] is False
        assert server.communicate(timeout=60)[0] == b""
    assert server.returncode == 0


@pytest.mark.parametrize("ending", ["stdin", signal.SIGTERM])
@pytest.mark.slow
def test_ending_the_server_cancels_its_calls(stack, shop_path, busy, ending):
    with begin(shop_path, stack.env, "wait", {}) as server:
        eventually(busy)
        server.stdin.close() if ending == "stdin" else server.send_signal(ending)
        assert server.wait(30) == 0
        assert all(json.loads(line)["id"] == 2 for line in server.stdout)
    eventually(lambda: not busy(), 30)


def test_tools_of_one_name_are_refused_before_serving(stack, shop_path):
    done = stack.cli("mcp", "--tools", shop_path, "--tools", shop_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "both have a tool named" in done.stderr


def test_a_result_stands_when_its_files_cannot_be_copied_out(talk, tmp_path):
    async def conversation(client):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        (tmp_path / "out").write_text("in the way")
        result = await client.call_tool("append", {"name": "list", "text": "b"})
        assert not result.is_error
        assert text_of(result).startswith("ab\n[The files are in the workspace, but could not be copied")

    (tmp_path / "list").write_text("a")
    talk(conversation, "--file", tmp_path / "list", "--out", tmp_path / "out")


@pytest.mark.slow
def test_a_sandboxed_server_remembers_for_one_connection_and_takes_its_calls_in_order(talk):
    async def take_notes(client):
        results = await asyncio.gather(*(client.call_tool("note", {"line": n}) for n in range(4)))
        assert results[-1].structured_content["notes"] == [0, 1, 2, 3]

    for _ in range(2):
        talk(take_notes, "--tools", f"mcp:{Path(__file__).with_name('notebook_server.py')}")


def test_the_code_tools_are_one_session_for_each_connection(talk, client, tmp_path):
    async def conversation(mcp):
        async def cell(code):
            return await mcp.call_tool("run_python", {"code": code})

        assert "run_command" not in {tool.name for tool in (await mcp.list_tools()).tools}
        assert (await cell("'x' in globals()")).structured_content["stdout"] == "False\n"
        await mcp.call_tool("append", {"name": "list", "text": "b"})
        await cell("x = open('list').read()")
        assert (await cell("x")).structured_content["stdout"] == "'ab'\n"

        [session] = await asyncio.to_thread(client.sessions)
        await asyncio.to_thread(session.close)  # As the end of its life does.
        renewed = await cell("'x' in globals(), open('list').read()")
        assert renewed.structured_content["stdout"] == "(False, 'ab')\n"
        assert "ran in a new one" in text_of(renewed)
        assert "ran in a new one" in renewed.structured_content["toolcell_notices"][0]

        await cell("x = 1")
        await asyncio.to_thread(client.session(id=session.id).files.write, "late", "1")

    (tmp_path / "list").write_text("a")
    for _ in range(2):
        talk(conversation, "--tools", "code", "--file", tmp_path / "list", "--out", tmp_path / "out")
        assert client.sessions() == []
    assert (tmp_path / "out" / "late").read_text() == "1"


@pytest.mark.slow
def test_a_long_call_reports_progress(talk):
    async def conversation(client):
        heard = asyncio.Queue()

        async def on_progress(progress, total, message):
            heard.put_nowait((progress, message))

        await client.list_tools()
        waiting = asyncio.create_task(client.call_tool("wait", progress_callback=on_progress))
        async with asyncio.timeout(30):
            assert await heard.get() == (2, "wait is running")
        waiting.cancel()

    talk(conversation)


@pytest.mark.slow
def test_a_long_load_holds_up_no_handshake_and_reports_progress(start_stack, shop_path):
    stack = start_stack(workers=0, orchestrators=0, env={"TOOLCELL_LEASE_SECONDS": "60"})
    with begin(shop_path, stack.env, "shop_order", ORDER, _meta={"progressToken": 7}) as server:
        messages = map(json.loads, server.stdout)
        next(each for each in messages if "worker" in each["params"]["message"])
        stack.start_role("worker")
        assert next(each for each in messages if each.get("id") == 2)["result"]["isError"] is False
        server.stdin.close()


def test_a_client_is_told_why_the_tools_did_not_load(stack, tmp_path):
    (tmp_path / "broken.py").write_text("raise ValueError('No good')")
    with begin(tmp_path / "broken.py", stack.env, "any", {}) as server:
        assert "No good" in json.loads(server.stdout.readline())["error"]["message"]
        assert server.wait(30) == 2
