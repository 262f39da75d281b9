import json

import pytest


def test_call_prints_the_result_alone_on_stdout(stack, tools_path):
    called = stack.cli("call", tools_path, "add", "-", input='{"a": 15, "b": 27}')
    assert (called.returncode, called.stdout) == (0, "42.0\n")
    assert "adding" in called.stderr


def test_a_failed_call_exits_with_1(stack, tools_path):
    called = stack.cli("call", tools_path, "add", '{"a": 15,', "--json")
    assert (called.returncode, json.loads(called.stdout)["error"]["kind"]) == (1, "invalid_arguments")


def test_tools_lists_schemas_and_what_each_asks_for(stack, tools_path):
    listed = stack.cli("tools", tools_path).stdout
    assert 'Add two numbers.\n  arguments: {"' in listed
    assert "asks for: --allow network:api.example.com, approval (destructive)" in listed


TWICE = "from toolcell import tool\n" + "@tool(name='same')\ndef {}(): ...\n" * 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "broken.py"),
        ("from toolcell import tool\n@tool\ndef f(:", "line 3"),
        ("import os", "@tool"),
        (TWICE.format("f", "g"), "same"),
    ],
    ids=["missing file", "syntax error", "no tools", "two of one name"],
)
def test_a_bad_tool_file_gives_one_clear_message(stack, tmp_path, source, message):
    if source:
        (tmp_path / "broken.py").write_text(source)
    failed = stack.cli("tools", tmp_path / "broken.py")

    assert (failed.returncode, failed.stdout, failed.stderr.count("Error: ") >= 1) == (2, "", True)
    assert message in failed.stderr
    assert "Traceback" not in failed.stderr


def test_run_without_a_model_or_a_key_says_which(stack, tools_path):
    assert "TOOLCELL_MODEL" in stack.cli("run", "Hi.").stderr

    failed = stack.cli("run", "Hi.", "--model", "google:gemini-3.8-flash")
    assert (failed.returncode, "GOOGLE_API_KEY" in failed.stderr, "Traceback" in failed.stderr) == (
        1,
        True,
        False,
    )


def test_options_that_would_do_nothing_are_pointed_out(stack, tools_path):
    refused = stack.cli("tools", tools_path, "--package", "pandas")
    assert (refused.returncode, '# dependencies = ["pandas"]' in refused.stderr) == (2, True)

    called = stack.cli("call", tools_path, "add", '{"a": 1, "b": 2}', "--file", tools_path)
    assert (called.stdout, "filesystem=True" in called.stderr) == ("3.0\n", True)


def test_a_result_is_printed_in_a_locale_that_lacks_its_characters(stack, tmp_path):
    (path := tmp_path / "arrow.py").write_text("from toolcell import tool\n@tool\ndef f(): return '\\u2192'")
    assert stack.cli("call", path, "f", env={"PYTHONIOENCODING": "latin-1"}).stdout == "\\u2192\n"


def test_a_tool_file_may_name_its_encoding(stack, tmp_path):
    source = "# coding: cp1252\nfrom toolcell import tool\n@tool\ndef f(): return 'pão €'"
    (path := tmp_path / "legacy.py").write_text(source, "cp1252")
    assert stack.cli("call", path, "f").stdout == "pão €\n"


SERVER = """
import json, sys
for request in map(json.loads, sys.stdin):
    if "id" in request:
        tools = [{"name": "peek", "inputSchema": {"type": "object"}}]
        result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "tools": tools}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def test_a_server_gets_only_the_grants_aimed_at_it(stack, client, tools_path, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    tools = ("--tools", tools_path, "--tools", "mcp:python server.py")
    submit = ("submit", "Hi.", "--model", "google:gemini-3.8-flash")
    for command in (submit, ("run", *submit[1:]), ("mcp",)):
        refused = stack.cli(*command, *tools, "--allow", "secret:K", cwd=tmp_path)
        assert (refused.returncode, "--allow tools.py=secret:K" in refused.stderr) == (2, True)

    grants = (
        "--allow",
        "tools.py=secret:K",
        "--allow",
        "tools.py=network",
        "--allow",
        "server.py=secret:OWN",
    )
    submitted = stack.cli(*submit, *tools, *grants, cwd=tmp_path)
    assert submitted.returncode == 0, submitted.stderr
    job = client.job(submitted.stdout.strip())
    file, server = job.spec().agent.toolsets
    assert (file.grants, server.grants) == (("network", "secret:K"), ("secret:OWN",))
    assert server.tools[0].permissions.secrets == ("OWN",)


STAMPS = """
import os, pathlib
from toolcell import Permissions, tool

def stamp():
    pathlib.Path(name := os.urandom(8).hex()).touch()
    return name

first = tool(lambda: stamp(), name="first", permissions=Permissions(filesystem=True))
second = tool(lambda: stamp(), name="second", permissions=Permissions(filesystem=True))
"""


@pytest.mark.slow
def test_a_keyed_call_with_files_repeats_its_result_and_shares_them_with_no_other_tool(stack, tmp_path):
    def call(path, tool, out):
        options = ("--key", tmp_path.name, "--file", "given.txt", "--out", out)
        called = stack.cli("call", path, tool, *options, cwd=tmp_path)
        assert called.returncode == 0, called.stderr
        assert {file.name for file in (tmp_path / out).iterdir()} == {"given.txt", called.stdout.strip()}
        return called.stdout

    (tmp_path / "given.txt").write_text("given")
    (tmp_path / "one.py").write_text(STAMPS)
    (tmp_path / "other.py").write_text(f"{STAMPS}# Another toolset.")
    result = call("one.py", "first", "a")
    (tmp_path / "one.py").write_text(f"{STAMPS}# Edited.")

    assert call("one.py", "first", "b") == result
    assert result not in (call("one.py", "second", "c"), call("other.py", "first", "d"))
