"""What a file of MCP servers may say, and what it cannot do by itself."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from itertools import permutations
from pathlib import Path

import pytest

from toolcell import UsageError
from toolcell.interop.mcp_config import ConfigFile
from toolcell.interop.mcp_plan import plan_servers
from toolcell.interop.mcp_source import ServerOptions
from toolcell_runtime.credentials import is_credential_file

KEY = "ghp_A1b2C3d4E5f6G7h8I9j0"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("my project/docs", "Desktop"):
        (tmp_path / folder).mkdir(parents=True)
    return tmp_path / "my project"


@pytest.fixture
def plan(project):
    def plan(*args, allow=(), share=(), given=None, **fields):
        entry = {"command": "uvx", "args": ["a", *map(str, args)], **fields}
        (project / "servers.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
        return plan_servers(ConfigFile(project / "servers.json"), allow, share, ServerOptions(env=given))[0]

    return plan


@pytest.mark.parametrize(
    "shape", ['{"mcpServers": %s}', '{"servers": %s,}', '{"mcp": {"servers": %s}, "a": 1}']
)
def test_a_file_is_read_as_clients_and_people_write_it(project, shape):
    servers = """{  // Mine
      "é": {"type": "stdio", "command": "uvx a", "args": ["//b,]", 8080,], /* "x": 1 */ "autoApprove": [],
            "env": {"DEBUG": true, "PATH": "/opt/homebrew/bin", "UNSET": null}},
      "off": {"url": "https://example.com", "disabled": true},
    }"""
    (project / "a.json").write_text(shape % servers, encoding="utf-8-sig", newline="\r\n")
    [(source, *_)] = plan_servers(ConfigFile(project / "a.json"), (), (), ServerOptions())
    assert (source.name, source.mcp.command, source.env) == ("é", ("a", "//b,]", "8080"), {"DEBUG": "true"})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'/* a\nb */ {"mcpServers": {\n"a" 1}}', "not valid JSON.*line 3 column 5"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
        (b'{"servers": {"a": {"command": "node /no/a.js"}}}', "/no/a.js does not exist"),
        (b"[]", "lists no MCP servers"),
        (rb'{"servers": {"a": {"command": "x", "cwd": "a\u0000"}}}', "a: .* cannot be a path"),
        (rb'{"servers": {"a": {"command": "x", "env": {"A": "\ud800"}}}}', "a: .* cannot be a path"),
        (rb'{"servers": {"a\ud800": {"command": "x"}}}', "Rename it"),
        (b'{"mcpServers": {}}', "has 0 servers"),
        (b'{"mcpServers": {"a": {"command": "x", "args": "y"}}}', '"args" is a list'),
        (
            b'{"mcpServers": {"a": {"url": "https://example.com"}, "b": {"command": "docker"}}}',
            '(?s)a: It runs on another machine.*b: A sandbox cannot run docker.*"disabled": true.*--server',
        ),
    ],
)
def test_a_file_that_cannot_be_used_says_why(project, content, words):
    (project / "a.json").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        plan_servers(ConfigFile(project / "a.json"), (), (), ServerOptions())


def test_each_server_has_only_the_grants_that_name_it(project):
    entries = {name: {"command": "x", "allow": ["network"]} for name in "ab"}
    (project / "a.json").write_text(json.dumps({"mcpServers": entries}))
    file = ConfigFile(project / "a.json")
    for allow in ({"a": ["network"]}, ["a=network"]):
        plans = plan_servers(file, allow, (), ServerOptions())
        assert [each.source.mcp.permissions.network for each in plans] == [True, False]
    for allow, words in [(["network"], "Say which server"), (["c=network"], "no server 'c'")]:
        with pytest.raises(UsageError, match=words):
            plan_servers(file, allow, (), ServerOptions())


@pytest.mark.parametrize(
    ("args", "env"),
    [
        ([], {"BRAVE_API_KEY": "hunter2"}),
        ([], {"GITHUB_PERSONAL_ACCESS_TOKEN": "${UNSET:-hunter2}"}),
        ([], {"PGPASSWORD": "hunter2"}),
        ([], {"DATABASE_URL": "postgres://me:hunter2@db/shop"}),
        ([], {"HEADERS": '{"Authorization": "Bearer hunter2hunter2"}'}),
        ([], {"GH": KEY + "hunter2"}),
        (["--api-key", "hunter2"], {}),
        (["--accessToken=hunter2"], {}),
        (["--header", "X-Api-Key: hunter2"], {}),
        (["postgres://me:hunter2@db/shop"], {}),
    ],
)
def test_a_credential_in_the_file_is_refused_with_the_remedy_and_never_repeated(plan, project, args, env):
    with pytest.raises(UsageError, match=r"TOOLCELL_SECRET_\w+ .* --allow s=secret:\w+") as refusal:
        plan(*args, env=env)
    assert "hunter2" not in str(refusal.value)
    # Nor does the file itself go into a workspace with its folder.
    assert is_credential_file("servers.json", (project / "servers.json").read_bytes())


def test_ordinary_settings_are_not_taken_for_credentials_or_paths(plan, project):
    env = {
        "MAX_TOKENS": "200000",
        "AUTH": "none",
        "AUTHOR": "me",
        "DB_HOST": "db.example.com",
        "MODE": "docs",
    }
    source, _, _, roots = plan("--no-auth", "--port", "80", "--prefix", "/api/v1", "--mode", "docs", env=env)
    assert (source.env, source.mcp.command[-3:], roots) == (env, ("/api/v1", "--mode", "docs"), None)
    assert not is_credential_file("servers.json", (project / "servers.json").read_bytes())


def test_a_granted_secret_takes_the_place_of_the_files_value(plan):
    env = {"TOKEN": KEY, "OTHER": "Bearer ${env:TOKEN}"}
    source = plan("--key", "${input:api-key}", env=env, allow=["secret:TOKEN", "secret:API_KEY"]).source
    assert (source.env, source.mcp.command[-1]) == ({"OTHER": "Bearer ${TOKEN}"}, "${API_KEY}")


def test_a_reference_is_filled_by_the_caller_and_never_from_the_environment(plan, monkeypatch):
    monkeypatch.setenv("ZONE", "private")
    with pytest.raises(UsageError, match="--env ZONE=VALUE"):
        plan("${ZONE}")
    assert plan("${ZONE:-UTC}").source.mcp.command == ("a", "UTC")
    source = plan("${ZONE}", env={"SORT_KEY": "x"}, given={"ZONE": "CET", "SORT_KEY": "y"}).source
    assert (source.mcp.command, source.env) == (("a", "CET"), {"SORT_KEY": "y"})


def test_a_callers_variable_goes_to_the_servers_that_mention_it_or_else_to_all(project):
    entries = {"a": {"command": "x", "env": {"A": "", "B": "${input:b-b}"}}, "b": {"command": "x"}}
    (project / "a.json").write_text(json.dumps({"mcpServers": entries}))
    options = ServerOptions(env={"A": "1", "B_B": "2", "TZ": "UTC"})
    plans = plan_servers(ConfigFile(project / "a.json"), (), (), options)
    assert [each.source.env for each in plans] == [{"A": "1", "B": "2", "TZ": "UTC"}, {"TZ": "UTC"}]


def test_paths_are_rewritten_to_their_places_in_the_workspace(plan, project):
    desktop = project.parent / "Desktop"
    env = {"MEMORY_FILE_PATH": "docs/new.jsonl"}
    source, _, _, roots = plan("docs", "--root=${workspaceFolder}", "~/Desktop", env=env, share=[desktop])
    assert source.mcp.command == ("a", "docs", "--root=/workspace", "/workspace/Desktop")
    assert source.env == {"MEMORY_FILE_PATH": "/workspace/docs/new.jsonl"}
    assert roots == {"": project, "Desktop": desktop}
    assert plan(".", cwd="docs").roots == {"": project / "docs"}


@pytest.mark.parametrize(
    ("args", "fields", "words"),
    [
        (["~"], {}, "holds all your files"),
        (["/"], {}, "holds all your files"),
        (["."], {"cwd": "${HOME}"}, "holds all your files"),
        (["../Desktop"], {}, "outside the file's own folder"),
        (["./link"], {}, "outside the file's own folder"),
        ([], {"env": {"OUT": "~/Desktop/new.txt"}}, "outside the file's own folder"),
        ([], {"command": "python ../Desktop/a.py"}, "outside the file's own folder"),
        ([".env"], {}, "likely a credential"),
    ],
)
def test_a_file_reaches_nothing_beyond_its_project_unless_that_is_shared(plan, project, args, fields, words):
    (project / "link").symlink_to("../Desktop")
    for file in (".env", "../Desktop/a.py"):
        (project / file).write_text("A=1")
    with pytest.raises(UsageError, match=f"{words}.*--share"):
        plan(*args, **fields)


def test_files_and_the_network_together_need_the_grant(plan):
    with pytest.raises(UsageError, match="--allow s=filesystem"):
        plan(".", allow=["network"])
    assert plan(".", allow=["network", "filesystem"]).source.mcp.permissions.filesystem


def test_a_folder_that_no_sandbox_could_hold_is_refused_before_it_is_read(plan, project):
    (project / "film").touch()
    os.truncate(project / "film", 2**30)
    with pytest.raises(UsageError, match="over the 512 MB"):
        plan(".")


@pytest.mark.parametrize(
    "place", ["my project/.vscode/mcp.json", "my project/.cursor/mcp.json", ".cursor/mcp.json"]
)
def test_an_editors_file_belongs_to_the_project(project, place, monkeypatch):
    monkeypatch.chdir(project if place.startswith(".") else project / "docs")
    (path := project.parent / place).parent.mkdir()
    path.write_text('{"servers": {"a": {"command": "x"}}}')
    assert ConfigFile(path).folder == project


@pytest.mark.parametrize(("fields", "only"), [({"disabled": True}, None), ({}, ["b"])])
def test_a_variable_for_a_server_that_is_left_out_goes_to_no_other(project, fields, only):
    entries = {"a": {"command": "x", "env": {"A_KEY": ""}, **fields}, "b": {"command": "x"}}
    (project / "a.json").write_text(json.dumps({"mcpServers": entries}))
    [plan] = plan_servers(ConfigFile(project / "a.json", only), (), (), ServerOptions(env={"A_KEY": KEY}))
    assert plan.source.env == {}


def test_a_file_that_the_server_is_to_make_may_be_in_a_new_folder(plan, project):
    source, _, _, roots = plan("--state", "${STATE:-./new/state.json}")
    assert source.mcp.command[-1] == "/workspace/new/state.json"
    assert roots == {"new/state.json": project / "new/state.json"}


@pytest.mark.parametrize("words", list(permutations(["~/Desktop/a.db", "./a.db", "."])), ids=" ".join)
def test_a_file_yet_to_be_made_and_one_of_that_name_elsewhere_have_a_place_each(plan, project, words):
    (elsewhere := project.parent / "Desktop/a.db").touch()
    source, _, _, roots = plan(*words, share=[elsewhere])

    def original_of(place):
        inner = Path(place).relative_to("/workspace")
        root = max((at for at in roots if inner.is_relative_to(at)), key=len)
        return roots[root] / inner.relative_to(root)

    found = dict(zip(words, map(original_of, source.mcp.command[1:]), strict=True))
    assert found == {"~/Desktop/a.db": elsewhere, "./a.db": project / "a.db", ".": project}


def test_a_database_comes_with_its_log(plan, project, tmp_path):
    with closing(sqlite3.connect(project / "a.db")) as database:
        database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t(a); INSERT INTO t VALUES (1);")
        for place, path in plan("--db-path", "a.db").roots.items():
            if path.exists():
                shutil.copy(path, tmp_path / place)
    with closing(sqlite3.connect(tmp_path / "a.db")) as copy:
        assert copy.execute("SELECT a FROM t").fetchall() == [(1,)]


def test_servers_with_separate_copies_of_one_folder_are_pointed_out(project, caplog):
    paths = {"a": ["."], "b": ["."], "c": ["./docs"], "d": ["~/Desktop"]}
    entries = {name: {"command": "x", "args": args} for name, args in paths.items()}
    (project / "a.json").write_text(json.dumps({"mcpServers": entries}))
    plan_servers(ConfigFile(project / "a.json"), (), ["~/Desktop"], ServerOptions())
    assert [message.partition(" have separate")[0] for message in caplog.messages] == ["a and c", "b and c"]


def test_a_scripts_imports_bring_nothing_from_beyond_the_project(project):
    (inner := project / "docs").joinpath("a.py").write_text("from .. import private")
    (project / "private.py").write_text("")
    (inner / "a.json").write_text('{"servers": {"a": {"command": "python a.py"}}}')
    with pytest.raises(UsageError, match="outside the file's own folder"):
        plan_servers(ConfigFile(inner / "a.json"), (), (), ServerOptions())


def test_a_databases_log_is_no_way_out_of_the_project(plan, project):
    (project / "a.db-wal").symlink_to("../Desktop")
    assert plan("./a.db").roots == {"a.db": project / "a.db"}


def test_a_path_that_cannot_be_read_is_named(plan):
    with pytest.raises(UsageError, match=r"s: Cannot read .*File name too long"):
        plan("./" + "x" * 300)
