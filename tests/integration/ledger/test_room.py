"""Intake slows before Redis is full, and each tenant is held to its own limits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.ledger import commit_answer, commit_calls, make_call
from tests.support.stack import eventually
from toolcell import BusyError, NotFoundError, QuotaError, UnavailableError
from toolcell_proto.calls import CallResult
from toolcell_proto.events import StepFinished
from toolcell_proto.jobs import Usage
from toolcell_proto.tools import ToolsetSpec
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.script import key
from toolcell_runtime.ledger.values import Account
from toolcell_runtime.settings import Ceiling


@pytest.fixture
def fill(ledger):
    """Sets Redis's limit so that it is this full."""

    ledger.redis.setrange("ballast", 20_000_000, "x")

    def to(share):
        ledger.redis.config_set("maxmemory", int(ledger.redis.info("memory")["used_memory"] / share))
        ledger.redis.delete(key("unlimited"))

    yield to
    ledger.redis.config_set("maxmemory", 0)


def limited(**limits):
    return {"tenants": {"acme": Ceiling(**limits)}}


def test_the_tenant_that_fills_redis_is_slowed_before_the_others(ledger, fill):
    ledger.submit_job("acme", prompt="x" * 3_000_000)
    fill(0.825)

    with pytest.raises(BusyError, match="maxmemory"):
        ledger.submit_job("acme")
    ledger.submit_job()
    fill(0.87)
    with pytest.raises(BusyError):
        ledger.submit_call()


def test_large_submissions_are_not_let_into_the_same_room_or_refused_for_their_own_size(ledger, fill):
    fill(0.6)
    values, size = ledger.values(), ledger.redis.info("memory")["maxmemory"] // 8
    run_now(values._reserve(Account("other/draft", "default", "", "call"), "0", size, None))
    with pytest.raises(BusyError):
        ledger.submit_call(arguments="x" * size)

    ledger.redis.delete(key("incoming"))
    ledger.submit_call(arguments="x" * (size * 3 // 2))


def test_a_call_that_was_accepted_is_not_reported_as_refused(ledger, fill):
    id = ledger.submit_call(destructive=True)
    fill(1.05)

    assert ledger.client().submit_work(make_call(id, destructive=True), None, 0.01) == (id, None, True)
    with pytest.raises(BusyError):
        ledger.client().submit_work(make_call(ledger.new_id()))


def test_with_no_store_a_large_result_waits_for_room(ledger, fill):
    worker, id = ledger.worker(), ledger.submit_call()
    [lease] = worker.take()
    fill(0.97)

    with ThreadPoolExecutor() as threads:
        finishing = threads.submit(lease.finish, CallResult(output="x" * 100_000))
        eventually(lambda: "room in Redis" in str(ledger.client().inspect_work(id).waiting))
        fill(0.5)
    assert finishing.result()


def test_refused_and_repeated_submissions_hold_nothing(ledger):
    worker = ledger.worker(**limited(jobs=1, held="1MB"))
    job, large = ledger.submit_job("acme"), "x" * 400_000
    for _ in range(4):
        with pytest.raises(BusyError):
            ledger.submit_job("acme", prompt=large)
        with pytest.raises(NotFoundError):
            ledger.submit_call("acme", arguments=large, workspace_id="none", filesystem=True)
        ledger.submit_job("acme", id=job, prompt=large)
        ledger.submit_call("acme", id="keyed", key="key", arguments=large)
        worker.finish_all()
    assert ledger.redis.keys(key("value", "*")) == []


def test_sessions_toolsets_and_workspaces_count_among_a_tenants_bytes(ledger):
    ledger.worker(**limited(held="20kB"))
    client, toolset = ledger.client("acme"), ToolsetSpec(source=make_call("id").toolset, tools=())
    for create in (
        client.create_session,
        client.save_toolset,
        lambda id, _: client.create_workspace(id, None),
    ):
        with pytest.raises(QuotaError):
            [create(ledger.new_id(), toolset) for _ in range(200)]
        while ledger.redis.exists(key("expires")):
            ledger.make_due("expires")
            ledger.worker()
        assert ledger.redis.hget(key("usage", "acme"), "redis") == b"0"


def test_a_submission_that_waiting_would_not_help_is_refused_for_good(ledger, fill):
    fill(0.87)
    with pytest.raises(UnavailableError, match="nothing that would free") as raised:
        ledger.submit_job()
    assert not isinstance(raised.value, BusyError)


def test_in_a_full_redis_jobs_that_have_begun_end_and_the_rest_wait_for_room(ledger, fill):
    orchestrator, worker, client = ledger.orchestrator(2), ledger.worker(), ledger.client()
    begun, queued, cancelled = (ledger.submit_job() for _ in range(3))
    first, second = orchestrator.take()
    commit_calls(first, 1, 1)
    fill(1.05)

    assert not second.begin_request(1)
    assert "room in Redis" in str(client.read_job(queued).waiting)
    client.cancel_job(cancelled)
    worker.finish_all()
    while orchestrator.beat() and (steps := orchestrator.take()):
        for step in steps:
            commit_answer(step)
    statuses = [client.read_job(job).summary.status for job in (begun, queued, cancelled)]
    assert statuses == ["succeeded", "queued", "cancelled"]
    fill(0.92)
    with pytest.raises(UnavailableError, match="nothing that would free"):
        ledger.submit_job()

    fill(0.5)
    orchestrator.beat()
    assert commit_answer(*orchestrator.take())


def test_a_tenant_has_only_so_many_unfinished_jobs(ledger):
    orchestrator = ledger.orchestrator(**limited(jobs=2))
    jobs = [ledger.submit_job(tenant) for tenant in ("acme", "acme", "other", "other", "other")]

    with pytest.raises(BusyError, match="acme has its most jobs in flight, 2"):
        ledger.submit_job("acme")
    assert ledger.submit_job("acme", id=jobs[0]) == jobs[0]
    commit_answer(*orchestrator.take())
    ledger.submit_job("acme")


def test_a_tenant_has_only_so_many_calls_at_once_whether_direct_or_in_jobs(ledger):
    orchestrator, worker = ledger.orchestrator(), ledger.worker(slots=9, **limited(calls=2))
    job = ledger.submit_job("acme")
    commit_calls(*orchestrator.take(), 1, 5, tenant="acme")
    direct, other = [ledger.submit_call("acme") for _ in range(2)], ledger.submit_call()
    with pytest.raises(BusyError, match="most calls"):
        ledger.submit_call("acme")
    assert "limit `calls`" in str(ledger.client("acme").read_job(job).waiting)

    *running, others = worker.take()
    assert (len(running), others.id) == (2, other)
    order = []
    while running:
        order.append(running[0].id)
        running.pop(0).finish(CallResult())
        running += worker.take()
        assert len(running) <= 2
    assert (len(order), order.index(direct[0]) < 4) == (7, True)


def test_a_tenant_that_holds_its_most_bytes_is_refused_until_some_expire(ledger):
    orchestrator = ledger.orchestrator(**limited(held="1MB"))
    ledger.submit_job("acme", prompt="x" * 600_000)
    commit_answer(*orchestrator.take(), "y" * 600_000)

    for submit in (ledger.submit_job, ledger.submit_call):
        with pytest.raises(QuotaError, match=r"acme may hold 1\.0 MB\. It holds 1\.[12] MB"):
            submit("acme")
        submit("other")
    ledger.make_due("expires")
    orchestrator.beat()
    ledger.submit_job("acme")
    with pytest.raises(QuotaError):
        ledger.submit_call("acme", arguments="x" * 2_000_000)


def test_a_tenant_that_has_used_its_tokens_waits_for_the_next_day(ledger):
    orchestrator = ledger.orchestrator(**limited(daily_tokens=100))
    job = ledger.submit_job("acme")
    for step, total in enumerate((60, 90, 110), 1):
        [lease] = orchestrator.take()
        assert lease.begin_request(step)
        lease.commit([StepFinished(step=step, usage=Usage(input_tokens=total - 5, output_tokens=5))])

    assert not orchestrator.take()[0].begin_request(4)
    assert "daily_tokens" in str(ledger.client("acme").read_job(job).waiting)
    with pytest.raises(QuotaError, match="acme has used its 100 tokens"):
        ledger.submit_job("acme")
    ledger.submit_job()
    assert commit_answer(*orchestrator.take())

    ledger.redis.delete(*ledger.redis.keys(key("tokens", "acme", "*")))
    ledger.make_due("delayed")
    orchestrator.beat()
    assert commit_answer(*orchestrator.take())


def test_a_role_with_no_limits_does_not_lift_anothers_until_that_one_has_gone(ledger):
    strict, lax = ledger.orchestrator(**limited(jobs=1)), ledger.worker()
    ledger.submit_job("acme")
    lax.beat()
    with pytest.raises(BusyError):
        ledger.submit_job("acme")

    strict.membership.leave(strict.id)
    ledger.make_due("limits:")
    with pytest.raises(BusyError):
        ledger.submit_job("acme")
    lax.beat()
    ledger.submit_job("acme")
