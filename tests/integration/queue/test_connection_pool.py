"""However many threads or tasks share a `Connection`, it opens only a few."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stack import RedisServer, eventually
from toolcell_runtime.ledger.connection import MAX_EXCHANGES, AsyncConnection, BlockingConnection
from toolcell_runtime.ledger.script import UnreachableError

BRIEF_WAIT = ("BLPOP", "nothing", 0.001)


@pytest.fixture
def server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()


def opened(server):
    return server.connection.info()["total_connections_received"]


def blocked(server):
    return server.connection.info()["blocked_clients"]


def test_threads_share_a_few_connections(server):
    connection, before = BlockingConnection(server.url), opened(server)
    with ThreadPoolExecutor(40) as threads:
        list(threads.map(connection.execute, [BRIEF_WAIT] * 40))
    assert opened(server) - before <= MAX_EXCHANGES


def test_tasks_share_a_few_connections_and_a_cancelled_one_frees_its_place(server):
    async def main():
        connection, before = AsyncConnection(server.url), opened(server)
        counts = await asyncio.gather(*(connection.send(("INCR", "count")) for _ in range(500)))
        assert (sorted(counts), opened(server) - before) == (list(range(1, 501)), MAX_EXCHANGES)

        waits = [asyncio.create_task(connection.send(("BLPOP", "nothing", 0))) for _ in range(20)]
        await asyncio.to_thread(eventually, lambda: blocked(server) == MAX_EXCHANGES)
        for wait in waits:
            wait.cancel()
        assert await connection.send(("PING",)) == b"PONG"
        await connection.close()

    asyncio.run(main())


def test_threads_wait_in_order_for_a_link(server):
    connection = BlockingConnection(server.url)
    waiting = connection._own_pool().places._waiting
    with ThreadPoolExecutor(MAX_EXCHANGES + 5) as threads:
        for _ in range(MAX_EXCHANGES):
            threads.submit(connection.execute, ("BLPOP", "gate", 0))
        eventually(lambda: blocked(server) == MAX_EXCHANGES)
        counts = []
        for _ in range(5):
            counts.append(threads.submit(connection.execute, ("INCR", "count")))
            eventually(lambda: len(waiting) == len(counts))

        server.connection.rpush("gate", 1)
        order = [count.result(30) for count in counts]
        server.connection.rpush("gate", *range(MAX_EXCHANGES))
    assert order == [1, 2, 3, 4, 5]


def test_exchanges_in_line_for_a_frozen_redis_do_not_each_wait_out_a_timeout(server):
    async def main():
        connection = AsyncConnection(f"{server.url}?socket_timeout=0.2")
        pings = (connection.send(("PING",), patience_seconds=0) for _ in range(200))
        return await asyncio.gather(*pings, return_exceptions=True)

    before = opened(server)
    server.process.send_signal(signal.SIGSTOP)
    errors = asyncio.run(main())
    server.process.send_signal(signal.SIGCONT)
    assert {type(error) for error in errors} == {UnreachableError}
    assert server.connection.ping()
    assert opened(server) - before <= MAX_EXCHANGES


def test_a_login_that_has_worked_is_waited_for_as_after_a_failover_to_a_replica_that_lacks_it(server):
    grant = ("ACL", "SETUSER", "app", "on", ">word", "~*", "+@all")
    server.connection.execute_command(*grant)
    connection = BlockingConnection(f"redis://app:word@127.0.0.1:{server.port}/0")
    connection.execute(("PING",))
    server.connection.acl_deluser("app")

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(connection.execute, ("PING",))
        eventually(lambda: server.connection.execute_command("ACL LOG") or asking.done())
        server.connection.execute_command(*grant)
    assert asking.result() == b"PONG"
