"""What a role says of itself to a supervisor, and what `toolcell health` says of a host."""

import signal
import socket
import time
from types import SimpleNamespace

import httpx2
import pytest

from tests.support.components import free_port
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel
from toolcell_runtime.probes import Vitals


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def vitals(clock):
    vitals = Vitals(stall_seconds=60, clock=lambda: clock.now)
    vitals.note_beat("")
    assert (vitals.why_not_live(), vitals.why_not_ready()) == ("", "It is starting.")
    vitals.note_ping()
    assert vitals.why_not_ready() == ""
    return vitals


@pytest.mark.parametrize(
    ("goes_on", "reason"),
    [
        (lambda vitals: vitals.note_ping(), "Its heartbeat has stopped."),
        (lambda vitals: vitals.note_beat(""), "Redis answers, but the role does not read its queue."),
    ],
)
def test_a_role_is_not_live_once_either_half_has_hung(vitals, clock, goes_on, reason):
    clock.now = 61
    goes_on(vitals)
    assert vitals.why_not_live() == vitals.why_not_ready() == reason


def test_a_role_stays_live_through_an_hour_without_redis_and_just_after(vitals, clock):
    for clock.now in range(0, 3600, 40):
        vitals.note_redis_away()
        assert (vitals.why_not_live(), vitals.why_not_ready()) == ("", "Redis does not answer.")
    clock.now += 40
    vitals.note_beat("")
    assert vitals.why_not_ready() == ""


@pytest.mark.slow
def test_probes_follow_redis_and_give_the_age_of_each_queue(start_stack):
    stack, port = start_stack(workers=0, orchestrators=0), free_port()
    stack.start_role("orchestrator", "--probe-port", port, "--concurrency", 1)
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        eventually(lambda: http.get("/ready").is_success)
        client, agent = stack.client(), Agent(ScriptedModel("Done.", delay=60))
        jobs = [client.submit(agent, "Go.") for _ in range(3)]
        eventually(lambda: http.get("/queues").json()["steps"]["oldest_seconds"] > 0)
        assert http.get("/queues").json()["steps"]["depth"] == 2
        for job in jobs:
            job.cancel()

        stack.redis.kill()
        eventually(lambda: http.get("/ready").json() == {"detail": "Redis does not answer."})
        assert [http.get(path).status_code for path in ("/live", "/queues", "/other")] == [200, 503, 404]
        stack.redis.start()
        eventually(lambda: http.get("/ready").is_success)


@pytest.mark.slow
def test_a_running_role_stays_live_while_idle_and_while_redis_is_away(start_stack):
    stack, port = start_stack(workers=0, orchestrators=0), free_port()
    # With these, a role counts as hung after 8 s.
    brief = {"TOOLCELL_LEASE_SECONDS": "2", "TOOLCELL_REDIS_URL": f"{stack.redis.url}?socket_timeout=1"}
    stack.start_role("orchestrator", "--probe-port", port, env=brief)
    for begin in (lambda: None, stack.redis.kill):
        begin()
        time.sleep(10)
        assert httpx2.get(f"http://127.0.0.1:{port}/live", trust_env=False).json() == {"status": "ok"}


@pytest.mark.slow
def test_a_probe_port_that_is_taken_is_refused_by_name(start_stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        stack = start_stack(workers=0, orchestrators=0)
        refused = stack.cli("orchestrator", "--probe-port", taken.getsockname()[1])
    assert refused.returncode != 0
    assert "Choose another --probe-port" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.slow
def test_health_fails_beside_a_hung_role_that_the_ledger_has_forgotten(start_stack):
    stack = start_stack(workers=0, orchestrators=2, env={"TOOLCELL_LEASE_SECONDS": "2"})
    client, hung = stack.client(), stack.orchestrators[0]
    hung.send_signal(signal.SIGSTOP)
    eventually(lambda: hung.id not in [role.id for role in client.status().roles])

    beside = stack.cli("health", "--timeout", "1")
    assert (beside.returncode, f"{hung.id}: not taking tasks" in beside.stdout) == (1, True)
    hung.kill()
    eventually(lambda: stack.cli("health").returncode == 0)
