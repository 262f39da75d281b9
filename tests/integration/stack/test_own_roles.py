"""Clients that start a worker and an orchestrator of their own."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.integration.stack.sandboxes import sandboxes_of
from tests.support.server import TOKENS, Server
from tests.support.stack import eventually, run_cli
from toolcell import Agent, Client, ScriptedModel, UnavailableError
from toolcell.stack.joining import join_stack
from toolcell_runtime.bundles import pack
from toolcell_runtime.settings import load_settings

pytestmark = pytest.mark.slow

TOOLS = '''
import time
from toolcell import Permissions, ToolContext, tool

@tool(permissions=Permissions(secrets=["WORD"]))
def measure(ctx: ToolContext, seconds: float) -> int:
    """Wait, and then give the length of a secret."""
    time.sleep(seconds)
    return len(ctx.secrets["WORD"])
'''

CLIENT = """
import signal, sys
from toolcell import Client

signal.signal(signal.SIGINT, lambda *_: None)
with Client() as client:
    tools = client.load("tools.py", allow=["secret:WORD"])
    for seconds in sys.stdin:
        print(tools.call("measure", {"seconds": float(seconds)}).for_model(), flush=True)
"""


class Program(subprocess.Popen):
    def __init__(self, folder, word):
        super().__init__(
            [sys.executable, "-P", "-c", CLIENT],
            cwd=folder,
            env={**os.environ, "TOOLCELL_SECRET_WORD": word},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def ask(self, seconds=0):
        print(seconds, file=self.stdin, flush=True)

    def answer(self):
        return self.stdout.readline().strip()


def test_two_clients_keep_their_own_environments_and_leave_nothing_however_they_end(home, engine, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "celery.py").write_text("raise SystemExit('A file beside the tools was imported by a role.')")

    with ExitStack() as ending:
        short, long = programs = [ending.enter_context(Program(tmp_path, "x" * n)) for n in (10, 20)]
        ending.callback(long.kill)
        for _ in range(3):
            for program in programs:
                program.ask()
            assert [program.answer() for program in programs] == ["10", "20"]
        workers = home.processes("launch worker")
        assert len(workers) == 2

        os.killpg(short.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
        short.ask()
        assert short.answer() == "10"
        assert home.processes("launch worker") == workers

        with Client() as watcher:
            ids = [role.id for role in watcher.status().roles]
            long.ask(9999)
            eventually(lambda: any(role.busy for role in watcher.status().roles))
        assert sandboxes_of(engine, ids)
        long.kill()
        short.stdin.close()
        assert short.wait(60) == 0
    home.wait_until_empty()
    eventually(lambda: not sandboxes_of(engine, ids))


def test_a_worker_that_dies_is_replaced(home, engine):
    with closing(join_stack(load_settings())) as stack:
        stack.ensure_roles("worker")
        first = home.process("launch worker")
        os.kill(first, signal.SIGKILL)
        eventually(lambda: stack.ensure_roles("worker") or home.processes("launch worker").keys() - {first})
    home.wait_until_empty()
    with pytest.raises(UnavailableError, match="closed"):
        stack.ensure_roles("worker")


def test_a_new_worker_starts_the_container_for_its_first_load_unasked(home, engine, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    with Client() as earlier:
        earlier.load(tmp_path / "tools.py")  # Builds the image.
    home.wait_until_empty()

    with Client() as client:
        client.inner.services.stack.expect_load(pack(tmp_path / "tools.py")[0])
        ids = eventually(lambda: [role.id for role in client.status().roles])
        (ahead,) = eventually(lambda: sandboxes_of(engine, ids))
        client.load(tmp_path / "tools.py")
        assert [container["Id"] for container in sandboxes_of(engine, ids)] == [ahead["Id"]]
    home.wait_until_empty()
    assert not sandboxes_of(engine, ids)

    with closing(join_stack(load_settings())) as stack:  # This one is stopped while it starts.
        stack.expect_load(pack(tmp_path / "tools.py")[0])
    home.wait_until_empty()
    ids = re.findall(r"worker-\w+", (home.path / "logs/worker.log").read_text())
    assert len(set(ids)) == 3 and not sandboxes_of(engine, ids)


def test_a_dropped_client_keeps_its_roles_only_while_something_of_it_is_in_use(
    home, engine, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOOLCELL_SECRET_WORD", "four")
    (tmp_path / "tools.py").write_text(TOOLS)
    tools = Client().load(tmp_path / "tools.py", allow=["secret:WORD"])
    worker = home.process("launch worker")
    gc.collect()
    assert tools.call("measure", {"seconds": 0}).output == 4
    assert home.process("launch worker") == worker

    del tools
    gc.collect()
    home.wait_until_empty()


def test_a_dropped_clients_session_ends_with_it(stack):
    client = Client(tenant="forgetful", settings=stack.settings())
    session, watcher = client.session(), stack.client("forgetful")
    del client
    gc.collect()
    assert session.run_python("print(1)").ok

    del session
    gc.collect()
    eventually(lambda: not watcher.sessions())


def test_a_restarted_server_carries_on_every_tenants_jobs_unasked(home, engine, tmp_path):
    embedded = SimpleNamespace(folder=tmp_path, env={})
    with Client() as watcher:
        with Server(embedded) as first:
            for token in TOKENS.values():
                with first.http(token) as http:
                    script = {"steps": [["Hello."]], "delay": 1}
                    http.post("/v1/jobs", json={"prompt": "Go.", "model": script}).raise_for_status()
        eventually(lambda: not watcher.status().roles)
        # These two are left in the queue of a stack that has no roles.
        with Client(tenant="florist") as client:
            client.inner.services = replace(client.inner.services, runs_jobs=False)
            client.submit(Agent(ScriptedModel("Hello.")), "Go.")
            client.submit(Agent(ScriptedModel("Hello.")), "Go.").cancel()

        with Server(embedded), Client(tenant="bakery") as bakery, Client(tenant="florist") as florist:
            eventually(lambda: (bakery.counts()["succeeded"], florist.counts()["succeeded"]) == (1, 2))
            eventually(lambda: not any(queue.depth for queue in watcher.status().queues))
    home.wait_until_empty()


def test_no_docker_is_one_clear_error(home, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    done = run_cli("tools", tmp_path / "tools.py", env={"DOCKER_HOST": "unix:///nowhere/docker.sock"})
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: Docker does not answer at unix:///nowhere/docker.sock")
    home.wait_until_empty()


def test_an_orchestrator_that_cannot_start_is_reported_by_a_later_call(home, tmp_path, monkeypatch):
    (tmp_path / "redis.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with closing(join_stack(load_settings())) as stack:
        with pytest.raises(UnavailableError, match=r"orchestrator did not start. See .*orchestrator\.log"):
            eventually(lambda: stack.ensure_roles("orchestrator"))
        assert "a broken installation" in (home.path / "logs/orchestrator.log").read_text()


@pytest.mark.parametrize(
    ("env", "subject", "detail"),
    [
        ({"DOCKER_HOST": "unix:///nowhere/docker.sock"}, "docker", "Install or start Docker"),
        ({"TOOLCELL_RUNTIME": "runsk"}, "docker", "the engine has only"),
        ({"TOOLCELL_RUNTIM": "runsc"}, "settings", "Did you mean TOOLCELL_RUNTIME?"),
    ],
)
def test_doctor_names_what_is_wrong(home, engine, env, subject, detail):
    done = run_cli("doctor", "--json", env=env)
    (failed,) = [finding for finding in json.loads(done.stdout)["findings"] if finding["verdict"] == "failed"]
    assert (done.returncode, failed["subject"]) == (1, subject)
    assert detail in failed["detail"]
