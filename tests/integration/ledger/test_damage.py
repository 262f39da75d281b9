"""One job's trouble is its own: a damaged record, a call that kills its worker, a cancelled backlog."""

import random

import pytest

from tests.support.ledger import commit_answer, commit_calls
from toolcell import NotFoundError
from toolcell_proto.calls import CallResult
from toolcell_runtime.ledger.script import MissingBundleError, key

HARMS = {
    "deleted": lambda redis, name: redis.delete(name),
    "overwritten": lambda redis, name: redis.set(name, "Not a hash."),
    "without a field": lambda redis, name: redis.hdel(name, "tenant"),
}


def run_out(ledger, orchestrator, worker):
    """Finish all that can be finished, and return the damage that was reported."""
    faults = []
    for _ in range(8):
        worker.leases.clear()
        ledger.make_due("leases")
        worker.finish_all()
        while steps := orchestrator.take():
            for step in steps:
                if step.read():
                    commit_answer(step)
        faults += orchestrator.beat(damaged=True).faults + worker.beat(damaged=True).faults
    return faults


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("victim", ["queued step", "queued call", "running call", "blocked call"])
def test_a_job_whose_work_record_is_lost_fails_and_the_rest_go_on(ledger, harm, victim):
    orchestrator, worker, client = ledger.orchestrator(), ledger.worker(), ledger.client()
    jobs = [ledger.submit_job() for _ in range(5)]
    calls = []
    for job in jobs[:2]:
        calls += commit_calls(*orchestrator.take(), 1, 2, workspace_id=job, filesystem=True)
    id = {
        "running call": calls[0],
        "queued call": calls[2],
        "blocked call": calls[3],
        "queued step": jobs[3],
    }[victim]
    if victim == "running call":
        worker.take()
    HARMS[harm](ledger.redis, key("work", id))

    assert client.status().queues
    assert [fault for fault in run_out(ledger, orchestrator, worker) if fault.startswith(id)]
    results = {job: client.read_result(job) for job in jobs}
    assert f"record of {id} is missing" in results.pop(id.partition(".")[0]).error
    assert all(result.ok for result in results.values())
    assert ledger.redis.keys(key("work", "*")) == ledger.redis.keys(key("held", "*")) == []


@pytest.mark.parametrize("harm", HARMS)
def test_a_job_whose_own_record_is_lost_is_forgotten(ledger, harm):
    orchestrator, worker, client = ledger.orchestrator(), ledger.worker(), ledger.client()
    calling, stepping, whole = (ledger.submit_job() for _ in range(3))
    commit_calls(*orchestrator.take(), 1, 1)
    for job in (calling, stepping):
        HARMS[harm](ledger.redis, key("job", job))

    assert [job.id for job in client.list_jobs(None, None, None, 2)] == [whole]
    run_out(ledger, orchestrator, worker)
    assert {status: count for status, count in client.count_jobs(None).items() if count} == {"succeeded": 1}
    assert ledger.redis.keys(key("job", f"{calling}*")) == ledger.redis.keys(key("work", "*")) == []
    with pytest.raises(NotFoundError):
        client.read_job(stepping)


def test_a_finished_job_whose_record_is_lost_still_expires(ledger):
    orchestrator, job = ledger.orchestrator(), ledger.submit_job(prompt="x" * 100_000)
    commit_answer(*orchestrator.take())
    ledger.redis.delete(key("job", job))
    ledger.make_due("expires", f"job {job}")
    orchestrator.beat()

    assert ledger.redis.keys(key("job*")) == ledger.redis.keys(key("value*")) == []


def test_a_long_line_of_readers_starts_over_several_operations(ledger):
    worker = ledger.worker()
    ledger.client().create_workspace("files", "v0")
    for access in (True, *["read"] * 250):
        ledger.submit_call(workspace_id="files", filesystem=access)
    worker.take()[0].finish(CallResult())

    assert ledger.redis.llen(key("line", "default/files")) == 50
    assert worker.beat().next_due_ms > 0
    assert len(worker.finish_all()) == 250


def test_a_direct_call_whose_record_is_lost_has_a_result_and_holds_up_no_other(ledger):
    worker = ledger.worker(slots=0)
    lost, whole = ledger.submit_call(), ledger.submit_call()
    ledger.redis.delete(key("work", lost))
    worker.beat(slots=1)

    assert [call.id for call in worker.finish_all()] == [whole]
    assert ledger.result(lost).error.kind == "outcome_unknown"


@pytest.mark.parametrize("killer", range(4))
def test_only_the_call_that_kills_its_worker_is_given_up(ledger, killer):
    sweeper, ids = ledger.orchestrator(), [ledger.submit_call() for _ in range(4)]
    while not all(map(ledger.result, ids)):
        worker = ledger.worker(slots=4)
        while (leases := worker.take()) and ids[killer] not in [lease.id for lease in leases]:
            for lease in leases:
                lease.finish(CallResult())
        ledger.make_due("roles", worker.id)
        sweeper.beat()

    assert [id for id in ids if not ledger.result(id).ok] == [ids[killer]]


def test_new_jobs_do_not_wait_behind_cancelled_ones(ledger):
    client = ledger.client()
    for _ in range(20):
        client.cancel_job(ledger.submit_job(group="old"))
    new, orchestrator = ledger.submit_job(group="new"), ledger.orchestrator(slots=2)

    assert new in [lease.id for lease in orchestrator.take()]


def test_a_bundle_that_lacks_a_chunk_is_missing_until_it_is_stored_again(ledger):
    worker, archive = ledger.worker(), random.Random(0).randbytes(2_500_000)
    ledger.client().store_bundle("digest", archive)
    ledger.redis.hdel(key("bundle", "default/digest"), 0)
    with pytest.raises(MissingBundleError):
        worker.membership.fetch_bundle("default", "digest")

    ledger.client().store_bundle("digest", archive)
    assert worker.membership.fetch_bundle("default", "digest") == archive
