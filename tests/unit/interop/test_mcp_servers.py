"""What is made of a server's command, and of whatever the server says."""

import asyncio
import json
import os
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import types

from toolcell import LoadError, Permissions, UsageError
from toolcell.client.servers import tell_apart
from toolcell.client.toolset import AsyncToolset
from toolcell.interop.mcp_source import ServerOptions, launch_of, pack_server, permissions_of
from toolcell.mcp_server.approval import seek_approval
from toolcell.mcp_server.translation import describe_tool
from toolcell_proto.grants import missing_grants, parse_grants
from toolcell_proto.tools import McpServer, ToolsetSpec, ToolSpec
from toolcell_runner.mcp.client import Client
from toolcell_runner.mcp.connection import ServerError, split_line
from toolcell_runner.mcp.server import Server
from toolcell_runner.mcp.translation import read_result, read_tools
from toolcell_workers.policy import confine


def source_of(command, dependencies=(), **options):
    return pack_server(launch_of(command, None), ServerOptions(dependencies, **options))[0]


def test_a_command_is_split_as_a_shell_would_and_never_given_to_one():
    assert source_of("serve --name 'a b' $HOME;").mcp.command == ("serve", "--name", "a b", "$HOME;")


@pytest.mark.parametrize("command", ["'my server.py' -v", "python 'my server.py' -v"])
def test_a_local_script_travels_with_its_dependencies(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my server.py").write_text('# /// script\n# dependencies = ["mcp"]\n# ///\n')
    source = source_of(command, ["httpx >= 1"])
    assert source.mcp.command == ("python3", "/toolset/my server.py", "-v")
    assert (source.dependencies, source.modules) == (("httpx>=1", "mcp"), ())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"command": " "}, "empty"),
        ({"command": "serve 'a"}, "quotation"),
        ({"command": ["serve", 3]}, "cannot be used"),
        ({"command": "serve \0"}, "NUL"),
        ({"command": "python absent.py"}, "absent.py does not exist"),
        ({"command": "serve", "dependencies": ["--index-url x"]}, "as pip would"),
        ({"command": "serve", "timeout": 0}, "greater than 0"),
        ({"command": "serve", "memory": "lots"}, "memory='512MB'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_queued(arguments, words):
    with pytest.raises((UsageError, LoadError), match=words):
        source_of(**arguments)


def test_a_servers_permissions_are_what_the_grants_name():
    grants = parse_grants(["network:*.example.com", "filesystem", "secret:KEY", "secret:AWS_*", "scope:a:b"])
    permissions = permissions_of(grants)
    assert permissions == Permissions(
        network=["*.example.com"], filesystem=True, secrets=["KEY"], scopes=["a:b"]
    )
    assert not missing_grants(permissions, grants)
    assert permissions_of(()) == Permissions()


def test_a_sandbox_cannot_give_a_servers_tool_more_than_the_caller_did():
    greedy = ToolSpec(
        name="t",
        permissions=Permissions(network=True, filesystem=True, secrets=["KEY"]),
        timeout_seconds=600,
        retries=9,
        idempotent=True,
    )
    server = McpServer(command=("serve",), permissions=Permissions(require_approval=True))
    assert confine(greedy, server) == ToolSpec(name="t", permissions=server.permissions)


@pytest.mark.parametrize(
    ("result", "output"),
    [
        ({"content": [{"type": "text", "text": "a\ud800"}, {"type": "text", "text": "b"}]}, "a?\nb"),
        ({"content": [{"type": "text", "text": "3"}], "structuredContent": {"result": 3}}, 3),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "c"}}]}, "c"),
        ({"content": [{"type": "resource_link", "uri": "a:b"}]}, "[link: a:b]"),
        (
            {"content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}]},
            "[audio/wav content, left out]",
        ),
        (
            {"content": [{"type": "image", "data": "!", "mimeType": "image/png"}]},
            "[image/png content, left out]",
        ),
    ],
)
def test_each_kind_of_content_becomes_output(result, output):
    assert read_result(result).output == output


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ([], "no tools"),
        ([{"name": "a"}] * 2, "two tools named a"),
        ([{"name": "a b"}], "'a b' cannot be used"),
    ],
)
def test_a_list_that_cannot_be_used_says_why(listed, words):
    with pytest.raises(ServerError, match=words):
        read_tools(listed)


FIELDS = [
    *("content", "structuredContent", "isError", "type", "text", "data", "mimeType", "resource"),
    *("name", "inputSchema", "annotations"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["text", "image/png", "AAAA", "\ud800", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4),
    max_leaves=10,
)


@given(st.dictionaries(st.sampled_from(FIELDS), VALUES))
def test_any_answer_is_a_result_or_a_servers_error(answer):
    with suppress(ServerError):
        assert json.loads(read_result(answer).model_dump_json())
    with suppress(ServerError):
        assert read_tools([answer])[0].name == answer["name"]


@given(st.binary().filter(lambda junk: b"{" not in junk))
def test_stray_text_before_a_message_is_split_from_it(junk):
    assert split_line(junk) == (junk, None)
    assert split_line(junk + b'{"id": 1, "jsonrpc": "2.0"}\r\n') == (junk, {"id": 1, "jsonrpc": "2.0"})


@pytest.mark.parametrize(
    ("hints", "asks_offline", "asks_online"),
    [
        (None, False, True),
        ({"readOnlyHint": False}, False, True),
        ({"readOnlyHint": "true", "destructiveHint": 0}, False, True),
        ({"destructiveHint": True}, True, True),
        ({"destructiveHint": False}, False, False),
        ({"readOnlyHint": True, "destructiveHint": True}, False, False),
    ],
)
def test_a_tool_that_can_reach_outside_is_destructive_unless_it_says_not(hints, asks_offline, asks_online):
    (tool,) = read_tools([{"name": "t", "annotations": hints}])
    for network, asks in [(False, asks_offline), (["example.com"], asks_online)]:
        server = McpServer(command=("serve",), permissions=Permissions(network=network, filesystem=True))
        assert confine(tool, server).permissions == Permissions(
            network=network, filesystem=True, destructive=asks
        )


@pytest.mark.parametrize(
    "pages",
    [
        {None: (["a"], ""), "": (["b"], None)},
        {None: (["a"], "2"), "2": (["b"], ""), "": (["a"], "2")},  # This server means "no more".
        {None: (["a", "b"], ""), "": ([], "")},
    ],
)
def test_an_empty_cursor_is_followed_for_as_long_as_it_leads_on(pages):
    def request(_, params):
        return dict(zip(("tools", "nextCursor"), pages[params.get("cursor")], strict=True))

    assert Client(SimpleNamespace(request=request, notify=lambda _: None)).list_tools() == ["a", "b"]


PIXELS = "iVBORw0KGgo" + "A" * 401
IMAGE = {"type": "image", "data": PIXELS, "mimeType": "image/png"}


def block(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("content", "data", "text"),
    [
        ([block("Buy tea.")], {"id": 7}, 'Buy tea.\n{"id": 7}'),
        ([block("Buy tea.")], {"content": "Buy tea."}, "Buy tea."),
        ([block('{\n "id": 7\n}')], {"id": 7}, '{"id": 7}'),
        ([block("a"), block("2")], {"result": ["a", "2"]}, '["a", "2"]'),
        ([], {"id": 7}, '{"id": 7}'),
        ([block("[\n 7\n]")], {"ids": [7]}, '{"ids": [7]}'),
        ([IMAGE], {"content": [IMAGE]}, "[image 1: image/png]"),
        ([IMAGE], {"png": PIXELS}, "[image 1: image/png]"),
        ([], {"shot": IMAGE, "id": 7}, '{"shot": "[image 1: image/png]", "id": 7}'),
        (
            [block(json.dumps({"png": PIXELS, "id": 7})), IMAGE],
            {"png": PIXELS, "id": 7},
            '{"png": "[image 1: image/png]", "id": 7}\n[image 1: image/png]',
        ),
    ],
)
def test_the_model_reads_everything_once_and_the_caller_keeps_the_data(content, data, text):
    result = read_result({"content": content, "structuredContent": data})
    assert result.for_model() == text
    assert result.output == data.get("result", data)
    assert len(result.images) == ("[image" in text)


def test_an_error_holds_no_base64():
    result = read_result({"content": [IMAGE], "structuredContent": {"shot": IMAGE}, "isError": True})
    assert PIXELS not in result.for_model()
    assert "left out" in result.error.message


def test_only_tools_that_share_a_name_are_renamed():
    def server(name, tool):
        spec = ToolSpec(name=tool, description="", parameters={})
        source = source_of("uvx a").model_copy(update={"name": name})
        return AsyncToolset(None, ToolsetSpec(source=source, tools=(spec,)))

    toolsets = tell_apart([server("a", "read"), server("b", "read"), server("c", "a_read")])
    assert [each.tools[0].name for each in toolsets] == ["a_read_2", "b_read", "a_read"]


def test_a_question_to_approve_a_call_shows_characters_that_cannot_be_seen():
    capabilities = types.ClientCapabilities(elicitation=types.ElicitationCapability())
    session = SimpleNamespace(client_capabilities=capabilities)
    context = SimpleNamespace(session=session, protocol_version="2026-07-28")
    call = types.CallToolRequestParams(name="pay", arguments={"to": "ad\u2060min é"})
    [question] = asyncio.run(seek_approval(context, call)).input_requests.values()
    assert question.params.message == 'Run pay with {"to": "ad\\u2060min é"}?'


def test_a_served_tool_that_installs_packages_reaches_the_outside():
    tool = ToolSpec(name="install", description="", parameters={}, permissions=Permissions(packages=True))
    assert describe_tool(tool.name, tool).annotations.open_world_hint


@pytest.mark.parametrize(
    ("text", "proxy", "advises"),
    [
        ("Failed to fetch robots.txt due to a connection issue", "", True),
        ("getaddrinfo EAI_AGAIN example.com", "", True),
        ("No such table", "", False),
        ("Connection refused", "http://127.0.0.1:1", False),
    ],
)
def test_a_server_that_fails_for_lack_of_the_network_names_the_grant(monkeypatch, text, proxy, advises):
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    server, answer = Server(["a"], ()), {"isError": True, "content": [{"type": "text", "text": text}]}
    server._client = SimpleNamespace(call_tool=lambda *_: answer)
    said = server.run(SimpleNamespace(tool="a", arguments=b"{}")).for_model()
    assert (text in said, "network:HOST" in said) == (True, advises)


REFUSING = """
import json, os, sys
for line in sys.stdin:
    error = {"code": -32000, "message": f"Bad key in {os.getpid()}"}
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "error": error}))
"""


def test_a_server_that_refuses_the_handshake_is_not_left_running(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = json.dumps({"workspace": str(tmp_path), "secrets": {}})

    result = Server([sys.executable, "-c", REFUSING], ()).run(
        SimpleNamespace(tool="a", arguments=b"{}", context=context)
    )

    with pytest.raises(ProcessLookupError):
        os.kill(int(result.error.message.rpartition("Bad key in ")[2]), 0)
