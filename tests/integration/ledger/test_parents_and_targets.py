"""Calls that are tied to a parent, or to an answer from outside."""

from tests.support.ledger import commit_calls, commit_outside, nest_call
from toolcell_proto.calls import CallError, CallResult


def test_a_call_whose_child_had_an_effect_is_not_run_again_and_takes_its_children_along(ledger):
    first = ledger.worker()
    ledger.submit_call()
    [parent], second = first.take(), ledger.worker()
    child = nest_call(parent)
    assert second.take()[0].begin_effect(once=True)
    first.membership.leave(first.id)

    assert [ledger.result(id).error.kind for id in (parent.id, child)] == ["outcome_unknown", "cancelled"]
    assert not nest_call(parent)


def test_a_retried_call_loses_its_children_and_is_final_once_one_had_an_effect(ledger):
    worker, timeout = ledger.worker(slots=2), CallError(kind="timeout", message="Slow.")
    ledger.submit_call()
    [parent] = worker.take()
    child = nest_call(parent)
    parent.retry(timeout, 1000, [])
    assert ledger.result(child).error.kind == "cancelled"

    ledger.make_due("delayed")
    worker.beat()
    again = worker.take()[-1]
    nest_call(again)
    worker.take()[0].begin_effect(once=True)
    again.retry(timeout, 1000, [])
    assert ledger.result(parent.id).error.kind == "outcome_unknown"


def test_a_cancelled_jobs_calls_take_their_children_along(ledger):
    worker, orchestrator, job = ledger.worker(), ledger.orchestrator(), ledger.submit_job()
    commit_calls(orchestrator.take()[0], 1, 1)
    child = nest_call(worker.take()[0])
    ledger.client().cancel_job(job)

    assert ledger.result(child).error.kind == "cancelled"


def test_a_call_for_the_caller_holds_no_slot_and_takes_its_tenants_first_answer(ledger):
    worker, orchestrator, job = ledger.worker(), ledger.orchestrator(), ledger.submit_job()
    [call] = commit_outside(orchestrator.take()[0], 1, "caller")
    assert worker.take() == []

    answers = [("stranger", "theirs"), ("default", "first"), ("default", "second")]
    accepted = [ledger.client(who).answer_work(call.id, CallResult(output=text)) for who, text in answers]
    assert (accepted, ledger.events(job)[-1].result.output) == ([False, True, False], "first")
    assert [lease.id for lease in orchestrator.take()] == [job]
