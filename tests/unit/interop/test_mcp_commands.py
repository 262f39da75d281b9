"""What is made of the commands that people write to start a server."""

import io
import shlex
import subprocess
import sys
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell import UsageError
from toolcell.interop.mcp_command import parse_command
from toolcell.interop.mcp_source import ServerOptions, launch_of, pack_server
from toolcell_runner.mcp.command import npm_program
from toolcell_runner.mcp.connection import ServerError


def source_of(command, **options):
    return pack_server(launch_of(command, options.get("image")), ServerOptions(**options))[0]


@pytest.mark.parametrize(
    ("command", "started", "dependencies"),
    [
        ("uvx a-b --from x", "a-b --from x", "a-b"),
        ("uvx a@1.2", "a", "a==1.2"),
        ("uvx a@latest", "a", "a"),
        ("uvx a[x,y]==1.2", "a", "a[x,y]==1.2"),
        ("uvx --from a>=1,<2 --with b[x,y],c>1,<3 -q serve -q", "serve -q", "a<2,>=1 b[x,y] c<3,>1"),
        ("/Users/me/.local/bin/uvx --python=3.12 a", "a", "a"),
        ("uv --quiet tool run a", "a", "a"),
        ("pipx run --spec a==1 b", "b", "a==1"),
        ("uvx --from a python -m a.b", "python3 -m a.b", "a"),
        ("uv run --with a serve", "serve", "a"),
        ("python -m mcp_server_time", "python3 -m mcp_server_time", "mcp-server-time"),
        ("python -m my_own_server", "python3 -m my_own_server", ""),
    ],
)
def test_a_python_servers_packages_are_installed_ahead(command, started, dependencies):
    source = source_of(command)
    assert (" ".join(source.mcp.command), " ".join(source.dependencies)) == (started, dependencies)
    assert source.npm_packages is None


@pytest.mark.parametrize(
    ("command", "started", "packages"),
    [
        ("npx -y @a/b -y", "npm: @a/b -y", "@a/b"),
        ("npx --yes @a/b@latest", "npm: @a/b", "@a/b@latest"),
        ("npx -p a@^1 --package=b serve x", "serve x", "a@^1 b"),
        ("cmd /c npx -y a", "npm: a", "a"),
        ("cmd.exe /C 'npx -y a'", "npm: a", "a"),
        (["C:\\Program Files\\nodejs\\npx.cmd", "a"], "npm: a", "a"),
        ("npm exec -- a x", "npm: a x", "a"),
        ("pnpm dlx a", "npm: a", "a"),
    ],
)
def test_a_node_servers_packages_are_installed_ahead(command, started, packages):
    source = source_of(command)
    assert (" ".join(source.mcp.command), " ".join(source.npm_packages)) == (started, packages)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("docker run -i mcp/git", "cannot run docker.*uvx or npx"),
        ("uvx --from git+https://me:hunter2@example.com/a a", "'git.https://example.com/a' is not a package"),
        ("npx github:a/b", "not a package"),
        ("npx --registry https://example.com a", "'--registry' cannot be used"),
        ("uvx --index-url=https://example.com a", "'--index-url' cannot be used"),
        ("npx -y", "names nothing to run"),
        ("uv pip install a", "only `uv run`"),
        ("node absent.js", "absent.js does not exist"),
    ],
)
def test_a_command_that_no_sandbox_could_run_is_refused_with_the_reason(command, words):
    with pytest.raises(UsageError, match=words):
        source_of(command)


def test_a_program_in_an_image_is_left_as_it_is_named():
    for command in ("/opt/venv/bin/python -m a", "node /app/index.js"):
        source = source_of(command, image="mine")
        assert (shlex.join(source.mcp.command), source.npm_packages) == (command, None)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("python -m acme_mcp", {"image": "mine"}),
        ("python -m acme_mcp", {"dependencies": ["acme-mcp==1"]}),
        ("uvx --from acme-mcp python -m acme_mcp", {}),
    ],
)
def test_an_installed_module_is_not_replaced_by_a_checkout(tmp_path, monkeypatch, command, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/acme_mcp.py").write_text("")
    assert source_of(command, **options).bundle == source_of("other").bundle


@pytest.mark.parametrize("command", ["python -m acme.json", "python -m acme", "uv run serve"])
def test_a_module_runs_in_its_package_though_it_never_refers_to_it(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (package := tmp_path / "src/acme").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text('[project]\nname="acme"\nscripts={serve="acme.json:main"}')
    for name in ("json.py", "__main__.py"):
        (package / name).write_text("import json\nprint(json.dumps(__package__))\nmain = lambda: 0")
    source, archive = pack_server(parse_command(command), ServerOptions())
    with tarfile.open(fileobj=io.BytesIO(archive)) as bundle:
        bundle.extractall(tmp_path / "toolset", filter="data")
    # As a variable, the sandbox adds the folder of the project's metadata to it.
    env = {"PYTHONPATH": f"{tmp_path}{source.env['PYTHONPATH']}"}
    assert subprocess.check_output([sys.executable, *source.mcp.command[1:]], env=env) == b'"acme"\n'


def test_what_mcp_install_writes_runs_the_local_script(tmp_path):
    (tmp_path / "server.py").write_text("")
    source = source_of(["uv", "run", "--with", "mcp[cli]", "mcp", "run", tmp_path / "server.py"])
    assert (source.mcp.command, source.dependencies) == (("mcp", "run", "/toolset/server.py"), ("mcp[cli]",))


def test_only_a_server_for_git_needs_the_base_that_has_it():
    assert source_of("uvx mcp-server-git").needs_git
    assert source_of("python -m mcp_server_git").needs_git
    assert not source_of("uvx mcp-server-github").needs_git


def test_an_npm_packages_program_is_the_one_that_npx_would_run(tmp_path):
    def program(bin):
        (tmp_path / "package.json").write_text(f'{{"bin": {bin}}}')
        return npm_program(tmp_path).removeprefix(f"{tmp_path}/")

    assert program('"a.js"') == program('{"x": "a.js", "y": "a.js"}') == "a.js"
    assert program(f'{{"x": "a.js", "{tmp_path.name}": "b.js"}}') == "b.js"
    with pytest.raises(ServerError, match="It has: x, y"):
        program('{"x": "a.js", "y": "b.js"}')


WORDS = st.sampled_from(
    [
        "uvx",
        "uv",
        "npx",
        "npm",
        "exec",
        "cmd",
        "/c",
        "run",
        "tool",
        "python",
        "node",
        "-m",
        "-y",
        "-p",
        "--",
        "--from",
        "--with",
        "a@1",
        "@a/b",
        "a.py",
        "a.js",
        ".",
        "=",
        "@",
    ]
) | st.text(max_size=4)


@given(st.lists(WORDS, max_size=7))
def test_any_words_give_a_launch_or_a_reason(words):
    with suppress(UsageError):
        launch = parse_command(words)
        assert launch == parse_command(shlex.join(words))
        assert not any(
            package.startswith("-") for package in (*launch.dependencies, *(launch.npm_packages or ()))
        )


@given(
    st.sampled_from([[], ["cmd", "/c"]]),
    st.sampled_from(["", "/usr/bin/", "C:\\my tools\\"]),
    st.sampled_from(
        ["uvx", "uvx.exe -q --with x", "uv tool run --from p", "npx -y", "npx.cmd -p p", "uv run"]
    ),
    st.from_regex(r"srv[a-z0-9-]{0,8}[a-z]", fullmatch=True),
    st.lists(WORDS.filter(lambda word: "\0" not in word and word != "--"), max_size=4),
)
def test_a_servers_own_arguments_reach_it_whatever_the_launcher(shell, folder, launcher, name, arguments):
    program, *options = launcher.split()
    launch = parse_command([*shell, folder + program, *options, name, *arguments])
    assert (launch.target, list(launch.arguments)) == (name, arguments)
