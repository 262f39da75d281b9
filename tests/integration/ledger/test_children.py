"""A cell that waits for its calls never keeps them from starting."""

import pytest

from tests.integration.ledger.test_memory import UNIT, finish, measure, start_worker, submit
from tests.support.ledger import BUNDLE, commit_calls, make_call
from toolcell_proto.calls import Call, Callee, Callees, CallResult
from toolcell_proto.events import ToolCalled
from toolcell_proto.tools import ToolsetSpec
from toolcell_runtime.ledger.children import Children
from toolcell_runtime.ledger.memory import HEADROOM_BYTES, Footprint
from toolcell_runtime.ledger.script import key, operation


def sized(call, units):
    return call.tool.model_copy(update={"memory_bytes": units * UNIT - HEADROOM_BYTES})


def submit_cell(ledger, size, child_size):
    call = make_call(ledger.new_id(), tool="run_python")
    callee = Callee(tool=sized(make_call("", tool="child"), child_size), toolset=0, rule="allow")
    toolsets = (ToolsetSpec(source=call.toolset, tools=()),)
    callees = Callees(tools={"child": callee}, toolsets=toolsets, approval_seconds=60)
    ledger.client().store_bundle(BUNDLE, b"code")
    return (
        ledger.client()
        .submit_work(call.model_copy(update={"tool": sized(call, size), "callees": callees}))
        .id
    )


def make_child(parent, number=1):
    cell, children = Call.model_validate_json(parent.payload()), parent.make_children()
    call = cell.child(children.new_id(number), cell.callees.tools["child"], "{}")
    children.perform(call, ToolCalled(call_id=call.id, name="child", arguments={}), None)
    return call.id


@pytest.fixture(autouse=True)
def _with_no_waiting_or_checking(monkeypatch):
    of = Footprint.of
    monkeypatch.setattr(Footprint, "of", lambda work: of(work)._replace(needs_check=False))
    monkeypatch.setattr("toolcell_runtime.ledger.children.CHECK_SECONDS", 0)
    monkeypatch.setattr(Children, "_wait", lambda *_: None)


def ids(worker):
    return [lease.id for lease in worker.take()]


def test_children_and_no_other_work_use_their_parents_slots(ledger):
    worker = start_worker(ledger, 100, slots=1)
    submit_cell(ledger, 1, 1), submit_cell(ledger, 1, 1)
    [parent] = worker.take()
    first, second, repeat = make_child(parent, 1), make_child(parent, 2), make_child(parent, 1)

    [child] = worker.take()
    finish(child)
    assert [child.id, *ids(worker)] == [first, second] and repeat == first
    assert make_child(parent, 1) and ledger.result(first).ok and not worker.take()


def test_a_draining_worker_takes_only_children(ledger):
    worker = start_worker(ledger, 100, slots=4)
    submit_cell(ledger, 1, 1)
    [parent] = worker.take()
    worker.beat(slots=0)
    submit(ledger, 1)

    assert [make_child(parent)] == ids(worker)


def test_a_parent_starts_only_where_a_child_would_still_fit(ledger):
    worker = start_worker(ledger, 10)
    _, second = submit_cell(ledger, 4, 3), submit_cell(ledger, 4, 1)
    [parent] = worker.take()

    assert [make_child(parent)] == ids(worker)
    finish(parent)
    assert ids(worker) == [second]


def test_a_child_goes_ahead_of_work_that_waits_for_its_parents_memory(ledger):
    worker = start_worker(ledger, 10)
    submit_cell(ledger, 4, 3)
    [parent] = worker.take()
    submit(ledger, 9)
    measure(worker, pooled=5)

    child = make_child(parent)
    assert measure(worker, pooled=5).size_bytes == 2 * UNIT
    measure(worker, pooled=3)
    assert ids(worker) == [child]


def test_a_child_that_could_never_fit_beside_its_parent_is_told_so(ledger):
    worker = start_worker(ledger, 10)
    submit_cell(ledger, 6, 5)

    error = ledger.result(make_child(worker.take()[0])).error
    assert "child needs 1500 MB for its sandbox, but only 1200 MB is left" in error.message


def test_a_parent_that_has_ended_its_children_makes_no_more_and_hears_of_their_effects(ledger):
    worker = start_worker(ledger, 100)
    submit_cell(ledger, 1, 1), submit_cell(ledger, 1, 1)
    quiet, active = worker.take()
    make_child(quiet), make_child(active)
    harmless, destructive = worker.take()
    destructive.begin_effect(once=True)

    assert (quiet.make_children().end(), active.make_children().end()) == (False, True)
    assert not harmless.begin_effect(once=True)
    assert make_child(quiet, 2) and not worker.take()


def test_a_cells_calls_wake_only_the_clients_that_follow_its_jobs_events(ledger):
    worker, orchestrator, job = ledger.worker(), ledger.orchestrator(), ledger.submit_job()
    commit_calls(orchestrator.take()[0], 1, 1)
    for kind, after in (("event", ledger.events(job)[-1].id), ("finish", 0), ("request", 0)):
        watch = {"kind": kind, "id": job, "after": after}
        ledger.connection.execute(operation("read_mailbox", mailbox=kind, receipt="", watches=[watch]))

    def told():
        return [kind for kind in ("event", "finish", "request") if ledger.redis.exists(key("mailbox", kind))]

    [parent] = worker.take()
    parent.make_children().refuse(ToolCalled(call_id=f"{parent.id}.1", name="x", arguments={}), CallResult())
    assert told() == ["event"]
    finish(parent)
    assert told() == ["event", "finish", "request"]


def test_a_child_that_has_lost_two_workers_still_uses_its_parents_slot(ledger):
    worker = start_worker(ledger, 100, slots=1)
    submit_cell(ledger, 1, 1)
    child = make_child(worker.take()[0])
    for _ in range(2):
        worker.take()[0].give_back(max_lost=5)

    assert ids(worker) == [child]
