"""Promise 8: no container outlives its worker, and no secret is written anywhere."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from docker.errors import APIError

from tests.integration.sandbox.cell import SECRET, Cell, containers_of, modes, shipped
from tests.support.components import missing
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, ToolFailure
from toolcell_proto.limits import MAX_PRINT_BYTES
from toolcell_runner.supervisor.link import SILENCE_SECONDS
from toolcell_workers.engine.containers import HEARTBEAT_SECONDS

ctx = None  # A name inside the probe.


@modes(quick=["process", "gvisor"])
def test_a_secret_is_redacted_from_results_failures_tracebacks_and_prints(cell):
    def leak(how):
        token = ctx.secrets["TOKEN"]
        print("out", token)
        print("err", token, file=sys.stderr)
        if how == "fail":
            raise ToolFailure(token, token, details={token: [token]})
        if how == "raise":
            raise ValueError(f"bad {token}")
        return {token: [f"<{token}>"]}

    returned, failed, raised = (cell.call(leak, how, tool="trusted") for how in ("return", "fail", "raise"))

    assert returned.output == {"[redacted]": ["<[redacted]>"]}
    assert (returned.stdout, returned.stderr) == ("out [redacted]\n", "err [redacted]\n")
    assert failed.error.details == {"[redacted]": ["[redacted]"]}
    assert "ValueError: bad [redacted]" in raised.error.message
    assert SECRET not in "".join(result.model_dump_json() for result in (returned, failed, raised))


@modes()
def test_a_cut_that_falls_inside_a_secret_shows_none_of_it(cell):
    def straddle(limit):
        print("." * (limit - 12) + ctx.secrets["TOKEN"])

    result = cell.call(straddle, MAX_PRINT_BYTES, tool="trusted")

    assert result.stdout.lstrip(".") == f"\n[{len(SECRET) + 1} more bytes were cut]\n"


@modes()
def test_a_secret_printed_in_pieces_reaches_no_watcher_redis_log_or_inspection(cell, engine):
    def dribble():
        token = ctx.secrets["TOKEN"]
        Path("/tmp/waiting").touch()
        os.write(1, f"token: {token[:9]}".encode())
        while Path("/tmp/waiting").exists():
            time.sleep(0.01)
        os.write(1, f"{token[9:]}.\n".encode())
        return token

    script = ScriptedModel(("trusted", shipped(dribble)), "{{result}}")
    job = cell.client.submit(Agent(script, tools=[cell.probe.only("trusted")]), "Go.")
    outputs = (event.text for event in job.events() if event.type == "tool_output")
    streamed = [next(outputs)]  # The first piece has reached the worker, so the tool may go on.
    for container in containers_of(engine, cell.stack.workers[0].id):
        with suppress(APIError):  # An unused one may have gone.
            engine.api.exec_start(engine.api.exec_create(container, ["rm", "-f", "/tmp/waiting"]))
    streamed += outputs

    assert "".join(streamed) == "token: [redacted].\n"
    assert job.result().text == "[redacted]\n[Secrets in the returned value were replaced by [redacted].]"
    redis_files = b"".join(path.read_bytes() for path in cell.stack.folder.rglob("*.aof"))
    assert b"[redacted]" in redis_files
    inspected = json.dumps(inspect_all(engine, cell.stack.workers[0].id))
    assert "HostConfig" in inspected
    assert SECRET[:9] not in redis_files.decode(errors="replace") + cell.stack.logs() + inspected


def inspect_all(engine, worker_id):
    found = engine.containers.list(filters={"label": f"toolcell.worker={worker_id}"}, ignore_removed=True)
    return [container.attrs for container in found]


@pytest.fixture
def own_cell(mode, engine, start_stack, tmp_path):
    if mode == "gvisor" and "runsc" not in engine.info()["Runtimes"]:
        missing("gVisor is not registered with Docker as `runsc`.")
    stack = start_stack(env={"TOOLCELL_RUNTIME": "runsc"} if mode == "gvisor" else {})
    return Cell(stack, tmp_path, "container" if mode == "container" else "process")


def start_an_endless_call(cell):
    def chatter():
        while True:
            print("still here")
            time.sleep(0.1)

    script = ScriptedModel(("plain", shipped(chatter)), "Done.")
    job = cell.client.submit(Agent(script, tools=[cell.probe.only("plain")]), "Go.")
    next(event for event in job.events() if event.type == "tool_output")


@modes()
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
def test_a_lost_workers_containers_go_and_a_live_workers_stay(own_cell, cells, engine, fate):
    def identity():
        return os.stat("/toolset").st_ctime_ns  # noqa: PTH116

    bystander, worker = cells("process"), own_cell.stack.workers[0]
    bystanders_sandbox = bystander.run(identity, tool="small")
    own_cell.run(identity, tool="small")
    start_an_endless_call(own_cell)
    eventually(lambda: len(running(engine, worker.id)) >= 2)  # One idle and one busy.
    before = running(engine, worker.id)

    worker.send_signal(fate)

    # The end of a connection is noticed at once, and silence no sooner than this.
    patience = SILENCE_SECONDS - HEARTBEAT_SECONDS - 1 if fate == signal.SIGKILL else 60
    eventually(lambda: not before & running(engine, worker.id), seconds=patience, every=0.25)
    eventually(lambda: not running(engine, worker.id), seconds=60, every=0.25)
    worker.kill()
    # One that it was in the middle of creating is left to any other worker's sweep.
    eventually(lambda: not containers_of(engine, worker.id), seconds=60, every=0.25)
    assert bystander.run(identity, tool="small") == bystanders_sandbox


def running(engine, worker_id):
    return {each["Id"] for each in engine.api.containers(filters={"label": f"toolcell.worker={worker_id}"})}


@pytest.mark.slow
def test_a_forced_shutdown_ends_a_running_tool_and_leaves_no_container(own_cell, engine):
    worker = own_cell.stack.workers[0]
    start_an_endless_call(own_cell)

    worker.send_signal(signal.SIGTERM)
    worker.send_signal(signal.SIGINT)
    worker.wait(25)

    assert not containers_of(engine, worker.id)
