"""What an operator sees and does through Celery's own commands and Flower."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import pytest

from tests.support.components import free_port
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel
from toolcell_runtime.ledger.script import key

CELERY = (sys.executable, "-m", "celery", "-A", "toolcell.celery_app")
PRIVATE = "the customer's card"


def celery(fleet, *arguments):
    command = [*CELERY, *arguments]
    return subprocess.run(
        command, env=os.environ | fleet.env, capture_output=True, text=True, timeout=60
    ).stdout


@contextmanager
def monitor(fleet, log, *arguments):
    env = os.environ | fleet.env | {"PYTHONUNBUFFERED": "1", "FLOWER_UNAUTHENTICATED_API": "true"}
    with log.open("wb") as output, subprocess.Popen([*CELERY, *arguments], env=env, stdout=output) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
def running(fleet, tools):
    """The id and the future result of a call that runs until it is cancelled."""
    [worker] = fleet.workers
    with ThreadPoolExecutor() as threads:
        result = threads.submit(tools.call, "echo", {"text": PRIVATE, "seconds": 55})
        [id] = eventually(lambda: fleet.redis.connection.hkeys(key("held", worker.id)))
        yield id.decode(), result
        if not result.done():
            celery(fleet, "control", "revoke", id)


@pytest.mark.slow
def test_no_task_event_is_sent_until_someone_listens_and_then_none_has_arguments(fleet, tools, tmp_path):
    with fleet.redis.connection.pubsub() as channels:
        channels.psubscribe("*")
        assert tools.call("echo").ok
        fleet.redis.connection.publish("end", "")
        seen = list(iter(lambda: channels.get_message(timeout=30)["channel"], b"end"))
    assert not [channel for channel in seen if b"task" in channel]

    with monitor(fleet, log := tmp_path / "events", "events", "--dump"):
        eventually(
            lambda: tools.call("echo", {"text": PRIVATE}) and "task succeeded: echo" in log.read_text(),
            every=0.2,
        )
        tools.call("echo", {"seconds": PRIVATE})
        eventually(lambda: "TaskFailed('invalid_arguments')" in log.read_text())
    assert "result='ok'" in log.read_text()
    assert "card" not in log.read_text()


@pytest.mark.slow
def test_inspect_shows_the_roles_and_a_running_call_which_revoke_cancels(fleet, running):
    id, result = running
    assert "2 nodes online" in celery(fleet, "status")
    shown = celery(fleet, "inspect", "active", "--json")
    assert [(task["id"], task["name"]) for tasks in json.loads(shown).values() for task in tasks] == [
        (id, "echo")
    ]
    assert "card" not in shown

    assert "cancelled" not in celery(fleet, "control", "revoke", "unknown")
    assert f"cancelled {id}" in celery(fleet, "control", "revoke", id)
    assert (result.result(30).error.kind, "revoked" in result.result().error.message) == ("cancelled", True)


@pytest.mark.slow
def test_flower_shows_the_workers_and_the_calls_and_can_revoke_a_jobs_step(fleet, client, tools, tmp_path):
    def get(path, body=None):
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/api/{path}", body) as reply:
            return json.load(reply)
        return {}

    port = free_port()
    with monitor(fleet, tmp_path / "flower", "flower", "--address=127.0.0.1", f"--port={port}"):
        eventually(lambda: len(get("workers?refresh=1")) == 2, every=0.2)
        tasks = eventually(
            lambda: tools.call("echo", {"text": PRIVATE}) and get("tasks?taskname=echo"), every=0.2
        )
        assert "card" not in json.dumps([tasks, get("workers")])

        job = client.submit(Agent(ScriptedModel("Slow.", delay=55)), "Go.")
        eventually(lambda: job.status == "running")
        get(f"task/revoke/{job.id}?terminate=true", b"")
        assert job.result(30).finish_reason == "cancelled"


@pytest.mark.slow
def test_what_would_change_nothing_is_refused_with_toolcells_own_way(fleet):
    assert "Use @tool(timeout=...)" in celery(fleet, "control", "time_limit", "toolcell.call", "1", "2")
    refused = subprocess.run([*CELERY, "worker"], env=os.environ | fleet.env, capture_output=True, timeout=60)
    assert (refused.returncode, b"`toolcell worker`" in refused.stderr) == (1, True)


@pytest.mark.slow
def test_shutdown_drains_a_role(fleet):
    role = fleet.start_role("orchestrator")
    celery(fleet, "control", "shutdown", "--destination", f"{role.id}@{os.uname().nodename}")

    assert role.wait(30) == 0


def test_kombu_still_has_the_switch_that_keeps_it_from_restoring_messages():
    from kombu.transport.virtual import Channel, QoS

    assert Channel.do_restore is True
    assert "do_restore" in QoS.restore_unacked_once.__code__.co_names
