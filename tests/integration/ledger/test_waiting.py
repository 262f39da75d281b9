"""A client waits for any number of things over a few connections, and in line when there is no room."""

import asyncio
import itertools
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import redis

from tests.support.ledger import BUNDLE, commit_answer, commit_calls
from tests.support.stack import RedisServer, eventually
from toolcell import Agent, AsyncClient, Client, ScriptedModel, UsageError
from toolcell.client import pending
from toolcell.client.blocking import Toolset
from toolcell.client.toolset import AsyncToolset
from toolcell_proto.calls import Call, CallResult
from toolcell_proto.events import ToolOutput
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import ToolsetSource, ToolsetSpec, ToolSpec
from toolcell_runtime.ledger import mailbox
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.script import key
from toolcell_runtime.settings import Ceiling, Settings

TOOLS = ToolsetSpec(
    source=ToolsetSource(name="tools", bundle=BUNDLE),
    tools=(ToolSpec(name="read"), ToolSpec(name="charge", permissions=Permissions(destructive=True))),
)


@pytest.fixture
def connect(ledger, redis_server, tmp_path):
    def connect(kind=Client, on_waiting=None, tenant="default", **settings):
        ledger.client(tenant).store_bundle(BUNDLE, b"code")
        settings = Settings(redis_url=redis_server.url, home=tmp_path, **{"lease_seconds": 3600, **settings})
        return kind(tenant=tenant, settings=settings, on_waiting=on_waiting)

    return connect


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(60)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


def tools_of(client):
    if isinstance(client, Client):
        return Toolset(tools_of(client.inner))
    return AsyncToolset(client.services, TOOLS)


def echo(worker, count):
    """Answer so many calls, each with its own argument `n`. Returns those in the order in which they ran."""
    numbers = []

    def answer():
        while leases := worker.take():
            for lease in leases:
                arguments = Call.model_validate_json(lease.payload()).arguments or bytes(
                    lease.large_arguments
                )
                numbers.append(json.loads(arguments)["n"])
                lease.finish(CallResult(output=numbers[-1]))
        return len(numbers) >= count

    eventually(answer, every=0.002)
    return numbers


def watched(ledger, count):
    eventually(lambda: len(ledger.redis.keys(key("watchers", "*"))) == count)


def commands(ledger):
    return ledger.redis.info("stats")["total_commands_processed"]


def commands_per_second(ledger):
    started, before = time.monotonic(), commands(ledger)
    time.sleep(1)
    return (commands(ledger) - before) / (time.monotonic() - started)


def connections(ledger):
    return ledger.redis.info("clients")["connected_clients"]


@pytest.mark.slow
def test_hundreds_of_waiting_tasks_cost_a_few_connections_and_no_polling(ledger, connect):
    worker, orchestrator = ledger.worker(slots=4), ledger.orchestrator(slots=400)
    ids, before = [ledger.submit_job() for _ in range(400)], connections(ledger)

    async def last_event(job):
        return [event.type async for event in job.events()][-1]

    def measure_and_finish():
        watched(ledger, 800)
        # Five checks of each kind, twice a second. Polling would take tens of thousands.
        assert commands_per_second(ledger) < 1500
        assert connections(ledger) - before <= 16
        for step in orchestrator.take():
            commit_answer(step)
        echo(worker, 400)

    async def main():
        async with connect(AsyncClient, on_waiting=lambda _: None) as client:
            tools, jobs = tools_of(client), [await client.job(id) for id in ids]
            return await asyncio.gather(
                asyncio.gather(*(tools.call("read", {"n": n}) for n in range(200))),
                asyncio.gather(*(tools.call("read", {"n": n}, on_output=print) for n in range(200))),
                asyncio.gather(*(job.result() for job in jobs[:200])),
                asyncio.gather(*map(last_event, jobs[200:])),
                asyncio.to_thread(measure_and_finish),
            )

    calls, followed, results, events, _ = asyncio.run(main())
    assert [result.output for result in calls + followed] == [*range(200)] * 2
    assert ([result.job_id for result in results], set(events)) == (ids[:200], {"finish"})


def test_waiting_threads_share_a_few_connections(ledger, connect, threads):
    worker, before = ledger.worker(), connections(ledger)
    with connect() as client:
        calls = [threads.submit(tools_of(client).call, "read", {"n": n}) for n in range(60)]
        watched(ledger, 60)
        assert connections(ledger) - before <= 16
        echo(worker, 60)
        assert [call.result(60).output for call in calls] == [*range(60)]


@pytest.fixture
def only_notices(monkeypatch):
    """No waiter blocks on a connection of its own, and none is checked on."""
    monkeypatch.setattr(mailbox, "_CHECKS_PER_GROUP", 0)
    monkeypatch.setattr(mailbox, "MAX_EXCHANGES", 0)


def test_notices_alone_bring_output_approvals_and_results(ledger, connect, threads, only_notices):
    worker, orchestrator, pieces = ledger.worker(), ledger.orchestrator(), []
    with connect() as client:
        call = threads.submit(
            tools_of(client).call, "read", on_output=lambda piece: pieces.append(piece.text)
        )
        [lease] = eventually(worker.take)
        for text in "ab":
            watched(ledger, 1)
            lease.emit(ToolOutput(call_id=lease.id, stream="stdout", text=text))
            eventually(lambda text=text: pieces[-1:] == [text])
        lease.finish(CallResult(output="x" * 100_000, stdout="abc"))
        assert (len(call.result(60).output), pieces) == (100_000, ["a", "b", "c"])

        result = threads.submit(client.job(ledger.submit_job(), on_approval=lambda _: False).result)
        watched(ledger, 1)
        commit_calls(*orchestrator.take(), 1, 1, ask=True)
        commit_answer(*eventually(orchestrator.take))
        assert result.result(60).ok


def test_watches_that_a_failover_lost_are_made_again(ledger, connect, threads, only_notices):
    worker = ledger.worker()
    with connect() as client:
        calls = [threads.submit(tools_of(client).call, "read", {"n": n}) for n in range(20)]
        watched(ledger, 20)
        ledger.redis.delete(*ledger.redis.keys(key("watchers", "*")), *ledger.redis.keys(key("receipt", "*")))
        echo(worker, 20)
        assert [call.result(60).output for call in calls] == [*range(20)]


def test_one_change_with_no_notice_has_every_watch_looked_at(ledger, connect):
    ledger.worker()

    def lose_records():
        watched(ledger, 500)
        ledger.redis.delete(*ledger.redis.keys(key("work", "*")))

    async def main():
        async with connect(AsyncClient) as client, asyncio.timeout(30):  # Five at a time would take longer.
            calls = (tools_of(client).call("charge", approved=True) for _ in range(500))
            return await asyncio.gather(asyncio.to_thread(lose_records), *calls)

    assert {result.error.kind for result in asyncio.run(main())[1:]} == {"outcome_unknown"}


def test_every_call_gives_up_when_no_worker_serves_them(ledger, connect):
    async def main():
        async with connect(AsyncClient, lease_seconds=1) as client, asyncio.timeout(30):
            tools = tools_of(client)

            async def mapped():
                return [result async for result in tools.map("read", [{}] * 200)]

            return await asyncio.gather(asyncio.gather(*(tools.call("read") for _ in range(500))), mapped())

    assert {result.error.kind for result in itertools.chain(*asyncio.run(main()))} == {"unavailable"}


def test_a_maps_calls_stay_wanted_and_its_results_safe_while_its_consumer_is_away(ledger, connect, threads):
    worker, large = ledger.worker(), "x" * 20_000
    with connect(retention_seconds=3) as client:
        arguments = [{"n": n} for n in (0, 1, 2, large)]
        results = tools_of(client).map("read", arguments)
        first = threads.submit(next, results)
        watched(ledger, 4)
        worker.take()[0].finish(CallResult(output=0))
        assert first.result(60).output == 0

        ledger.make_due("wanted")
        eventually(lambda: not ledger.redis.zcount(key("wanted"), 0, 0))
        echo(worker, 3)
        eventually(lambda: not client.inner.services.ledger.mailbox._watches)
        ledger.redis.delete(*ledger.redis.keys(key("result", "*")))  # As if they had expired.
        rest = threads.submit(list, results)
        assert echo(worker, 1) == [large]  # Only a large result is left in the ledger until its turn.
        assert [result.output for result in rest.result(60)] == [1, 2, large]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_a_fork_waits_by_itself_and_leaves_its_parents_calls_alone(ledger, connect, threads, only_notices):
    worker = ledger.worker()
    with connect() as client:
        results = tools_of(client).map("read", [{"n": 0}, {"n": 1}])
        first = threads.submit(next, results)
        watched(ledger, 2)
        worker.take()[0].finish(CallResult(output=0))
        first.result(60)
        if not (child := os.fork()):
            try:
                results.close()
                os._exit(tools_of(client).call("read", {"n": 7}).output)
            finally:
                os._exit(1)
        watched(ledger, 2)
        assert echo(worker, 2) == [1, 7]
        assert (next(results).output, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == (1, 7)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_event_loops_share_a_client_and_one_that_ends_cancels_only_its_own(ledger, connect, threads):
    worker, client = ledger.worker(), connect(AsyncClient)

    async def call(numbers, seconds):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await asyncio.gather(*(tools_of(client).call("read", {"n": n}) for n in numbers))

    staying = threads.submit(asyncio.run, call(range(20), 60))
    watched(ledger, 20)
    asyncio.run(call(range(20, 40), 0.7))
    assert sorted(echo(worker, 20)) == [result.output for result in staying.result(60)] == [*range(20)]


def test_the_reader_waits_out_an_outage_only_while_something_is_watched(tmp_path, monkeypatch):
    server, pauses = RedisServer(tmp_path, "--appendfsync", "no"), []
    try:
        client = Client(settings=Settings(redis_url=server.url, home=tmp_path))
        box = client.inner.services.ledger.mailbox
    finally:
        server.kill()

    async def pause(_, seconds):
        pauses.append(threading.current_thread())
        time.sleep(0.01)

    monkeypatch.setattr(BlockingConnection, "sleep", pause)
    box.add(watch := mailbox.Watch("finish", "default", "job"))
    reader = box._reader
    eventually(lambda: pauses.count(reader) > 2)
    box.discard(watch)
    client.close()
    eventually(lambda: not reader.is_alive())
    assert (watch.outcome, box._reader) == (None, None)


def test_refused_calls_wait_in_one_line_that_holds_up_no_other(ledger, connect):
    worker, reasons = ledger.worker(slots=9, tenants={"acme": Ceiling(calls=1, jobs=1)}), set()
    agent = Agent(ScriptedModel("Done."))

    async def main():
        async with connect(AsyncClient, reasons.add, "acme") as client:
            ledger.client("other").store_bundle(BUNDLE, b"code")
            await client.submit(agent, "Go.")
            job = asyncio.create_task(client.submit(agent, "Go."))
            calls = asyncio.gather(*(tools_of(client).call("read", {"n": n}) for n in range(300)))
            await asyncio.to_thread(eventually, lambda: sum("in flight" in each for each in reasons) == 2)
            assert await asyncio.to_thread(commands_per_second, ledger) < 1000

            [first] = worker.take()
            other = asyncio.create_task(tools_of(client.for_tenant("other")).call("read", {"n": -1}))
            assert (await asyncio.to_thread(echo, worker, 1), (await other).output) == ([-1], -1)

            first.finish(CallResult())
            order = await asyncio.to_thread(echo, worker, 299)
            later = [n for n in order if n >= 20]  # The first few were on their way together.
            assert (later, len(await calls), job.done()) == ([*range(20, 300)], 300, False)
            commit_answer(*ledger.orchestrator().take())
            await job

    asyncio.run(main())
    assert any(reason.startswith("waiting for room: ") and "most calls" in reason for reason in reasons)


def test_a_map_at_its_tenants_limit_goes_on_past_a_slow_call(ledger, connect, threads):
    worker = ledger.worker(slots=9, ceiling=Ceiling(calls=2))
    with connect() as client:
        results = threads.submit(list, tools_of(client).map("read", ({"n": n} for n in range(10))))
        eventually(lambda: ledger.redis.llen(key("inbox", worker.id)) == 2)
        slow, second = worker.take()
        second.finish(CallResult(output=1))
        echo(worker, 8)
        slow.finish(CallResult(output=0))
        assert [result.output for result in results.result(60)] == [*range(10)]


def test_a_submission_stays_in_doubt_while_it_waits_for_room(ledger, connect):
    """Its first copy is held up on the way, and lands while the repeat is being refused."""
    worker, held = ledger.worker(ceiling=Ceiling(calls=1)), []
    ledger.submit_call()

    def deliver_first_copy(_):
        if copy := held and held.pop():
            worker.finish_all()
            ledger.redis.execute_command(*copy)
            assert len(worker.finish_all()) == 1
            ledger.redis.delete(*ledger.redis.keys(key("result", "*")))
            time.sleep(1)  # For as long as its record is kept.

    with connect(on_waiting=deliver_first_copy, retention_seconds=1) as client:
        connection = client.inner.services.ledger.connection
        exchange = connection._exchange

        async def lose_the_first(commands):
            connection._exchange = exchange
            held.append(commands[0])
            raise redis.TimeoutError

        connection._exchange = lose_the_first
        result = tools_of(client).call("charge", approved=True)
    assert (result.error.kind, worker.take()) == ("outcome_unknown", [])


def test_closing_a_client_cancels_a_map_whose_loop_was_left(ledger, connect):
    worker = ledger.worker()

    async def main():
        async with connect(AsyncClient) as client:
            results = tools_of(client).map("charge", [{}] * 10, approved=True)
            first = asyncio.ensure_future(anext(results))
            await asyncio.to_thread(watched, ledger, 10)
            worker.take()[0].finish(CallResult())
            await first
        assert ledger.redis.keys(key("work", "*")) + ledger.redis.keys(key("result", "*")) == []
        with pytest.raises(UsageError, match="client was closed"):
            await anext(results)

    asyncio.run(main())


def test_a_write_to_a_workspace_is_told_when_its_turn_comes(ledger, connect, threads, only_notices):
    worker = ledger.worker()
    with connect() as client:
        workspace = client.workspace()
        ledger.submit_call(workspace_id=workspace.id, filesystem=True)
        writing = threads.submit(workspace.write, "notes.txt", "text")
        watched(ledger, 1)
        worker.finish_all()
        writing.result(60)
        assert workspace.read("notes.txt") == b"text"


def test_a_lone_call_is_one_exchange(ledger, connect, threads, monkeypatch):
    monkeypatch.setattr(pending, "CHECK_SECONDS", 15)
    worker, sent = ledger.worker(), []
    with connect() as client:
        connection = client.inner.services.ledger.connection
        send = connection.send
        connection.send = lambda *commands, **options: sent.append(commands) or send(*commands, **options)
        threads.submit(echo, worker, 1)
        assert (tools_of(client).call("read", {"n": 1}).output, len(sent)) == (1, 1)
