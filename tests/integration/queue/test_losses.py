"""Promises 5 and 6, with real processes that die, freeze and drain."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel
from toolcell_runtime.ledger.script import key

FAR_OFF_MS = 10**13


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as pool:
        yield pool


@contextmanager
def frozen(fleet, worker):
    """The worker stands still, and the ledger goes on giving it work until the test ends its leases."""
    redis = fleet.redis.connection
    eventually(lambda: int(redis.hget(key("role", worker.id), "slots") or 0))
    worker.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
        redis.ping()  # By its answer, Redis has run any heartbeat that was on its way.
        redis.hset(key("role", worker.id), mapping={"fresh_until": FAR_OFF_MS, "lease": 3_600_000})
        redis.zadd(key("roles"), {worker.id: FAR_OFF_MS})
        yield
    finally:
        worker.send_signal(signal.SIGCONT)


def submit(client, tools, *calls):
    agent = Agent(ScriptedModel(list(calls), "Done."), tools=[tools], approval={"*": "allow"})
    return client.submit(agent, "Go.")


def results(job):
    assert job.result(90).ok
    return {event.name: event.result for event in job.events() if event.type == "tool_result"}


@pytest.mark.slow
def test_a_tool_that_lasts_three_leases_has_one_effect(tools, effects):
    result = tools.call("post", {"seconds": 9})
    assert (result.ok, result.attempts, effects.total) == (True, 1, 1)


def test_after_a_worker_is_killed_only_safe_calls_run_again(fleet, client, tools, effects):
    calls = ("destroy", {"seconds": 20}), ("post", {"seconds": 20}), ("put", {"first_seconds": 20})
    job = submit(client, tools, *calls)
    eventually(lambda: effects.total == 3)
    fleet.workers[0].kill()
    fleet.start_role("worker")

    outcome = results(job)
    assert outcome["destroy"].error.kind == outcome["post"].error.kind == "outcome_unknown"
    assert outcome["destroy"].error.may_have_run
    assert outcome["put"].output == outcome["put"].attempts == 2
    assert sorted(effects.counts.values()) == [1, 1, 2]


def test_a_thawed_worker_starts_no_effect_of_a_call_that_has_moved_on(fleet, client, tools, effects, threads):
    assert tools.call("post").ok
    [stale] = fleet.workers
    with frozen(fleet, stale):
        call = threads.submit(tools.call, "post", key="moved on")
        eventually(lambda: fleet.redis.connection.hlen(key("held", stale.id)))
        other = fleet.start_role("worker")
        fleet.redis.connection.zadd(key("roles"), {stale.id: 0})
        result = call.result()
    eventually(lambda: len(client.status().roles) == 3)
    stale.terminate()  # It drains first, so it has dealt with its stale message.
    stale.wait(30)

    assert (result.attempts, effects.counts[result.output], fleet.workers) == (2, 1, [other])


def test_a_message_deleted_from_its_queue_is_sent_again(fleet, tools, threads):
    [worker], redis = fleet.workers, fleet.redis.connection
    with frozen(fleet, worker):
        calls = [threads.submit(tools.call, "echo", {"text": text}) for text in "abc"]
        eventually(lambda: redis.hlen(key("held", worker.id)) == 3)
        assert redis.delete(key("inbox", worker.id))
        redis.zadd(key("leases"), dict.fromkeys(redis.hkeys(key("held", worker.id)), 0))

    assert [call.result().output for call in calls] == list("abc")
    assert max(call.result().attempts for call in calls) == 2


def test_a_message_delivered_twice_has_one_effect(fleet, tools, effects, threads):
    [worker], redis = fleet.workers, fleet.redis.connection
    with frozen(fleet, worker):
        calls = [threads.submit(tools.call, "post", {"seconds": 0.5}) for _ in range(2)]
        eventually(lambda: redis.hlen(key("held", worker.id)) == 2)
        redis.lpush(key("inbox", worker.id), redis.lindex(key("inbox", worker.id), 0))

    assert all(call.result().ok for call in calls)
    assert effects.total == 2


def test_damaged_messages_do_not_cost_those_that_are_popped_with_them(fleet, tools, threads):
    [worker], redis = fleet.workers, fleet.redis.connection
    with frozen(fleet, worker):
        redis.lpush(key("inbox", worker.id), b"\xff{")  # For the pop that may be waiting.
        redis.lpush(key("inbox", worker.id), b"\xff{", "[]", "{}")
        calls = [threads.submit(tools.call, "echo", {"text": text}) for text in "ab"]
        eventually(lambda: redis.hlen(key("held", worker.id)) == 2)

    assert [(call.result(30).output, call.result().attempts) for call in calls] == [("a", 1), ("b", 1)]


@pytest.mark.slow
def test_a_map_has_each_effect_once_across_restarts_of_redis(fleet, tools, effects):
    def arguments():
        for number in range(150):
            if number % 40 == 39:
                fleet.redis.restart()
            yield {}

    assert [result.error for result in tools.map("destroy", arguments(), approved=True)] == [None] * 150
    assert effects.total == 150


@pytest.mark.slow
def test_work_resumes_after_each_of_three_restarts_of_redis(fleet, client, tools, effects):
    jobs = []
    for _ in range(3):
        jobs += [submit(client, tools, ("destroy", {"seconds": 0.1}), ("echo", {})) for _ in range(3)]
        fleet.redis.restart()
        assert tools.call("echo", {"text": "back"}).output == "back"

    assert all(results(job)["echo"].ok for job in jobs)
    assert set(effects.counts.values()) == {1}
    assert fleet.cli("health").returncode == 0


def test_cancel_ends_a_running_tool_and_the_next_call_works(client, tools, effects):
    job = submit(client, tools, ("destroy", {"seconds": 3000}))
    eventually(lambda: effects.total)
    job.cancel()

    assert (job.status, job.result().finish_reason) == ("cancelled", "cancelled")
    [result] = [event.result for event in job.events() if event.type == "tool_result"]
    assert (result.error.kind, result.error.may_have_run) == ("cancelled", True)
    assert tools.call("destroy", approved=True).ok


@pytest.mark.slow
def test_a_thousand_calls_from_many_threads_leave_few_connections(fleet, tools, threads):
    texts = [str(number) for number in range(1000)]
    assert list(threads.map(lambda text: tools.call("echo", {"text": text}).output, texts)) == texts
    assert len(fleet.redis.connection.client_list()) < 32 + 30


def test_sigterm_lets_running_calls_finish_and_takes_no_more(fleet, client, tools, effects):
    job = submit(client, tools, ("post", {"seconds": 2}))
    eventually(lambda: effects.total)
    [worker] = fleet.workers
    worker.terminate()

    assert worker.wait(30) == 0
    assert (results(job)["post"].ok, effects.total) == (True, 1)
    assert [role.name for role in client.status().roles] == ["orchestrator"]


@pytest.mark.slow
def test_a_second_signal_ends_running_tools_and_gives_back_the_safe_ones(fleet, client, tools, effects):
    job = submit(client, tools, ("destroy", {"seconds": 50}), ("put", {"first_seconds": 50}))
    eventually(lambda: effects.total == 2)
    [worker] = fleet.workers
    worker.terminate()
    worker.send_signal(signal.SIGINT)
    assert worker.wait(20) == 0

    assert "no worker serves the queue 'network'" in job.waiting.reason
    fleet.start_role("worker")
    outcome = results(job)
    assert (outcome["destroy"].error.kind, outcome["put"].output) == ("outcome_unknown", 2)


@pytest.mark.slow
def test_a_direct_call_that_no_worker_serves_fails_clearly(fleet, tools):
    for worker in fleet.workers:
        worker.terminate()
        worker.wait(30)
    worker = fleet.start_role("worker", "--queues", "plain")

    error = tools.call("post").error
    assert error.kind == "unavailable"
    assert "no worker serves the queue 'network'" in error.message
    assert tools.call("echo").ok
    worker.terminate()
    worker.wait(30)


@pytest.mark.slow
def test_the_health_check_fails_for_a_worker_that_is_not_consuming(start_stack):
    stack = start_stack(orchestrators=0, env={"TOOLCELL_LEASE_SECONDS": "60"})
    assert stack.cli("health").returncode == 0
    stack.workers[0].send_signal(signal.SIGSTOP)

    unhealthy = stack.cli("health", "--timeout", "0.5")
    assert (unhealthy.returncode, "not taking tasks" in unhealthy.stdout) == (1, True)
