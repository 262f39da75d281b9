"""What a job waits for from outside: approvals of nested calls, the caller's answers, and sub-agents."""

import pytest

from tests.support.ledger import commit_answer, commit_calls, commit_outside, decision, nest_call
from toolcell import NotFoundError, UsageError
from toolcell.loop.turn import Turn
from toolcell_proto.calls import CallResult
from toolcell_runtime.ledger.script import key
from toolcell_runtime.settings import Ceiling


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


def test_a_function_is_claimed_once_and_is_unknown_if_its_process_falls_silent(ledger, roles):
    client, job = ledger.client(), ledger.submit_job()
    claimed, unclaimed = (call.id for call in commit_outside(roles[1].take()[0], 1, "caller", "caller"))
    claims = [ledger.client(tenant).claim_work(claimed) for tenant in ("stranger", "default", "default")]
    assert claims == [False, True, False]
    with pytest.raises(UsageError, match="not waiting for a decision"):
        client.decide(decision(unclaimed))

    ledger.make_due("wanted")
    roles[0].beat()
    error = ledger.events(job)[-1].result.error
    assert (error.kind, error.may_have_run, client.claim_work(claimed)) == ("outcome_unknown", True, False)
    assert [request.call_id for request in client.read_job(job).requests] == [unclaimed]


def test_an_open_request_has_the_id_of_its_event_in_each_job_that_shows_it(ledger, roles, cell):
    nest_call(cell, ask=True)
    parent = ledger.submit_job()
    commit_outside(roles[1].take()[0], 1, "agent")
    [step] = roles[1].take()
    [asked] = commit_outside(step, 1, "caller")

    for job in (cell.job_id, parent, step.job_id):
        state = ledger.client().read_job(job)
        [request] = state.pending + state.requests
        assert request in ledger.events(job)
    ledger.client().answer_work(asked.id, CallResult())
    ledger.client().cancel_job(cell.job_id)
    assert ledger.redis.keys(key("job", "*", "opened")) == []


def test_a_sub_agent_is_in_no_list_and_needs_no_room_under_the_limit_on_jobs(ledger):
    orchestrator, client = ledger.orchestrator(ceiling=Ceiling(jobs=1)), ledger.client()
    job = ledger.submit_job(group="all")
    [call] = commit_outside(orchestrator.take()[0], 1, "agent")
    assert [each.id for each in client.list_jobs(None, None, None, 9)] == [job]
    assert sum(client.count_jobs("all").values()) == 1
    with pytest.raises(NotFoundError):
        ledger.client("stranger").read_job(call.job.id)

    commit_answer(orchestrator.take()[0], "Found.")
    assert ledger.events(job)[-1].result.output == "Found."


def test_sub_agents_move_with_their_parent_to_another_stack_and_expire_with_it(ledger):
    first, client = ledger.orchestrator(stack_id="first"), ledger.client(stack_id="second")
    job = ledger.submit_job(stack_id="first")
    [call] = commit_outside(first.take()[0], 1, "agent")
    first.membership.leave(first.id)
    second = ledger.orchestrator(stack_id="second")
    assert client.adopt_job(job)
    commit_answer(second.take()[0])

    ledger.make_due("expires")
    second.beat()
    assert client.read_job(call.job.id).summary.status == "succeeded"
    commit_answer(second.take()[0])
    for _ in range(2):
        ledger.make_due("expires")
        second.beat()
    assert ledger.redis.keys(key("job*")) == []


def test_a_sub_agent_whose_record_is_lost_does_not_leave_its_parent_waiting(ledger, roles):
    job = ledger.submit_job()
    [call] = commit_outside(roles[1].take()[0], 1, "agent")
    ledger.redis.delete(key("job", call.job.id))
    assert roles[1].take()[0].read() is None

    assert ledger.events(job)[-1].result.error.kind == "outcome_unknown"
    assert [lease.id for lease in roles[1].take()] == [job]


def test_a_call_that_was_handed_out_may_have_run_however_it_ends(ledger, roles):
    client, job = ledger.client(), ledger.submit_job()
    alone, *_ = commit_outside(roles[1].take()[0], 1, "agent", "agent", "caller")
    client.cancel_job(alone.job.id)
    client.cancel_job(job)

    errors = [event.result.error for event in ledger.events(job) if event.type == "tool_result"]
    assert [(error.kind, error.may_have_run) for error in errors] == [("cancelled", True)] * 3
