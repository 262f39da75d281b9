"""`toolcell up`, `down` and `build-base`."""

import ipaddress
import json
import os
import secrets
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.integration.agents.test_deletion import holders
from tests.support.components import missing
from tests.support.jaeger import Jaeger
from tests.support.stack import eventually, run_cli
from toolcell import Agent, Client, ScriptedModel
from toolcell.stack.jaeger import jaeger_command
from toolcell_runtime.settings import Settings

pytestmark = pytest.mark.slow

NUMPY_TOOL = '''
# /// script
# dependencies = ["numpy"]
# ///
import numpy
from toolcell import tool

@tool
def total() -> int:
    """Add some numbers."""
    return int(numpy.arange(4).sum())
'''


def listening_addresses(pids):
    """Where these processes take TCP connections or UDP datagrams."""
    sockets = {
        os.path.realpath(fd).rpartition("/")[2] for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()
    }
    for table in Path("/proc/net").glob("[tu][cd]p*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] in ("0A", "07") and f"socket:[{row[9]}]" in sockets:
                number = int(row[1].partition(":")[0], 16)
                yield ipaddress.ip_address(number.to_bytes(len(row[1]) // 2 - 2, sys.byteorder))


def test_up_serves_every_client_and_traces_to_jaeger_until_down(home, engine, monkeypatch):
    jaeger_command(Settings().jaeger_image, 0, 0) or missing("There is no Jaeger to start.")
    with Client() as early:
        queueing = Client.over(replace(early.inner.services, runs_jobs=False))
        job_id = queueing.submit(Agent(ScriptedModel("Done.")), "Go.").id
    monkeypatch.delenv("OTEL_TRACES_EXPORTER")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
    up = json.loads(run_cli("up", "--json").stdout)
    assert up["started"]
    assert json.loads(run_cli("up", "--json").stdout) == up | {"started": False}
    assert {str(address) for address in listening_addresses(home.processes())} == {"127.0.0.1"}

    roles = home.processes("toolcell.stack.launch")
    with Client() as client:
        job = client.job(job_id)
        assert job.result(60).text == "Done."
        assert client.inner.services.stack.jaeger_url == up["jaeger_url"]
    assert Jaeger(up["jaeger_url"], {}).trace(job.trace_id).root.name.startswith("invoke_agent")
    doctor = run_cli("doctor")
    assert doctor.returncode == 0
    assert "A call went through the queue" in doctor.stdout
    assert home.processes("toolcell.stack.launch") == roles

    os.kill(home.process("launch worker"), signal.SIGKILL)
    eventually(lambda: home.processes("launch worker").keys() - roles.keys())
    assert run_cli("down").stdout == "The stack is down.\n"
    assert not home.processes("toolcell.stack.launch")
    home.wait_until_empty()
    assert run_cli("down").stdout == "No stack was up.\n"


def test_up_rewrites_its_log_after_a_deletion_while_it_runs(home, engine):
    word, folder = secrets.token_hex(8), Path(os.environ["TOOLCELL_HOME"])
    run_cli("up")
    with Client() as client:
        job = client.submit(Agent(ScriptedModel("Done.")), word)
        assert job.result(60).ok and holders(folder, word)
        job.delete()

    eventually(lambda: not holders(folder, word), every=0.3)
    assert run_cli("down").stdout == "The stack is down.\n"


def test_a_killed_stack_leaves_nothing_and_counts_as_down(home, engine):
    up = json.loads(run_cli("up", "--json").stdout)
    assert "OTEL_TRACES_EXPORTER" in up["without_jaeger"]
    os.kill(up["pid"], signal.SIGKILL)
    home.wait_until_empty()
    assert json.loads(run_cli("down", "--json").stdout) == {"stopped": False}


def test_up_without_docker_says_so_and_leaves_nothing(home):
    done = run_cli("up", env={"DOCKER_HOST": "unix:///nowhere/docker.sock"})
    assert done.returncode == 1
    assert "Error: Docker does not answer" in done.stderr
    home.wait_until_empty()


def test_up_refuses_to_stand_beside_another_redis(home):
    done = run_cli("up", env={"TOOLCELL_REDIS_URL": "redis://127.0.0.1:1"})
    assert done.returncode == 2
    assert "toolcell worker" in done.stderr


def test_build_base_names_the_program_that_it_needs():
    done = run_cli("build-base", env={"PATH": ""})
    assert done.returncode == 1
    assert "apt-get install mmdebstrap" in done.stderr


def test_a_base_built_from_debians_packages_runs_a_tool_with_compiled_wheels(home, engine, tmp_path):
    (tmp_path / "tools.py").write_text(NUMPY_TOOL)
    tag = f"toolcell-test-base:{secrets.token_hex(6)}"
    assert run_cli("build-base", "--tag", tag, timeout=230).returncode == 0
    try:
        done = run_cli("call", tmp_path / "tools.py", "total", "{}", env={"TOOLCELL_BASE_IMAGE": tag})
        assert done.stdout == "6\n", done.stderr
    finally:
        engine.images.remove(tag)
