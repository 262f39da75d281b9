"""A job's code calls tools. The worker has one slot."""

import json
import signal
import time

import pytest

from tests.integration.nested.conftest import GRANTS, SHOP
from tests.support.providers.ended import Ended
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, UsageError, code_tools
from toolcell.trace.spans import whole_trace

TRY_REFUND = """
try:
    print(refund(7))
except ToolError as failure:
    print(failure.error.kind, failure.error.message)
"""


def submit(client, shop, *cells, approval=None, context=None, **options):
    model = ScriptedModel(*(("run_python", {"code": cell}) for cell in cells), "{{result}}")
    agent = Agent(model, tools=[code_tools(calls=[shop], **options)], approval=approval)
    return client.submit(agent, "Go.", context=context)


def last_result(job):
    """As the model read it, without the notices."""
    return json.loads(job.result(timeout=120).text.partition("\n")[0])


def printed(job):
    return last_result(job)["stdout"].strip()


def request_of(job):
    return eventually(lambda: job.pending, seconds=120)[0]


def assert_each_call_has_one_result(job):
    events = job.history()
    called, answered = (
        sorted(event.call_id for event in events if event.type == kind)
        for kind in ("tool_call", "tool_result")
    )
    assert called == answered and len(set(called)) == len(called)


@pytest.mark.slow
def test_on_one_slot_a_cell_makes_200_calls_and_one_that_needs_approval(client, shop):
    job = submit(client, shop, "print(sum(add(n) for n in range(200)))" + TRY_REFUND)
    request = request_of(job)
    assert (request.name, request.arguments, job.status) == ("refund", {"order": 7}, "waiting")
    assert 0 < request.deadline - time.time() <= 600
    job.approve(request.call_id)

    assert printed(job) == "20100\nRefunded 7."
    ended = Ended(job)
    cell, *nested = ended.of("tool_call")
    assert [call.parent_id for call in nested] == [cell.call_id] * 201
    assert ended.result.usage.requests == 2 and "Refunded" in str(ended.result.messages)
    assert request.call_id not in str(ended.result.messages) and len(ended.result.messages) == 4
    assert_each_call_has_one_result(job)


def test_a_call_has_its_own_retries_context_and_span_and_the_agents_rules(client, shop):
    cell = f"print(flaky()){TRY_REFUND}try: add(1)\nexcept ToolError as failure: print(failure)"
    job = submit(client, shop, cell, approval={"refund": "allow", "add": "deny"}, context={"user": "ann"})

    assert printed(job).splitlines() == [
        "{'attempt': 2, 'user': 'ann'}",
        "Refunded 7.",
        "add: denied: The agent's rule for 'add' forbids this tool.",
    ]
    assert_each_call_has_one_result(job)
    spans = whole_trace(job.spec(), job.history())
    cell, flaky = (next(s for s in spans if s.name.endswith(name)) for name in ("run_python", "flaky"))
    assert flaky.parent_id == cell.id
    assert len([span for span in spans if span.parent_id == flaky.id and span.name == "attempt"]) == 2
    with pytest.raises(UsageError, match="Did you mean 'refund'"):
        submit(client, shop, "", approval={"refnud": "deny"})


def test_a_denial_is_an_error_that_the_code_can_catch(client, shop):
    job = submit(client, shop, TRY_REFUND)
    job.deny(request_of(job).call_id, "Not that one.")

    assert printed(job) == "denied A person denied this call: Not that one."


def test_cancelling_the_job_ends_the_cell_and_its_calls(client, shop):
    job = submit(
        client, shop, f"import threading\nthreading.Thread(target=nap, args=[50]).start(){TRY_REFUND}"
    )
    request_of(job)
    job.cancel()

    assert job.result().finish_reason == "cancelled" and not job.pending
    assert_each_call_has_one_result(job)
    eventually(lambda: not any(role.busy for role in client.status().roles), seconds=30)


@pytest.mark.slow
def test_a_wait_for_a_person_has_a_deadline_and_is_no_part_of_the_timeout(client, shop):
    job = submit(client, shop, TRY_REFUND, timeout=2, approval_timeout=4)

    assert printed(job) == "denied Nobody approved this call in time."
    assert not job.pending


@pytest.mark.slow
def test_a_thread_that_keeps_asking_cannot_keep_its_cell_alive(start_stack):
    client = start_stack({"TOOLCELL_CEILING__TIMEOUT_SECONDS": "3"}).client()
    cell = """
import threading, time
def ask():
    while True:
        try: refund(1)
        except ToolError: time.sleep(0.1)
threading.Thread(target=ask).start()
while True: time.sleep(1)
"""
    job = submit(client, client.load(SHOP, allow=GRANTS), cell, timeout=2, approval_timeout=1)

    assert last_result(job)["error"]["kind"] == "timeout"
    assert not job.pending


@pytest.mark.slow
def test_cells_that_hold_every_slot_finish_through_a_drain_and_are_told_of_a_kill(start_stack):
    env = {"TOOLCELL_LEASE_SECONDS": "3", "TOOLCELL_CEILING__CALLS": "2", "TOOLCELL_DRAIN_SECONDS": "120"}
    stack = start_stack(env, workers=0)
    worker, client = stack.start_role("worker", "--concurrency", 2), stack.client()
    shop = client.load(SHOP, allow=GRANTS)
    cell = f"print(add(1)){TRY_REFUND}print(sum(map(add, range(10))))"

    jobs = [submit(client, shop, cell) for _ in range(2)]
    requests = [request_of(job) for job in jobs]
    worker.send_signal(signal.SIGTERM)
    eventually(lambda: not any(role.slots for role in client.status().roles if role.name == "worker"))
    for job, request in zip(jobs, requests, strict=True):
        job.approve(request.call_id)
    assert [printed(job) for job in jobs] == ["2\nRefunded 7.\n55"] * 2
    assert worker.wait(60) == 0

    worker = stack.start_role("worker", "--concurrency", 2)
    job = submit(client, shop, "refund(1); refund(2)", "print(add(1))")
    job.approve(request_of(job).call_id)
    eventually(lambda: [request for request in job.pending if request.arguments == {"order": 2}])
    worker.kill()
    stack.start_role("worker")

    assert printed(job) == "2"
    errors = {
        (event.name, event.result.error.kind, event.result.error.may_have_run)
        for event in Ended(job).of("tool_result")
        if event.result.error
    }
    assert errors == {("run_python", "outcome_unknown", True), ("refund", "cancelled", False)}
    assert_each_call_has_one_result(job)
