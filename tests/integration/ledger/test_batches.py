"""Operations that travel together. Each item fares as it would have alone."""

import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.ledger import BUNDLE, make_call, nest_call
from tests.support.stack import eventually
from toolcell import Client, KeyClashError, UnavailableError
from toolcell_proto.calls import CallResult
from toolcell_proto.tools import ToolsetSpec
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.script import MAX_BATCH, InDoubtError, UnreachableError, key
from toolcell_runtime.settings import Ceiling, Settings


@pytest.fixture
def client(ledger):
    ledger.client().store_bundle(BUNDLE, b"code")
    return ledger.client()


def make_calls(ledger, count, **options):
    return [make_call(ledger.new_id(), **options) for _ in range(count)]


def offer(client, calls):
    return client.offer_work((call, None) for call in calls)


def ids(items):
    return [item.id for item in items]


def waiting(ledger):
    return len(ledger.redis.keys(key("work", "*")))


def intercept(monkeypatch, name, handle):
    """Has `handle(send, size)` deal with each exchange that begins with the named operation."""
    original = BlockingConnection.send

    async def send(self, *commands, **options):
        if commands[0][0] != "FCALL" or commands[0][3] != name:
            return await original(self, *commands, **options)
        return await handle(lambda: original(self, *commands, **options), len(commands[0]) // 2 - 2)

    monkeypatch.setattr(BlockingConnection, "send", send)


def lose_first_batch(monkeypatch, *, arrives):
    lost = []

    async def handle(send, size):
        if size == 1 or lost:
            return await send()
        lost.append(size)
        if arrives:
            await send()
        raise UnreachableError("The connection broke.")

    intercept(monkeypatch, "submit_work", handle)
    return lost


@pytest.fixture
def finish_together(ledger, monkeypatch):
    """Finishes the first lease, and meanwhile the rest in order. Gives the outcomes and batch sizes."""

    def finish(leases, before_second=lambda: None):
        sizes, go = [], threading.Event()

        async def handle(send, size):
            sizes.append(size)
            go.wait()
            if len(sizes) == 2:
                before_second()
            return await send()

        def queued():
            return sum(len(batcher._entries) for batcher in ledger.connection._batchers.values())

        intercept(monkeypatch, "finish", handle)
        with ThreadPoolExecutor(len(leases)) as threads:
            futures = []
            try:
                for lease in leases:
                    futures.append(threads.submit(lease.finish, CallResult(output=lease.id)))
                    eventually(lambda: sizes and queued() == len(futures), every=0.001)
            finally:
                go.set()
        return [future.exception() or future.result() for future in futures], sizes.copy()

    return finish


def test_a_damaged_record_behind_one_call_holds_up_no_other_workspace(ledger, client, finish_together):
    worker, seconds = ledger.worker(slots=20), []
    for name in "abcdefg":
        client.create_workspace(name, None)
        for call in make_calls(ledger, 2, workspace_id=name, filesystem=True):
            client.submit_work(call)
        seconds.append(call.id)
    leases = worker.take()
    ledger.redis.hset(key("work", seconds.pop(3)), "attempt", "x")

    assert finish_together(leases) == ([True] * 7, [1, 6])
    assert sorted(ids(worker.take())) == sorted(seconds)


# Submissions


def test_a_batch_runs_in_its_order_whatever_its_ids(ledger, client):
    worker, calls = ledger.worker(), make_calls(ledger, 20)[::-1]
    assert offer(client, calls) == (ids(calls), None)
    assert ids(worker.finish_all()) == ids(calls)


def test_a_batch_is_spread_over_the_workers_and_none_gets_more_than_its_slots(ledger, client):
    workers = [ledger.worker(slots=3) for _ in range(2)]
    offer(client, make_calls(ledger, 4))
    assert sorted(len(worker.take()) for worker in workers) == [1, 3]  # The warm one fills first.
    offer(client, make_calls(ledger, 10))
    assert sorted(len(worker.take()) for worker in workers) == [0, 2]


def test_a_batch_stops_at_its_tenants_limit(ledger, client):
    ledger.worker(tenants={"default": Ceiling(calls=3)})
    calls = make_calls(ledger, 6)
    assert (offer(client, calls), waiting(ledger)) == ((ids(calls[:3]), None), 3)


def test_a_large_call_ends_a_batch(ledger, client):
    calls = make_calls(ledger, 2) + make_calls(ledger, 2, arguments=json.dumps({"text": "x" * 20_000}))
    assert (offer(client, calls).ids, waiting(ledger)) == (ids(calls[:2]), 2)


def test_a_full_redis_accepts_none_of_a_batch(ledger, client):
    ledger.redis.config_set("maxmemory", 1)
    try:
        assert (offer(client, make_calls(ledger, 3)), waiting(ledger)) == (([], None), 0)
    finally:
        ledger.redis.config_set("maxmemory", 0)


def test_a_submission_that_fails_half_done_is_reported_and_those_before_it_stand(ledger, client):
    client.create_workspace("files", None)
    ledger.redis.set(key("line", "default/files"), "damaged")
    calls = make_calls(ledger, 2) + make_calls(ledger, 2, workspace_id="files", filesystem=True)
    accepted, failure = offer(client, calls)

    assert (accepted, "WRONGTYPE" in str(failure)) == (ids(calls[:2]), True)
    assert ids(ledger.worker().finish_all()) == accepted


def test_a_call_of_an_unanswered_batch_is_not_accepted_once_its_record_could_have_expired(
    ledger, client, monkeypatch
):
    client, calls = ledger.client(retention_seconds=60), make_calls(ledger, 3, destructive=True)
    lose_first_batch(monkeypatch, arrives=False)
    offer(client, calls)
    monkeypatch.setattr("toolcell_runtime.ledger.client._Moment.seconds_ago", 61)

    assert offer(client, calls).ids == []
    for call in calls:
        with pytest.raises(InDoubtError):
            client.submit_work(call)


# Results


def test_calls_that_end_during_an_exchange_share_the_next_up_to_a_bound(ledger, client, finish_together):
    worker = ledger.worker(slots=MAX_BATCH + 4)
    offer(client, make_calls(ledger, MAX_BATCH + 4))
    leases = worker.take()

    assert finish_together(leases) == ([True] * len(leases), [1, MAX_BATCH, 3])
    assert [ledger.result(id).output for id in ids(leases)] == ids(leases)


def test_a_cancelled_call_in_a_batch_keeps_its_own_result(ledger, client, finish_together):
    worker = ledger.worker(slots=4)
    offer(client, make_calls(ledger, 4))
    leases = worker.take()
    client.cancel_work(leases[2].id)

    assert finish_together(leases) == ([True, True, False, True], [1, 3])
    assert [ledger.result(id).ok for id in ids(leases)] == [True, True, False, True]
    assert [lease.stopped.is_set() for lease in leases] == [False, False, True, False]


def test_a_damaged_record_fails_only_its_own_finish(ledger, client, finish_together):
    worker = ledger.worker(slots=5)
    offer(client, make_calls(ledger, 5))
    leases = worker.take()
    ledger.redis.set(key("result", leases[2].id), "damaged")
    outcomes, _ = finish_together(leases)

    assert isinstance(outcomes.pop(2), UnavailableError)
    assert outcomes == [True] * 4
    assert all(ledger.result(id).output == id for id in ids(leases[:2] + leases[3:]))


def test_a_batch_of_results_outlasts_broken_connections_and_a_lost_function(ledger, client, finish_together):
    worker = ledger.worker(slots=4)
    offer(client, make_calls(ledger, 4))
    leases = worker.take()

    def forget():
        ledger.redis.function_flush()
        ledger.redis.client_kill_filter(_type="normal", skipme=True)

    assert finish_together(leases, forget) == ([True] * 4, [1, 3])
    assert [ledger.result(id).output for id in ids(leases)] == ids(leases)


def test_a_child_cannot_finish_after_its_parent_in_the_same_batch(ledger, finish_together):
    worker = ledger.worker(slots=3)
    ledger.submit_call()
    ledger.submit_call()
    first, parent = worker.take()
    nest_call(parent)
    [child] = worker.take()

    assert finish_together([first, parent, child]) == ([True, True, False], [1, 2])


def test_the_slots_that_a_batch_frees_go_to_the_tenants_in_turn(ledger, client, finish_together):
    worker = ledger.worker(slots=6)
    offer(client, make_calls(ledger, 30))
    others = {ledger.submit_call("other") for _ in range(10)}
    finish_together(worker.take())

    assert [id in others for id in ids(worker.take())] == [False, True] * 3


# Maps


@pytest.fixture
def tools(ledger, client, redis_server, tmp_path):
    call = make_call("any")
    client.save_toolset("a" * 20, ToolsetSpec(source=call.toolset, tools=(call.tool,)))
    with Client(settings=Settings(redis_url=redis_server.url, home=tmp_path)) as client:
        yield client.toolset("a" * 20)


def run_map(ledger, results, backlog):
    """Echoes each call's `n`, once so many wait. Returns the outputs, and the numbers in the order run."""
    worker, ran = ledger.worker(slots=8), []
    with ThreadPoolExecutor() as threads:
        outputs = threads.submit(lambda: [each.output if each.ok else each.error.kind for each in results])
        with suppress(AssertionError):  # The map's own outcome says more, and its thread must end.
            eventually(lambda: outputs.done() or waiting(ledger) >= backlog, seconds=15)
        while not outputs.done():
            for lease in worker.take():
                record = json.loads(lease.payload())
                ran.append(json.loads(bytes(lease.large_arguments) or record["arguments"])["n"])
                lease.finish(CallResult(output=ran[-1]))
    return outputs.result(), ran


def numbered(numbers):
    return ({"n": number} for number in numbers)


@pytest.mark.parametrize("arrives", [True, False])
def test_a_map_whose_batch_goes_unanswered_runs_each_call_once(ledger, tools, monkeypatch, arrives):
    lost = lose_first_batch(monkeypatch, arrives=arrives)
    assert run_map(ledger, tools.map("work", numbered(range(80))), 80) == (list(range(80)),) * 2
    assert lost


def test_a_refused_call_and_a_large_one_keep_their_places_among_batches(ledger, tools):
    arguments = list(numbered(range(80)))
    arguments[50]["n"], arguments[61]["text"] = object(), "x" * 20_000
    outputs, ran = run_map(ledger, tools.map("work", arguments), 79)

    assert outputs == [*range(50), "invalid_arguments", *range(51, 80)]
    assert ran == [*range(50), *range(51, 80)]


def test_an_input_may_wait_for_the_call_that_it_has_just_given(ledger, tools):
    def arguments():
        for number in range(45):
            yield {"n": number}
            if number >= 35:
                eventually(lambda number=number: waiting(ledger) > number, seconds=10, every=0.002)
        yield {"n": 45}

    assert run_map(ledger, tools.map("work", arguments()), 46)[0] == list(range(46))


def test_a_clash_in_a_batch_submits_nothing_after_it_and_cancels_nobody_elses_calls(ledger, tools):
    with ThreadPoolExecutor() as threads:
        worker = ledger.worker(slots=52)
        first = threads.submit(list, tools.map("work", numbered(range(70)), key="same"))
        eventually(lambda: waiting(ledger) == 70)
        leases = worker.take()
        worker.beat(slots=0)
        numbers = (-1 if number == 52 else number for number in range(90))
        second = threads.submit(list, tools.map("work", numbered(numbers), key="same"))
        eventually(lambda: inspect.getgeneratorlocals(numbers).get("number", 0) >= 52)
        for lease in leases:
            lease.finish(CallResult(output=1))
        with pytest.raises(KeyClashError):
            second.result(30)
        left = waiting(ledger)
        ledger.worker(slots=50).finish_all()

    assert (left, [result.ok for result in first.result()]) == (18, [True] * 70)
