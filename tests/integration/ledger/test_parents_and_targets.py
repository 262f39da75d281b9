"""Calls that are tied to a parent, or to an answer from outside."""

import pytest

from tests.support.ledger import commit_calls
from toolcell import NotFoundError, UsageError
from toolcell_proto.calls import CallError, CallResult


def test_a_call_whose_child_had_an_effect_is_not_run_again_and_takes_its_children_along(ledger):
    first = ledger.worker()
    parent, second = ledger.submit_call(), ledger.worker()
    child = ledger.submit_call(parent_id=parent)
    assert second.take()[0].begin_effect(once=True)
    first.membership.leave(first.id)

    assert [ledger.result(id).error.kind for id in (parent, child)] == ["outcome_unknown", "cancelled"]
    with pytest.raises(NotFoundError):
        ledger.submit_call(parent_id=parent)


def test_a_retried_call_loses_its_children_and_is_final_once_one_had_an_effect(ledger):
    worker, timeout = ledger.worker(slots=2), CallError(kind="timeout", message="Slow.")
    parent = ledger.submit_call()
    child = ledger.submit_call(parent_id=parent)
    worker.take()[0].retry(timeout, 1000, [])
    assert ledger.result(child).error.kind == "cancelled"

    ledger.make_due("delayed")
    worker.beat()
    ledger.submit_call(parent_id=parent)
    again, child = worker.take()
    child.begin_effect(once=True)
    again.retry(timeout, 1000, [])
    assert ledger.result(parent).error.kind == "outcome_unknown"


def test_a_child_that_would_wait_for_its_own_parent_is_refused(ledger):
    ledger.worker()
    with pytest.raises(UsageError, match="that its parent holds"):
        ledger.submit_call(session_id="notes", parent_id=ledger.submit_call(session_id="notes"))


def test_a_cancelled_jobs_calls_take_their_children_along(ledger):
    orchestrator, job = ledger.orchestrator(), ledger.submit_job()
    ledger.worker()
    child = ledger.submit_call(parent_id=commit_calls(orchestrator.take()[0], 1, 1)[0])
    ledger.client().cancel_job(job)

    assert ledger.result(child).error.kind == "cancelled"


def test_a_call_for_the_caller_holds_no_slot_and_takes_its_tenants_first_answer(ledger):
    worker, orchestrator, job = ledger.worker(), ledger.orchestrator(), ledger.submit_job()
    [id] = commit_calls(orchestrator.take()[0], 1, 1, target="caller")
    assert (worker.take(), str(ledger.client().read_job(job).waiting)) == ([], "waiting for the caller")

    answers = [("stranger", "theirs"), ("default", "first"), ("default", "second")]
    accepted = [ledger.client(tenant).answer_work(id, CallResult(output=text)) for tenant, text in answers]
    assert (accepted, ledger.events(job)[-1].result.output) == ([False, True, False], "first")
    assert [lease.id for lease in orchestrator.take()] == [job]
