import time

import pytest

from tests.support.ledger import BUNDLE, commit_answer, commit_calls, make_call
from toolcell import NotFoundError, UnavailableError
from toolcell_proto.calls import CallError, CallResult, ErrorKind
from toolcell_proto.events import Text
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.script import MissingBundleError, key

DAY = 24 * 3600


def lose(ledger, worker, sweeper):
    ledger.make_due("roles", worker.id)
    sweeper.beat()


def test_a_lost_workers_call_runs_again_and_its_late_result_is_refused(ledger):
    first = ledger.worker()
    id = ledger.submit_call()
    [stale], second = first.take(), ledger.worker()
    lose(ledger, first, second)
    [fresh] = second.take()

    assert (fresh.attempt, fresh.lost) == (2, 1)
    assert not stale.begin_effect(once=True)
    assert not stale.finish(CallResult(output="stale"))
    assert fresh.finish(CallResult(output="fresh"))
    assert ledger.result(id).output == "fresh"


def test_a_call_that_began_an_effect_is_not_run_again(ledger):
    first = ledger.worker()
    id = ledger.submit_call()
    assert first.take()[0].begin_effect(once=True)
    second = ledger.worker()
    lose(ledger, first, second)

    assert second.take() == []
    assert (ledger.result(id).error.kind, ledger.result(id).error.may_have_run) == ("outcome_unknown", True)


def test_a_message_that_vanishes_is_sent_again_but_a_backlog_is_not(ledger):
    worker = ledger.worker()
    ids = [ledger.submit_call() for _ in range(3)]
    ledger.redis.delete(key("inbox", worker.id))
    ledger.make_due("leases")
    worker.beat()

    assert [call.id for call in worker.finish_all()] == ids


def test_a_renewed_lease_does_not_expire(ledger):
    worker = ledger.worker()
    ledger.submit_call()
    [lease] = worker.take()
    ledger.make_due("leases")

    assert not worker.beat().ended_leases
    assert worker.take() == []
    assert lease.finish(CallResult())


def test_leases_do_not_expire_straight_after_redis_was_away(ledger):
    running, sweeper = ledger.worker(), ledger.orchestrator()
    ledger.submit_call()
    [lease] = running.take()
    ledger.make_due("leases")
    ledger.redis.set(key("swept"), 0)
    sweeper.beat()

    assert lease.finish(CallResult())


def test_a_sweeper_with_a_short_lease_gives_slower_roles_time_to_come_back(ledger):
    sweeper = ledger.orchestrator()
    sweeper.membership.beat_seconds = 0.001
    ledger.redis.set(key("swept"), 0)
    sweeper.membership.beat(sweeper.status, [], "")

    assert ledger.redis.pttl(key("grace")) > 1000


@pytest.mark.parametrize(
    ("timetable", "entry"), [("leases", "gone"), ("delayed", "gone"), ("expires", "job gone")]
)
def test_a_damaged_record_is_reported_once_and_does_not_stop_the_sweep(ledger, timetable, entry):
    first = ledger.worker()
    id, second = ledger.submit_call(), ledger.worker()
    ledger.redis.zadd(key(timetable), {entry: -1})
    ledger.make_due("roles", first.id)

    [fault] = second.beat(damaged=True).faults + second.beat(damaged=True).faults
    assert (fault.startswith("gone"), [lease.id for lease in second.take()]) == (True, [id])
    assert second.beat().faults == []


@pytest.mark.parametrize(("once", "kind"), [(False, "unavailable"), (True, "outcome_unknown")])
def test_a_caller_can_give_up_on_a_dead_worker_that_nobody_is_left_to_sweep(ledger, once, kind):
    worker, client = ledger.worker(), ledger.client()
    id = ledger.submit_call()
    worker.take()[0].begin_effect(once=once)
    worker.beat(slots=0)
    client.withdraw_work(id, "Nobody.")
    assert not client.inspect_work(id).stranded

    ledger.make_due("leases")
    assert client.inspect_work(id).stranded
    client.withdraw_work(id, "Nobody.")
    assert ledger.result(id).error.kind == kind


@pytest.mark.parametrize(
    ("kind", "once", "tried_again"),
    [
        ("unavailable", False, True),
        ("denied", False, True),
        ("unavailable", True, False),
        ("exception", False, True),
        ("exception", True, False),
        ("invalid_arguments", True, True),
    ],
)
def test_a_key_is_not_used_up_by_a_call_that_failed_with_no_effect(ledger, kind, once, tried_again):
    worker, id = ledger.worker(), ledger.submit_call(key="order 7")
    [lease] = worker.take()
    lease.begin_effect(once=once)
    lease.finish(CallResult.failure(kind, "No."))
    assert ledger.result(id).error.kind == kind

    for _ in range(2):
        ledger.submit_call(id=id, key="order 7")
        ran = worker.finish_all()
    assert (ledger.result(id).ok, ran) == (tried_again, [])


def test_code_whose_upload_was_interrupted_counts_as_missing(ledger, monkeypatch):
    archive, send = bytes(MB) + b"end", ledger.connection.send

    async def interrupted(*commands, **options):
        reply = await send(*commands, **options)
        if commands[0][0] == "HSET":
            raise InterruptedError
        return reply

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(ledger.connection, "send", interrupted)
        ledger.client().store_bundle(BUNDLE, archive)
    with pytest.raises(MissingBundleError):
        ledger.client().submit_work(make_call("any"))

    ledger.client().store_bundle(BUNDLE, archive)
    assert ledger.worker().membership.fetch_bundle("default", BUNDLE) == archive


def test_a_call_that_keeps_killing_workers_is_given_up(ledger):
    id, sweeper = ledger.submit_call(), ledger.orchestrator()
    for _ in range(ledger.settings.max_lost_workers):
        assert ledger.result(id) is None
        lose(ledger, ledger.worker(), sweeper)

    assert ledger.result(id).error.kind == "crashed"
    assert ledger.result(id).attempts == ledger.settings.max_lost_workers


def test_a_retry_waits_in_the_ledger_and_runs_once_however_long_its_backoff(ledger):
    worker = ledger.worker()
    id = ledger.submit_call()
    worker.take()[0].retry(CallError(kind=ErrorKind.TIMEOUT, message="Slow."), 100_000, [])
    ledger.make_due("leases")
    worker.beat()
    assert worker.take() == []
    assert "backoff after attempt 1" in ledger.client().inspect_work(id).waiting.reason

    ledger.make_due("delayed")
    worker.beat()
    worker.beat()
    assert [(lease.attempt, lease.failures) for lease in worker.take()] == [(2, 1)]


def test_a_call_whose_caller_has_gone_does_not_run_later(ledger):
    id = ledger.submit_call()
    ledger.make_due("wanted")
    ledger.orchestrator()

    assert ledger.worker().take() == []
    assert ledger.client().inspect_work(id) is None


def test_events_sent_twice_after_a_broken_connection_are_shown_once(ledger):
    orchestrator, job = ledger.orchestrator(), ledger.submit_job()
    [lease] = orchestrator.take()
    for _ in range(2):
        lease._batches = iter([1])
        lease.emit(Text(step=1, text="Hello"))

    assert [event.type for event in ledger.events(job)] == ["started", "text"]


def test_an_upload_waits_for_earlier_writers_and_loses_its_place_by_silence(ledger):
    worker, client = ledger.worker(), ledger.client()
    client.create_workspace("files", "base")
    ledger.submit_call(workspace_id="files", filesystem=True)
    assert client.begin_upload("upload", "files") is client.begin_upload("silent", "files") is None
    ledger.submit_call(workspace_id="files", filesystem=True)

    assert worker.take()[0].finish(CallResult(), manifest="base+1")
    assert client.begin_upload("upload", "files") == "base+1"
    assert (client.finish_upload("upload", "base+1+2"), worker.take()) == (True, [])
    assert client.finish_upload("upload", "base+1+2")  # As after a lost answer.
    ledger.make_due("wanted", "silent")
    worker.beat()
    assert (client.finish_upload("silent", "stale"), worker.take()[0].manifest) == (False, "base+1+2")


def test_a_call_waits_for_earlier_writers_and_then_keeps_its_version_of_the_workspace(ledger):
    worker, client = ledger.worker(slots=4), ledger.client()
    client.create_workspace("files", "v0")
    ids = [
        ledger.submit_call(workspace_id="files", filesystem=access) for access in (True, "read", True, True)
    ]
    [first] = worker.take()
    assert "an earlier call that writes" in client.inspect_work(ids[1]).waiting.reason
    first.finish(CallResult(), manifest="v1")

    reader, second = worker.take()
    reader.retry(CallError(kind=ErrorKind.TIMEOUT, message="Slow."), 1000, [])
    second.finish(CallResult(), manifest="v2")
    ledger.make_due("delayed")
    worker.beat()

    assert [(lease.id, lease.manifest) for lease in worker.take()] == [(ids[3], "v2"), (ids[1], "v1")]
    assert worker.membership.workspace_heads() == {"v1", "v2"}


def test_a_dead_embedded_clients_calls_do_not_hold_up_a_workspace(ledger):
    worker = ledger.worker(stack_id="alive")
    ledger.client().create_workspace("files", "v0")
    orphan, own = (
        ledger.submit_call(stack_id=id, workspace_id="files", filesystem=True) for id in ("dead", "alive")
    )
    ledger.client(stack_id="alive").inspect_work(own)
    assert worker.take() == []  # Its worker may only be starting.

    ledger.redis.hincrby(key("work", orphan), "rank", -60_000_000)
    ledger.client(stack_id="alive").inspect_work(own)
    assert [lease.id for lease in worker.take()] == [own]


def test_a_dead_embedded_clients_job_does_not_hold_up_its_workspace(ledger):
    dead, worker = ledger.orchestrator(stack_id="dead"), ledger.worker(stack_id="alive")
    job = ledger.submit_job(stack_id="dead")
    [orphan] = commit_calls(dead.take()[0], 1, 1, workspace_id=job, filesystem=True)
    dead.membership.leave(dead.id)
    ledger.redis.hincrby(key("work", orphan), "rank", -60_000_000)

    assert ledger.client(stack_id="alive").begin_upload("upload", job) is None
    assert [lease.id for lease in worker.take()] == [orphan]


def test_a_workspace_does_not_expire_while_a_call_writes_to_it(ledger):
    worker, client = ledger.worker(), ledger.client()
    client.create_workspace("files", "v0")
    ledger.submit_call(workspace_id="files", filesystem=True)
    ledger.make_due("expires")
    worker.beat()
    assert client.workspace_head("files") == "v0"

    worker.finish_all()
    ledger.make_due("expires")
    worker.beat()
    assert worker.membership.workspace_heads() == set()


def test_a_line_of_writers_does_not_keep_a_slot_to_itself(ledger):
    worker = ledger.worker()
    ledger.client().create_workspace("files", "v0")
    for _ in range(3):
        ledger.submit_call(tool="write", workspace_id="files", filesystem=True)
    ledger.submit_call(tool="other")

    assert [call.tool.name for call in worker.finish_all()] == ["write", "other", "write", "write"]


def test_a_job_keeps_the_retention_that_it_was_accepted_with(ledger):
    def days_left(job):
        return round((ledger.redis.zscore(key("expires"), f"job {job}") / 1000 - time.time()) / DAY)

    lasting = ledger.orchestrator(slots=0, retention_seconds=30 * DAY)
    hasty = ledger.orchestrator(slots=2, retention_seconds=1)
    by_roles, by_client = ledger.submit_job(), ledger.submit_job(retention_seconds=2 * DAY)
    lasting.membership.leave(lasting.id)
    for lease in hasty.take():
        commit_answer(lease)

    assert (days_left(by_roles), days_left(by_client)) == (30, 2)


def test_the_roles_retention_holds_while_they_restart(ledger):
    role = ledger.orchestrator(retention_seconds=30 * DAY)
    role.membership.leave(role.id)

    assert int(ledger.redis.hget(key("job", ledger.submit_job()), "retention")) == 30 * DAY


def test_what_format_1_stored_is_kept_for_a_week_whatever_a_role_says(ledger):
    hasty = ledger.orchestrator(slots=2, retention_seconds=1)
    young, old = ledger.submit_job(), ledger.submit_job()
    for lease in hasty.take():
        commit_answer(lease)
    ledger.redis.delete(key("expires"))
    for job, days in ((young, 6), (old, 8)):
        ledger.redis.zadd(key("expiring"), {f"job {job}": (time.time() - days * DAY) * 1000})
    hasty.beat()
    hasty.beat()

    assert [job.id for job in ledger.client().list_jobs(None, None, None, 10)] == [young]


def test_finished_jobs_expire_whole_and_unfinished_ones_keep_their_code(ledger):
    orchestrator = ledger.orchestrator(slots=2)
    finished, unfinished = ledger.submit_job(group="batch"), ledger.submit_job()
    done, parked = orchestrator.take()
    commit_answer(done)
    commit_calls(parked, 1, 1, ask=True)
    ledger.make_due("expires")
    orchestrator.beat()

    assert ledger.redis.keys(f"*{finished}*") == ledger.redis.keys("*batch*") == []
    assert [job.id for job in ledger.client().list_jobs(None, None, None, 10)] == [unfinished]
    assert orchestrator.membership.fetch_bundle("default", BUNDLE) == b"code"
    assert all(ledger.redis.ttl(name) == -1 for name in ledger.redis.keys(f"*{unfinished}*"))

    ledger.client().cancel_job(unfinished)
    ledger.make_due("expires")
    orchestrator.beat()
    assert ledger.redis.keys("*bundle*") == []


def test_another_tenant_finds_nothing_of_a_job(ledger):
    job, other = ledger.submit_job("owner"), ledger.client("other")
    for ask in (other.read_job, other.read_spec, other.read_result, other.cancel_job, other.workspace_head):
        with pytest.raises(NotFoundError):
            ask(job)
    assert other.list_jobs(None, None, None, 10) == []


def test_new_work_is_refused_near_the_memory_limit_while_accepted_work_finishes(ledger):
    worker = ledger.worker()
    id = ledger.submit_call()
    ledger.redis.setrange("ballast", 20_000_000, "x")
    ledger.redis.config_set("maxmemory", int(ledger.redis.info("memory")["used_memory"] * 1.15))
    ledger.redis.delete(key("unlimited"))
    try:
        for submit in (ledger.submit_call, ledger.submit_job):
            with pytest.raises(UnavailableError, match="near its memory limit"):
                submit()
        worker.beat()
        worker.finish_all()
        assert ledger.result(id).ok
    finally:
        ledger.redis.config_set("maxmemory", 0)


def test_finished_jobs_still_expire_when_redis_is_full(ledger):
    orchestrator, job = ledger.orchestrator(), ledger.submit_job()
    commit_answer(orchestrator.take()[0])
    ledger.make_due("expires")
    ledger.redis.config_set("maxmemory", 1)
    try:
        orchestrator.beat()
    finally:
        ledger.redis.config_set("maxmemory", 0)

    assert ledger.redis.keys(f"*{job}*") == []


def test_a_redis_that_could_lose_writes_is_noticed(ledger):
    assert ledger.worker().membership.durability_faults() == ["appendfsync is no and should be always"]
