"""What a job waits for from outside: approvals of nested calls, the caller's answers, and sub-agents."""

import pytest

from tests.support.ledger import commit_calls, decision, nest_call
from toolcell import UsageError
from toolcell.loop.turn import Turn
from toolcell_proto.calls import CallResult


@pytest.fixture
def roles(ledger):
    return ledger.worker(slots=2), ledger.orchestrator(slots=9)


@pytest.fixture
def cell(ledger, roles):
    """The lease of a job's running call."""
    ledger.submit_job()
    commit_calls(roles[1].take()[0], 1, 1)
    return roles[0].take()[0]


def test_a_nested_call_is_held_until_it_is_approved_while_its_parent_runs(ledger, roles, cell):
    client, (worker, orchestrator) = ledger.client(), roles
    id = nest_call(cell, ask=True)
    state = client.read_job(cell.job_id)
    assert (state.summary.status, str(state.waiting)) == ("waiting", "waiting for approval of work")
    assert (worker.take(), client.answer_work(id, CallResult())) == ([], False)

    client.decide(decision(id))
    assert client.read_job(cell.job_id).summary.status == "running"
    assert [call.id for call in worker.finish_all()] == [id]
    assert orchestrator.take() == []


def test_a_held_call_is_denied_by_a_person_or_by_its_deadline(ledger, roles, cell):
    refused, forgotten = nest_call(cell, ask=True), nest_call(cell, ask=True)
    ledger.client().decide(decision(refused, approved=False, reason="No."))
    ledger.make_due("expires", f"approval {forgotten}")
    roles[0].beat()

    errors = [event.result.error for event in ledger.events(cell.job_id) if event.type == "tool_result"]
    assert [(error.kind, error.message) for error in errors] == [
        ("denied", "A person denied this call: No."),
        ("denied", "Nobody approved this call in time."),
    ]
    assert roles[0].take() == []
    with pytest.raises(UsageError, match="not waiting"):
        ledger.client().decide(decision(forgotten))


def test_a_held_call_and_its_request_end_with_its_parent(ledger, roles, cell):
    nest_call(cell, ask=True)
    cell.finish(CallResult())

    state = ledger.client().read_job(cell.job_id)
    assert (state.summary.status, state.pending, len(roles[1].take())) == ("running", (), 1)


def test_a_step_does_not_read_the_events_of_nested_calls(ledger, roles):
    worker, orchestrator = ledger.worker(slots=9), roles[1]
    roles[0].beat(slots=0)
    ledger.submit_job()
    ids = commit_calls(orchestrator.take()[0], 1, 2)
    for cell in worker.take():
        for _ in range(100):
            nest_call(cell)
            worker.finish_all()
        cell.finish(CallResult(output=cell.id))

    events = orchestrator.take()[0].read().turn
    assert len(events) < 10
    assert [result.output for result in Turn.of(events).answers] == ids
