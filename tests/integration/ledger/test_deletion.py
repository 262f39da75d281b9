"""Deletion when clients die, roles write late, and Redis is full."""

from contextlib import closing

import pytest

from tests.support.ledger import HandLedger, commit_answer, commit_calls, make_call
from toolcell import UsageError
from toolcell_proto.calls import CallResult
from toolcell_proto.events import ToolCalled
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.deletion import delete_job, tend_log
from toolcell_runtime.ledger.records import work_fields
from toolcell_runtime.ledger.script import key, operation, present
from toolcell_runtime.ledger.values import Account
from toolcell_runtime.settings import Ceiling


def delete(ledger, job, tenant="default"):
    return run_now(delete_job(LedgerClient(ledger.connection, tenant), job))


def traces_of(ledger, job):
    return [name for name in ledger.redis.keys(f"*{job}*") if b":deleted:" not in name]


def test_heartbeats_finish_a_groups_deletion_in_batches_and_no_job_of_it_asks_its_model(ledger):
    jobs = [ledger.submit_job(group="big one") for _ in range(60)]
    other = ledger.submit_job(tenant="other", group="big one")
    orchestrator = ledger.orchestrator(slots=100)
    last = next(lease for lease in orchestrator.take() if lease.id == jobs[-1])

    ledger.connection.execute(operation("delete_group", tenant="default", group="big one"))

    assert not last.begin_request(1)
    with pytest.raises(UsageError, match="being deleted"):
        ledger.submit_job(group="big one")
    left = []
    for _ in range(3):
        orchestrator.beat()
        left.append(sum(ledger.client().count_jobs("big one").values()))
    assert left == [35, 10, 0] and not ledger.redis.keys("*default*big one*")
    assert ledger.client("other").read_job(other) and ledger.submit_job(group="big one")


def test_a_running_job_is_cancelled_and_its_late_results_leave_nothing(ledger):
    worker, job = ledger.worker(), ledger.submit_job()
    commit_calls(ledger.orchestrator().take()[0], 1, 1, workspace_id=job, filesystem=True)
    direct = ledger.submit_call(workspace_id=job, filesystem=True)
    [call] = worker.take()

    assert delete(ledger, job, "other") == [] and traces_of(ledger, job)
    delete(ledger, job)

    assert not call.finish(CallResult(output="x" * 100_000), manifest="late")
    worker.beat()
    assert not traces_of(ledger, job) and not ledger.redis.keys(key("value", "*"))
    assert ledger.result(direct).error.kind == "cancelled" and not worker.membership.workspace_heads()


def test_a_value_that_is_written_while_its_job_is_deleted_is_deleted_too(redis_server, tmp_path, monkeypatch):
    with closing(HandLedger(redis_server, store=str(tmp_path))) as ledger:
        values, job = ledger.worker().values, ledger.submit_job()
        write = values._write_to_store

        def write_late(*arguments):
            delete(ledger, job)
            run_now(values.delete_discarded())
            write(*arguments)

        monkeypatch.setattr(values, "_write_to_store", write_late)
        run_now(values.refer_to(Account(job, "default"), b"x" * 100_000))
        run_now(values.delete_discarded())

    assert [path.name for path in tmp_path.glob("*/*")] == ["identity"]


def test_a_conversation_goes_with_the_last_job_that_holds_it(ledger):
    orchestrator, jobs = ledger.orchestrator(), [None]
    for _ in range(3):
        jobs.append(ledger.submit_job(after=jobs[-1]))
        commit_answer(orchestrator.take()[0])
    _, first, second, third = jobs

    assert delete(ledger, second) == delete(ledger, first) == [third]
    assert len(ledger.client().read_result(third).messages) == 3

    assert delete(ledger, third) == []
    assert not [name for job in (first, second, third) for name in traces_of(ledger, job)]


def test_a_tenant_over_its_limit_can_delete_from_a_full_redis(ledger):
    job = ledger.submit_job()
    ledger.worker(ceiling=Ceiling(held=1))
    ledger.redis.config_set("maxmemory", 1)
    try:
        delete(ledger, job)
    finally:
        ledger.redis.config_set("maxmemory", 0)

    assert not traces_of(ledger, job)


def test_a_role_that_may_not_rewrite_the_log_says_so(ledger, caplog):
    delete(ledger, ledger.submit_job())
    ledger.redis.execute_command("ACL SETUSER default -bgrewriteaof")
    try:
        tend_log(ledger.connection)
    finally:
        ledger.redis.execute_command("ACL SETUSER default +@all")

    assert "stays in Redis's log" in caplog.text and ledger.redis.exists(key("last_deletion"))


def test_a_job_with_a_deleted_jobs_key_does_not_get_the_results_of_that_jobs_code(ledger):
    orchestrator, worker, job = ledger.orchestrator(), ledger.worker(slots=2), ledger.new_id()

    def call_from_code():
        ledger.submit_job(id=job)
        commit_calls(orchestrator.take()[-1], 1, 1)
        cell = worker.take()[0]
        call = make_call(f"{cell.id}.1", job_id=job, parent_id=cell.id)
        called = ToolCalled(call_id=call.id, name="work", arguments={}, parent_id=cell.id).model_dump_json()
        child = {
            "id": call.id,
            "name": "work",
            "work": present(**work_fields(call)._asdict()),
            "called": called,
        }
        cell._run("submit_child", call.model_dump_json(), child=child)
        return worker.take()[0]

    call_from_code().finish(CallResult(output="old"))
    delete(ledger, job)

    call = call_from_code()
    call.finish(CallResult(output="new"))

    assert ledger.result(call.id).output == "new"


def test_the_results_of_a_workspaces_calls_go_with_it_and_their_keys_stay_used(ledger):
    worker = ledger.worker()

    def result_in(workspace, output, **options):
        ledger.client().create_workspace(workspace, None)
        id = ledger.submit_call(workspace_id=workspace, filesystem=True, **options)
        worker.take()[0].finish(CallResult(output=output))
        return id

    plain, keyed = result_in("gone", "large" * 9000), result_in("gone", "small", key="k")
    kept = result_in("kept", "small")

    ledger.client().delete_workspace("gone")

    assert not ledger.redis.exists(key("result", plain), key("values", plain))
    assert (ledger.result(keyed).output, ledger.result(kept).output) == (None, "small")
    assert ledger.submit_call(workspace_id="gone", filesystem=True, key="k") == keyed and not worker.take()
