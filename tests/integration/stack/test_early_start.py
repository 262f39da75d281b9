"""What a client starts before it is needed is used if it can be, and never outlives the client."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.integration.stack.sandboxes import sandboxes_of
from tests.support.stack import eventually, run_cli
from toolcell import Client, LoadError, UnavailableError

pytestmark = pytest.mark.slow

TOOLS = '''
from toolcell import Permissions, ToolContext, tool

@tool(permissions=Permissions(secrets=["WORD"]))
def measure(ctx: ToolContext) -> int:
    """Give the length of a secret."""
    return len(ctx.secrets["WORD"])
'''

SCRIPT = """
import sys
from pathlib import Path
from toolcell import Client
from toolcell_runtime.bundles import pack

client = Client()
if sys.argv[1] == "loading":
    client.inner.services.stack.expect_load(pack(Path("tools.py"))[0])
print("started", flush=True)
exec(input())
"""


@pytest.fixture
def tools(tmp_path, monkeypatch, engine):
    monkeypatch.setenv("TOOLCELL_SECRET_WORD", "four")
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path / "tools.py"


def measure(client, tools):
    return client.load(tools, allow=["secret:WORD"]).call("measure", {}).output


def worker_log(home):
    return (home.path / "logs/worker.log").read_text()


def test_the_spare_worker_takes_the_first_load(home, tools):
    with Client() as client:
        spare = home.process("launch worker")
        assert measure(client, tools) == 4
        assert home.process("launch worker") == spare


def test_a_secret_that_is_set_after_the_client_is_made_still_arrives(home, tools, monkeypatch):
    with Client() as client:
        monkeypatch.setenv("TOOLCELL_SECRET_WORD", "seventeen")
        assert measure(client, tools) == 9
        assert len(home.processes("launch worker")) == 1
    home.wait_until_empty()


def test_a_spare_worker_that_was_killed_is_replaced(home, tools):
    with Client() as client:
        os.kill(spare := home.process("launch worker"), signal.SIGKILL)
        eventually(lambda: not os.path.lexists(f"/proc/{spare}"))
        assert measure(client, tools) == 4


@pytest.mark.parametrize("stage", ["unused", "loading"])
@pytest.mark.parametrize("ending", ["client.close()", "pass", "1 / 0", signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_however_a_script_ends(home, engine, tools, stage, ending):
    if stage == "loading":
        with Client() as earlier:
            earlier.load(tools)  # Builds the image.
        home.wait_until_empty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", SCRIPT, stage], cwd=tools.parent, **pipes) as script:
        assert script.stdout.readline() == "started\n"
        assert home.processes("launch worker")
        if isinstance(ending, str):
            script.communicate(ending)
        else:
            script.send_signal(ending)
            script.wait()
    home.wait_until_empty()

    ids = set(re.findall(r"worker-\w+", worker_log(home)))
    assert len(ids) == (2 if stage == "loading" else 0) and not sandboxes_of(engine, ids)
    assert "Traceback" not in worker_log(home)


def test_a_client_needs_no_engine_until_it_loads_and_may_then_try_again(home, tools, monkeypatch):
    with monkeypatch.context() as without_docker:
        without_docker.setenv("DOCKER_HOST", f"unix://{tools.parent}/docker.sock")
        client = Client()
        assert client.jobs() == []
        with pytest.raises(UnavailableError, match="Docker does not answer at unix://"):
            client.load(tools)
    with client:
        assert measure(client, tools) == 4
    home.wait_until_empty()


def test_the_load_says_why_there_is_no_image(home, tools):
    with Client() as client, pytest.raises(LoadError, match="not among those that the operator allows"):
        client.load(tools, image="unlisted:1")
    home.wait_until_empty()


def test_a_redis_that_cannot_start_leaves_no_worker(home, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnavailableError, match="could not start its private Redis"):
        Client()
    home.wait_until_empty()


def test_a_command_that_only_reads_starts_no_worker(home):
    assert run_cli("jobs").returncode == 0
    assert not (home.path / "logs/worker.log").exists()


def test_a_client_is_imported_without_redis_so_that_its_stack_starts_sooner():
    program = "import sys; from toolcell import Agent, Client; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert "toolcell_runtime.ledger.connection" in imported and "redis" not in imported
