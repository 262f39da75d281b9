"""Servers from an `mcpServers` file. The slow tests run published servers, as their READMEs say."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, stdio_client

from tests.integration.interop.test_load_mcp import results, start
from tests.support.images import node_image
from tests.support.server import Server
from toolcell import Agent, LoadError, ScriptedModel, UsageError
from toolcell.client import mapping

NOTEBOOK = {"command": "python", "args": ["notebook_server.py"]}


@pytest.fixture
def configure(tmp_path):
    shutil.copy(Path(__file__).with_name("notebook_server.py"), tmp_path)

    def configure(**servers):
        (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": servers}))
        return tmp_path / "servers.json"

    return configure


def npx(name, *arguments, **fields):
    return {"command": "npx", "args": ["-y", f"@modelcontextprotocol/server-{name}", *arguments], **fields}


def test_enough_servers_to_fill_a_batch_all_load(client, configure, monkeypatch):
    monkeypatch.setattr(mapping, "_BATCH_SHARE", 1)  # Or it would take 18 servers.

    assert len(list(client.load_mcp_config(configure(**dict.fromkeys("abcd", NOTEBOOK))))) == 4


def test_servers_keep_their_tools_variables_secrets_and_files_apart(client, stack, configure, tmp_path):
    (tmp_path / "notes").mkdir()
    key, env = "sk-from-the-file", {"DIR": "./notes", "AUTH": "Bearer ${API_KEY}"}
    path = configure(a={**NOTEBOOK, "env": {**env, "API_KEY": key}}, b=NOTEBOOK)
    servers = client.load_mcp_config(path, allow={"a": ["secret:API_KEY"]})

    def variable(server, name):
        return servers.call(f"{server}_secret", {"name": name}).output["value"]

    assert [variable("a", name) for name in env] == ["/workspace/notes", "Bearer [redacted]"]
    assert [variable("b", name) for name in (*env, "API_KEY")] == [None] * 3
    assert key not in repr([client.toolset(each.id).inner.spec for each in servers])
    assert "Did you mean 'a_note'" in servers.call("anote").error.message

    job = start(client, servers, ("a_save", {"name": "notes/x"}), ("b_note", {"line": 1}))
    assert all(result.ok for result in results(job))
    assert (job.files.list(), servers.files["a"].list()) == ([], ["notes/x"])
    assert not (tmp_path / "notes" / "x").exists()
    assert servers.write_back() == [tmp_path / "notes" / "x"]
    with pytest.raises(UsageError, match="would not see the job's files"):
        client.submit(Agent(ScriptedModel("Done."), tools=servers), "Go.", files={"a": "b"})
    stack.cli("watch", job.id, "--out", tmp_path / "out")
    assert (tmp_path / "out/a/notes/x").exists()


@pytest.mark.slow
def test_servers_that_name_one_folder_share_its_copy_until_the_next_load(client, configure, tmp_path):
    (tmp_path / "notes").mkdir()
    entry = {**NOTEBOOK, "env": {"DIR": "./notes"}}
    path = configure(a=entry, b=entry)
    servers = client.load_mcp_config(path).only("a_save", "b_save")
    assert [schema["function"]["name"] for schema in servers.schemas()] == ["a_save", "b_save"]
    first = servers.call("a_save", {"name": "x"}, key="one folder")
    assert servers.call("b_save", {"name": "y"}).output["files"] == ["notes", "x", "y"]

    again = client.load_mcp_config(path)
    assert again.files["a"].list() == []
    assert again.call("a_save", {"name": "x"}, key="one folder").output == first.output


def test_a_server_that_does_not_start_is_named(client, configure):
    path = configure(fine=NOTEBOOK, broken={"command": "python notebook_server.py needs-key"})
    with pytest.raises(LoadError, match=r"(?s)be loaded\.\n- broken: .*Set API_KEY.*--server"):
        client.load_mcp_config(path)


def test_variables_reach_a_tool_file_from_the_command_line(stack, tmp_path):
    source = "import os\nfrom toolcell import tool\nZ = os.environ['Z']\n@tool\ndef zone():\n    return Z\n"
    (tmp_path / "zone.py").write_text(source)
    assert stack.cli("call", tmp_path / "zone.py", "zone", "--env", "Z=CET").stdout == "CET\n"


def test_variables_reach_a_server_from_the_command_line(stack):
    command = f"mcp:{Path(__file__).with_name('notebook_server.py')}"
    done = stack.cli("call", command, "secret", '{"name": "ZONE"}', "--env", "ZONE=a=b")
    assert json.loads(done.stdout)["value"] == "a=b", done.stderr


@pytest.mark.slow
def test_a_command_changes_only_a_copy_unless_it_is_told_to_write_back(stack, configure, tmp_path):
    (tmp_path / "notes").mkdir()
    path = configure(a={**NOTEBOOK, "env": {"DIR": "./notes"}}, remote={"url": "https://example.com"})
    call = ("call", path, "save", '{"name": "notes/x"}')
    refused = stack.cli(*call)
    assert (refused.returncode, "remote: It runs on another machine" in refused.stderr) == (2, True)
    assert "--write-back next time" in stack.cli(*call, "--server", "a").stderr
    assert "would not see --file" in stack.cli(*call, "--server", "a", "--file", path).stderr
    stack.cli(*call, "--server", "a", "--out", tmp_path / "out")
    assert (tmp_path / "out/a/notes/x").exists()
    assert not (tmp_path / "notes/x").exists()
    stack.cli(*call, "--server", "a", "--write-back")
    assert (tmp_path / "notes/x").exists()


@pytest.mark.slow
def test_a_model_is_told_when_its_change_could_not_replace_the_users(stack, configure, tmp_path):
    (tmp_path / "notes").mkdir()
    path = configure(a={**NOTEBOOK, "env": {"DIR": "./notes"}})
    words = ["-m", "toolcell", "mcp", "--tools", str(path), "--write-back"]
    server = StdioServerParameters(command=sys.executable, args=words, env={**os.environ, **stack.env})

    async def save(log, *names):
        async with Client(stdio_client(server, errlog=log)) as client:
            await client.list_tools()
            (tmp_path / "notes/mine").write_text("mine")
            return [str((await client.call_tool("save", {"name": name})).content) for name in names]

    with (tmp_path / "log").open("w") as log:
        clashing, new = asyncio.run(save(log, "notes/mine", "notes/new"))
    assert (tmp_path / "log").read_text().count("changed meanwhile") == 1
    assert "changed meanwhile" in clashing and "changed meanwhile" not in new
    assert (tmp_path / "notes/mine").read_text() == "mine"


@pytest.mark.slow
def test_the_published_python_servers_run_as_their_readmes_configure_them(client, configure, site, tmp_path):
    def git(*words):
        identity = ("-c", "user.name=a", "-c", "user.email=a@example.com")
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True)

    path = configure(
        git={"command": "uvx", "args": ["mcp-server-git", "--repository", "."]},
        fetch={"command": "uvx", "args": ["mcp-server-fetch"]},
        time={"command": "python", "args": ["-m", "mcp_server_time", "--local-timezone=America/New_York"]},
    )
    git("init", "-q")
    git("commit", "-qm", "First", "--allow-empty")
    by_name = site.replace("127.0.0.1", "localhost")
    servers = client.load_mcp_config(path, allow={"fetch": [f"network:{by_name}"]})
    assert f"a copy of {tmp_path} is at /workspace" in servers["git"].tools[0].description

    time, page, refused, *_, log = results(
        start(
            client,
            servers,
            ("get_current_time", {"timezone": "Asia/Tokyo"}),
            ("fetch", {"url": f"http://{by_name}/hello"}),
            ("fetch", {"url": "http://elsewhere.invalid/"}),
            ("git_add", {"repo_path": ".", "files": ["servers.json"]}),
            ("git_commit", {"repo_path": "/workspace", "message": "Second"}),
            ("git_log", {"repo_path": "."}),
            approval={"*": "allow"},
        )
    )
    assert "+09:00" in time.for_model()
    assert page.ok and page.output.count("/hello") == 2, page
    assert "--allow network:elsewhere.invalid" in refused.for_model()
    assert "First" in log.for_model() and "Second" in log.for_model()
    servers.write_back()
    assert git("log", "--format=%s").split() == ["Second", "First"]
    assert "servers.json" not in git("status", "--short")


@pytest.mark.slow
@pytest.mark.timeout(900)  # It may have to build a base with Node, and three images.
def test_the_published_node_servers_run_as_their_readmes_configure_them(stack, engine, configure, tmp_path):
    node_image(engine)
    desktop = tmp_path.with_name(f"{tmp_path.name} desktop")
    desktop.mkdir()
    (desktop / "list.txt").write_text("tea")
    (desktop / ".env").write_text("KEY=1")
    path = configure(
        filesystem=npx("filesystem", str(desktop)),
        memory=npx("memory"),
        diary=npx("memory", env={"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")}),
        everything={"command": "cmd", "args": ["/c", "npx", *npx("everything")["args"]]},
    )
    words = ["-m", "toolcell", "mcp", "--tools", str(path), "--share", str(desktop), "--write-back"]
    server = StdioServerParameters(command=sys.executable, args=words, env={**os.environ, **stack.env})

    async def talk():
        async with Client(server) as client:

            async def call(name, **arguments):
                result = await client.call_tool(name, arguments)
                assert not result.is_error, result
                return result.content[0].text

            assert "hello" in await call("echo", message="hello")
            place = f"/workspace/{desktop.name}"
            assert await call("list_directory", path=place) == "[FILE] list.txt"
            assert await call("read_text_file", path=f"{place}/list.txt") == "tea"
            await call("create_directory", path=f"{place}/new")
            assert (desktop / "new").is_dir()
            for name, person in [("memory", "Ada"), ("diary", "Bob")]:
                entity = {"name": person, "entityType": "person", "observations": []}
                await call(f"{name}_create_entities", entities=[entity])
            graph = await call("memory_read_graph")
            assert "Ada" in graph and "Bob" not in graph
            assert "Bob" in (tmp_path / "memory.jsonl").read_text()

    asyncio.run(talk())


@pytest.mark.slow
def test_local_projects_run_with_their_dependencies(client, engine, configure, tmp_path):
    node_image(engine)
    files = {
        "py/pyproject.toml": '[project]\nname="mine"\ndependencies = ["six"]\nscripts={mine="mine:main"}',
        "py/src/mine/__init__.py": "import six, importlib.metadata as m\nm.version('mine')\n"
        "def main():\n    import mine.server",
        "py/src/mine/__main__.py": "import mine\nmine.main()",
        "py/src/mine/server.py": (tmp_path / "notebook_server.py")
        .read_text()
        .replace('__name__ == "__main__"', "1"),
        "js/package.json": '{"type": "module", "dependencies": {"@modelcontextprotocol/server-memory": "*"}}',
        "js/build/index.js": 'import "@modelcontextprotocol/server-memory/dist/index.js";',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    servers = client.load_mcp_config(
        configure(
            script={"command": "uv", "args": ["--directory", str(tmp_path / "py"), "run", "mine"]},
            module={"command": "python", "args": ["-m", "mine"], "cwd": "py"},
            inner={"command": "python", "args": ["-m", "mine.server"], "cwd": "py"},
            node={"command": "node", "args": ["js/build/index.js"]},
        )
    )
    for name in ("script_note", "module_note", "inner_note"):
        assert servers.call(name, {"line": 1}).output["notes"] == [1]
    assert servers.call("read_graph").output["entities"] == []


@pytest.mark.slow
def test_the_http_server_offers_the_servers_that_it_was_started_with(stack, configure):
    token, options = "a-token-for-this-test", ["--tools", configure(a=NOTEBOOK, b=NOTEBOOK)]
    with Server(stack, {"default": token}, options=options) as server, server.http(token) as http:
        ids = {name: id for id, name in server.announcement["toolsets"].items()}
        call = {"tool": "b_note", "arguments": {"line": 1}}
        assert http.post(f"/v1/toolsets/{ids['b']}/calls", json=call).json()["output"]["notes"] == [1]
