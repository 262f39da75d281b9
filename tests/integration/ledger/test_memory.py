"""The ledger gives out no more memory than an engine has, and keeps nobody waiting for ever."""

import json
import time
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.ledger import BUNDLE, HandLedger, make_call
from toolcell_proto.calls import CallResult
from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolsetSpec
from toolcell_runtime.ledger.memory import HEADROOM_BYTES, Footprint
from toolcell_runtime.ledger.script import key
from toolcell_runtime.ledger.status import MemoryStatus

UNIT = 300 * MB
"""Sizes in these tests are multiples of this."""


def start_worker(ledger, budget, engine="one", slots=8, **options):
    worker = ledger.worker(0, **options)
    memory = MemoryStatus(
        engine=engine, budget_bytes=budget * UNIT, process_share_bytes=0, file_share_bytes=0
    )
    worker.beat(slots=slots, memory=memory)
    return worker


def measure(worker, pooled=0, **sessions):
    """Report what is idle, and return the shortfall."""
    held = {id: size * UNIT for id, size in sessions.items()}
    update = {"idle_bytes": pooled * UNIT + sum(held.values()), "sessions": held}
    worker.status = worker.status.model_copy(
        update={"memory": worker.status.memory.model_copy(update=update)}
    )
    return worker.membership.report_memory(worker.id, worker.status.memory)


def submit(ledger, size, tenant="default", stack_id="", tool=None, is_checked=True, **options):
    call = make_call(ledger.new_id(), tenant, tool=tool or f"size{size}", **options)
    tool = call.tool.model_copy(update={"memory_bytes": size * UNIT - HEADROOM_BYTES})
    client = ledger.client(tenant, stack_id)
    client.store_bundle(BUNDLE, b"code")
    if call.session_id:
        client.create_session(call.session_id, ToolsetSpec(source=call.toolset, tools=()))
    time.sleep(0.001)  # The ledger tells earlier from later work by the millisecond.
    call = call.model_copy(update={"tool": tool})
    footprint = Footprint(*Footprint.of(call)[:3]) if is_checked else Footprint.of(call)
    with patch.object(Footprint, "of", return_value=footprint):
        return client.submit_work(call, None).id


def in_session(id):
    return {"session_id": id, "has_kernel": True, "tool": "run_command"}


def reservation(ledger, worker):
    return json.loads(ledger.redis.hget(key("role", worker.id), "reserved") or "null")


def let_pass(ledger, worker, seconds):
    """Make the worker's running work and its reservation this much older."""
    for id, holder in ledger.redis.hgetall(key("held", worker.id)).items():
        since, rest = holder.split(maxsplit=1)
        ledger.redis.hset(key("held", worker.id), id, b"%d %b" % (int(since) - 1000 * seconds, rest))
    if reserved := reservation(ledger, worker):
        reserved["made"] -= 1000 * seconds
        ledger.redis.hset(key("role", worker.id), "reserved", json.dumps(reserved))
    return worker.beat()


def ids(leases):
    return [lease.id for lease in leases]


def finish(*leases):
    for lease in leases:
        assert lease.finish(CallResult())


def test_work_that_does_not_fit_waits_without_a_slot_and_says_why(ledger):
    worker = start_worker(ledger, 10)
    calls = [submit(ledger, 4) for _ in range(3)]

    first, second = worker.take()
    (status,) = ledger.client().status().roles
    assert (status.busy, status.engine_used_bytes) == (2, 8 * UNIT)
    waiting = ledger.client().inspect_work(calls[2]).waiting
    assert waiting.reason == "1,200 MB of memory, while other sandboxes have 2,400 of the engine's 3,000 MB"

    finish(first)
    assert ids([first, second, *worker.take()]) == calls


def test_the_workers_of_one_engine_share_its_memory_even_across_stacks(ledger):
    one, other = start_worker(ledger, 10, stack_id="a"), start_worker(ledger, 10, stack_id="b")
    apart = start_worker(ledger, 10, engine="another", stack_id="c")
    for stack_id in "abc":
        submit(ledger, 6, stack_id=stack_id)

    (running,) = one.take()
    assert (len(other.take()), len(apart.take())) == (0, 1)
    finish(running)
    assert len(other.take()) == 1


def test_a_lost_workers_memory_is_free_again(ledger):
    lost, other = start_worker(ledger, 10, stack_id="a"), start_worker(ledger, 10, stack_id="b")
    measure(lost, pooled=3)
    submit(ledger, 6, stack_id="a")
    call = submit(ledger, 8, stack_id="b")

    ledger.make_due("roles", lost.id)
    other.beat()

    assert ids(other.take()) == [call]
    other.membership.leave(other.id)
    assert not ledger.redis.keys(key("engine:*")) and not ledger.redis.keys(key("measured:*"))


def test_a_stream_of_small_calls_does_not_starve_a_large_one(ledger):
    worker = start_worker(ledger, 4)
    for _ in range(4):
        submit(ledger, 1)
    large, running, started = submit(ledger, 4), worker.take(), []

    for _ in range(4):
        submit(ledger, 1)
        finish(running.pop(0))
        running += (taken := worker.take())
        started += ids(taken)

    assert started == [large]


def test_small_calls_use_the_memory_that_a_waiting_large_call_cannot_yet(ledger):
    worker = start_worker(ledger, 10)
    submit(ledger, 6, "greedy")
    (long,) = worker.take()
    large = submit(ledger, 7, "greedy")
    small = [submit(ledger, 1, "modest") for _ in range(5)]

    first, *others = worker.take()
    assert ids([first, *others]) == small[:3]  # A fourth would fit now, but not beside the large one.
    finish(first)
    assert ids(worker.take()) == small[3:4]
    finish(long)
    assert ids(worker.take()) == [large]


def test_tenants_take_turns_at_the_memory(ledger):
    worker = start_worker(ledger, 10)
    tenants = {submit(ledger, 10, "a"): "a" for _ in range(6)}
    tenants |= {submit(ledger, size, tenant): tenant for tenant, size in [("b", 10), ("c", 6)] * 2}

    order = "".join(tenants[call.id] for call in worker.finish_all())

    assert order == "aabcabcaaa"


def test_a_call_goes_to_the_worker_that_can_hold_it_and_one_that_none_can_is_given_nothing(ledger):
    small, large = start_worker(ledger, 4, "small"), start_worker(ledger, 8, "large", slots=1)
    calls = [submit(ledger, 6), submit(ledger, 6)]
    fitting, oversized = submit(ledger, 2), submit(ledger, 9)

    assert [
        (each.id, each.memory.total_bytes, each.memory.largest_budget_bytes) for each in small.take()
    ] == [
        (fitting, 2 * UNIT, None),
        (oversized, 0, 8 * UNIT),
    ]
    small.beat()
    assert not small.take()
    assert ids(large.finish_all()) == calls


def test_a_session_counts_once_however_many_calls_it_runs_and_whatever_it_held(ledger):
    worker = start_worker(ledger, 10)
    session = {"session_id": "s", "has_kernel": True, "tool": "run_command"}
    submit(ledger, 6, **session)
    finish(*worker.take())
    measure(worker, s=5)

    calls = [submit(ledger, 6, **session), submit(ledger, 4)]
    submit(ledger, 10)
    calls.append(submit(ledger, 6, **session))  # It may be what the running call waits for.

    assert ids(worker.take()) == calls
    assert ledger.client().status().roles[0].engine_used_bytes == 10 * UNIT


def test_idle_memory_counts_and_is_asked_for_only_if_that_would_help(ledger):
    worker, neighbour = start_worker(ledger, 10), start_worker(ledger, 10, stack_id="other")
    measure(neighbour, pooled=5)
    submit(ledger, 4)
    (running,), large = worker.take(), submit(ledger, 7)
    assert neighbour.beat().shortfall.size_bytes == 0

    finish(running)
    assert not worker.take()
    assert neighbour.beat().shortfall == (2 * UNIT, False, "")
    assert measure(neighbour, pooled=3).size_bytes == 0
    assert ids(worker.take()) == [large]


@pytest.mark.parametrize(("size", "is_urgent"), [(6, False), (8, True)])
def test_a_session_loses_its_processes_only_for_a_call_that_could_never_fit_beside_it(
    ledger, size, is_urgent
):
    worker = start_worker(ledger, 10)
    measure(worker, server=3)
    worker.beat(memory=worker.status.memory.model_copy(update={"precious_bytes": 3 * UNIT}))
    submit(ledger, 2)
    worker.take()
    submit(ledger, size)
    small = submit(ledger, 1)
    assert not worker.beat().shortfall.is_urgent
    assert ids(worker.finish_all()) == [small] * (not is_urgent)

    assert let_pass(ledger, worker, 11).shortfall.is_urgent == is_urgent


def test_a_call_that_waits_for_memory_that_cannot_be_freed_holds_up_no_other(ledger):
    worker = start_worker(ledger, 10)
    measure(worker, unsaved=3)
    large, small = submit(ledger, 8), submit(ledger, 1)
    assert not worker.take()

    worker.beat(memory=worker.status.memory.model_copy(update={"stuck_bytes": 3 * UNIT}))
    assert ids(worker.finish_all()) == [small]

    measure(worker)
    assert ids(worker.take()) == [large]


def test_idle_sessions_that_grow_past_the_budget_must_go_at_once(ledger):
    worker = start_worker(ledger, 10)
    submit(ledger, 6)

    assert measure(worker, growing=4).size_bytes == 0
    assert measure(worker, growing=6) == (2 * UNIT, True, "")


def test_work_with_no_footprint_is_given_one_by_a_worker_and_then_waits_its_turn(ledger):
    old = submit(ledger, 6)
    ledger.redis.hdel(key("work", old), "footprint")
    worker = start_worker(ledger, 10)
    submit(ledger, 6)
    unstated, running = worker.take()
    assert (unstated.id, unstated.memory.total_bytes) == (old, 0)

    worker.membership.restate_footprint(unstated, Footprint(6 * UNIT, 0, 0), is_changed=False)
    assert not worker.take()
    finish(running)

    (again,) = worker.take()
    assert (again.id, again.attempt, again.memory.total_bytes) == (old, 1, 6 * UNIT)


@pytest.mark.parametrize("options", [{}, in_session("s")])
def test_a_call_with_limits_of_its_own_reserves_nothing_until_a_worker_has_checked_it(ledger, options):
    worker = start_worker(ledger, 10)
    submit(ledger, 2)
    (running,) = worker.take()
    large, small = submit(ledger, 10, "b", is_checked=False, **options), submit(ledger, 1)

    check, passing = worker.take()
    assert (check.id, check.memory.total_bytes, check.session, passing.id) == (large, 0, None, small)
    assert not reservation(ledger, worker)

    worker.membership.restate_footprint(check, Footprint(10 * UNIT, 0, 0), is_changed=False)
    assert reservation(ledger, worker)["id"] == large
    finish(running, passing)
    assert [(each.id, each.attempt) for each in worker.take()] == [(large, 1)]


def test_a_large_call_that_waits_for_a_long_one_soon_holds_back_no_other(ledger):
    worker = start_worker(ledger, 10)
    submit(ledger, 1)
    (long,), large, small = worker.take(), submit(ledger, 10, "b"), submit(ledger, 1)
    assert not worker.take()

    let_pass(ledger, worker, 6)
    assert ids(worker.finish_all()) == [small]

    measure(worker, pooled=8)
    medium = submit(ledger, 3)
    assert worker.beat().shortfall.size_bytes == 0  # The reservation changes hands as this heartbeat ends.
    assert worker.beat().shortfall.size_bytes == 2 * UNIT
    measure(worker)
    assert ids(worker.finish_all()) == [medium]

    finish(long)
    assert ids(worker.take()) == [large]


@pytest.mark.parametrize("seconds", [1, 60])
@pytest.mark.parametrize("options", [{}, in_session("s")])
def test_calls_that_overlap_without_end_do_not_starve_a_large_one(ledger, options, seconds):
    worker = start_worker(ledger, 10)
    submit(ledger, 4, **options)
    (running,), large = worker.take(), submit(ledger, 7, "b")

    for _ in range(10):
        submit(ledger, 4, **options)
        let_pass(ledger, worker, seconds)
        finish(running)
        running, *_ = worker.take()
        if running.id == large:
            break

    assert running.id == large


def test_a_sessions_call_is_not_kept_for_long_from_the_one_that_waits_for_it(ledger):
    worker = start_worker(ledger, 10)
    submit(ledger, 4, **in_session("s"))
    submit(ledger, 7, "b")
    submit(ledger, 4, **in_session("s"))
    finish(worker.take()[0])
    awaited, small = submit(ledger, 4, **in_session("s")), submit(ledger, 1, "c")

    let_pass(ledger, worker, 6)

    assert set(ids(worker.take())) == {awaited, small}


@pytest.mark.parametrize(("size", "tenant", "seconds"), [(8, "b", 601), (8, "default", 11), (5, "b", 11)])
def test_a_large_call_waits_far_longer_before_it_ends_another_tenants_processes(
    ledger, size, tenant, seconds
):
    worker = start_worker(ledger, 10)
    submit(ledger, 6, **in_session("server"))
    finish(*worker.take())
    measure(worker, server=6)
    worker.beat(memory=worker.status.memory.model_copy(update={"precious_bytes": 6 * UNIT}))
    submit(ledger, size, tenant)
    small = submit(ledger, 1, "c")

    assert not let_pass(ledger, worker, seconds - 6).shortfall.is_urgent
    assert ids(worker.finish_all()) == [small] * (seconds > 600)
    assert let_pass(ledger, worker, 6).shortfall.is_urgent


def test_releasing_a_session_leaves_the_reservation_of_anothers_call_as_it_is(ledger):
    worker = start_worker(ledger, 10)
    for id in ("waiting", "leaving"):
        submit(ledger, 1, **in_session(id))
    finish(*(leases := worker.take()))
    submit(ledger, 5, "b")
    submit(ledger, 7, **in_session("waiting"))
    before = reservation(ledger, worker)

    assert leases[1].host_session().release(is_saved=True)

    assert reservation(ledger, worker) == before


def test_a_reservation_that_is_a_minute_old_is_logged_once_with_what_holds_the_memory(ledger, caplog):
    worker = start_worker(ledger, 10)
    measure(worker, pooled=1)
    submit(ledger, 4)
    large = submit(ledger, 7)

    for seconds in (30, 31, 60):
        let_pass(ledger, worker, seconds)

    (warning,) = caplog.messages
    assert all(part in warning for part in (large, "2100 MB", "Running work has 1200 MB", "idle has 300 MB"))


BUDGETS = {"shared": 8, "own": 5}
choices = st.integers(0, 20)


class MemoryHistories(RuleBasedStateMachine):
    """What is promised is added up here from the tickets alone, and not read from the ledger."""

    def __init__(self, server):
        super().__init__()
        self.ledger = HandLedger(server, max_lost_workers=1000)
        places = [("shared", 3, ""), ("shared", 2, ""), ("shared", 2, "embedded"), ("own", 2, "")]
        self.workers = [
            start_worker(self.ledger, BUDGETS[engine], engine, slots, stack_id=stack_id)
            for engine, slots, stack_id in places
        ]
        self.calls, self.running = {}, []
        self.idle = dict.fromkeys(self.workers, 0)

    def promised(self, engine):
        claims = {
            lease.session.id if lease.session else lease.id: lease.memory.total_bytes
            for worker, lease in self.running
            if worker.status.memory.engine == engine
        }
        idle = sum(size for worker, size in self.idle.items() if worker.status.memory.engine == engine)
        return sum(claims.values()) + idle * UNIT

    @rule(
        size=st.integers(1, 9), tenant=st.sampled_from("abc"), stack_id=st.sampled_from(["", "", "embedded"])
    )
    def call(self, size, tenant, stack_id):
        self.calls[submit(self.ledger, size, tenant, stack_id)] = tenant

    @rule(choice=choices)
    def run_for_long(self, choice):
        let_pass(self.ledger, self.workers[choice % len(self.workers)], 6)

    @rule(size=st.sampled_from([2, 6]))
    def call_in_a_session(self, size):
        options = {"session_id": f"s{size}", "has_kernel": True, "tool": "run_command"}
        self.calls[submit(self.ledger, size, "a", **options)] = "a"

    @precondition(lambda self: self.running)
    @rule(choice=choices)
    def finish_a_call(self, choice):
        finish(self.running.pop(choice % len(self.running))[1])

    @precondition(lambda self: self.calls)
    @rule(choice=choices)
    def cancel(self, choice):
        id = list(self.calls)[choice % len(self.calls)]
        self.ledger.client(self.calls[id]).cancel_work(id)
        self.running = [each for each in self.running if each[1].id != id]

    @rule(choice=choices, size=st.integers(0, 4))
    def keep_idle_what_there_is_room_for(self, choice, size):
        worker = self.workers[choice % len(self.workers)]
        engine = worker.status.memory.engine
        self.idle[worker] = min(size, BUDGETS[engine] - self.promised(engine) // UNIT + self.idle[worker])
        measure(worker, pooled=self.idle[worker])

    @rule(choice=choices)
    def lose_a_worker_and_see_it_return(self, choice):
        worker = self.workers[choice % len(self.workers)]
        self.running, self.idle[worker] = [each for each in self.running if each[0] is not worker], 0
        worker.membership.leave(worker.id)
        measure(worker)
        worker.beat()

    @invariant()
    def no_engine_has_promised_more_than_it_has(self):
        self.running += [(worker, lease) for worker in self.workers for lease in worker.take()]
        assert all(self.promised(engine) <= budget * UNIT for engine, budget in BUDGETS.items())

    def teardown(self):
        """Small calls keep coming, and workers evict only what they are asked to. Still all the work ends."""
        try:
            for _ in range(20 * len(self.calls)):
                if all(self.ledger.result(id) for id in self.calls):
                    break
                if len(self.ledger.redis.keys(key("work:*"))) < len(self.calls) + 12:
                    for tenant in "ad":
                        submit(self.ledger, 1, tenant, tool="stream")
                self.no_engine_has_promised_more_than_it_has()
                if self.running:
                    self.finish_a_call(0)
                for worker in self.workers:
                    if self.idle[worker] and worker.beat().shortfall.size_bytes:
                        self.no_engine_has_promised_more_than_it_has()
                        self.idle[worker] -= 1
                        measure(worker, pooled=self.idle[worker])
            assert all(self.ledger.result(id) for id in self.calls)
        finally:
            self.ledger.close()


def test_promised_memory_never_exceeds_the_budget_and_nothing_waits_for_ever(redis_server):
    run_state_machine_as_test(
        lambda: MemoryHistories(redis_server), settings=settings(max_examples=12, stateful_step_count=40)
    )
