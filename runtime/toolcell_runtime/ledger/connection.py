"""A connection to Redis that reconnects, and that many threads or tasks can use at once.

The client's code is written once, as coroutines over a `Connection`. A `BlockingConnection` never suspends
them, so `run_now` finishes them with no event loop. An `AsyncConnection` suspends them as usual.

Each holds redis-py's own connections directly: its client and its pool would cost a tenth of a warm call.
"""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, ClassVar, Self, TypeVar
from weakref import WeakValueDictionary

import redis
import redis.asyncio
from redis import exceptions

from toolcell_proto.errors import UsageError
from toolcell_runtime.ledger.script import Command, explain, key, load_function
from toolcell_runtime.ledger.semaphore import FairSemaphore

T = TypeVar("T")

MAX_EXCHANGES = 8  # At once, and so the most connections that a process or an event loop opens.
PATIENCE_SECONDS = 60  # Enough to outlast a restart of Redis.
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": 20,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    "driver_info": None,  # Announcing the library's version costs a search of the installed packages.
}


class _Pool:
    """The connections of one process or event loop, which no other can use."""

    def __init__(self, places: Any) -> None:
        self.places = places
        self.idle: list[Any] = []


class Connection(ABC):
    _pool_type: ClassVar[Any]

    def __init__(self, url: str) -> None:
        self.url = url
        self._factory = _parse_url(self._pool_type, url)
        self._pools: dict[Any, _Pool] = {}

    def dedicated(self) -> Self:
        """Another connection to the same Redis, for one long blocking read or a heartbeat.

        Its exchanges neither wait for this one's nor hold them up. Whoever asks for it closes it.
        """
        return type(self)(self.url)

    async def send(self, *commands: Command, patience_seconds: float = PATIENCE_SECONDS) -> Any:
        """The last command's reply. Each must be safe to repeat, as happens after a broken connection."""
        try:
            try:
                return await self._send_once(commands)
            except exceptions.RedisError as error:
                if not _may_pass(error, 0, patience_seconds):
                    raise
            return await self._send_again(commands, patience_seconds)
        except exceptions.RedisError as error:
            raise explain(error, self.url) from None

    @abstractmethod
    async def offload(self, function: Callable[[], T]) -> T:
        """Run something that blocks, without holding up an event loop."""

    @abstractmethod
    async def shield(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run something to its end, even if the task that awaits it is cancelled again."""

    def in_order(self, name: str) -> AbstractAsyncContextManager[Any]:
        """Tasks enter one at a time, in the order in which they came. Threads have no order to keep."""
        return nullcontext()

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _exchange(self, commands: Sequence[Command]) -> Any: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    async def _send_once(self, commands: Sequence[Command]) -> Any:
        try:
            return await self._exchange(commands)
        except exceptions.ResponseError as error:
            if "Function not found" not in str(error):
                raise
            return await self._exchange((load_function(), *commands))

    async def _send_again(self, commands: Sequence[Command], patience_seconds: float) -> Any:
        from tenacity import AsyncRetrying, retry_if_exception, wait_random_exponential  # Slow to import.

        started = time.monotonic()
        await self.close()  # The idle connections are likely broken too.
        retrying = AsyncRetrying(
            retry=retry_if_exception(
                lambda error: _may_pass(error, time.monotonic() - started, patience_seconds)
            ),
            wait=wait_random_exponential(multiplier=0.01, max=0.5),
            sleep=self.sleep,
        )
        return await retrying(self._send_once, commands)

    def _take(self, idle: list[Any]) -> Any:
        try:
            return idle.pop()
        except IndexError:
            return self._factory.connection_class(**self._factory.connection_kwargs)


class BlockingConnection(Connection):
    _pool_type = redis.ConnectionPool

    def execute(self, command: Command, patience_seconds: float = PATIENCE_SECONDS) -> Any:
        return run_now(self.send(command, patience_seconds=patience_seconds))

    async def offload(self, function: Callable[[], T]) -> T:
        return function()

    async def shield(self, coroutine: Coroutine[Any, Any, None]) -> None:
        await coroutine

    async def close(self) -> None:
        idle = self._own_pool().idle
        while idle:
            self._take(idle).disconnect()

    async def _exchange(self, commands: Sequence[Command]) -> Any:
        pool = self._own_pool()
        with pool.places:
            connection = self._take(pool.idle)
            try:
                connection.send_packed_command(connection.pack_commands(commands), check_health=False)
                replies = [connection.read_response() for _ in commands]
            except BaseException:
                connection.disconnect()
                raise
            pool.idle.append(connection)
        return replies[-1]

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _own_pool(self) -> _Pool:
        pid = os.getpid()
        return self._pools.get(pid) or self._pools.setdefault(pid, _Pool(FairSemaphore(MAX_EXCHANGES)))


class AsyncConnection(Connection):
    _pool_type = redis.asyncio.ConnectionPool

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def in_order(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault((asyncio.get_running_loop(), name), asyncio.Lock())

    async def offload(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def shield(self, coroutine: Coroutine[Any, Any, None]) -> None:
        await asyncio.shield(coroutine)

    async def close(self) -> None:
        idle = self._own_pool().idle
        while idle:
            await self._take(idle).disconnect(nowait=True)

    async def _exchange(self, commands: Sequence[Command]) -> Any:
        pool, task = self._own_pool(), asyncio.current_task()
        assert task
        async with pool.places:
            connection, cancellations = self._take(pool.idle), task.cancelling()
            try:
                await connection.send_packed_command(connection.pack_commands(commands), check_health=False)
                if task.cancelling() > cancellations:  # Python 3.11's `wait_for` can swallow one.
                    raise asyncio.CancelledError
                replies = [await connection.read_response() for _ in commands]
            except BaseException:
                await connection.disconnect(nowait=True)
                raise
            pool.idle.append(connection)
        return replies[-1]

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def _own_pool(self) -> _Pool:
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            self._pools = {other: pool for other, pool in self._pools.copy().items() if not other.is_closed()}
        return self._pools.get(loop) or self._pools.setdefault(loop, _Pool(asyncio.Semaphore(MAX_EXCHANGES)))


def identify(url: str) -> str:
    """The ledger's own id. A wrong address or password fails at once here."""
    connection = BlockingConnection(url)
    while not (found := connection.execute(("GET", key("id")), patience_seconds=0)):
        connection.execute(("SET", key("id"), os.urandom(8).hex(), "NX"))
    run_now(connection.close())
    return str(found, "ascii")


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise RuntimeError("A coroutine over a blocking connection must not suspend.")


def _may_pass(error: BaseException, waited_seconds: float, patience_seconds: float) -> bool:
    if isinstance(error, exceptions.BusyLoadingError):
        return waited_seconds < max(patience_seconds, PATIENCE_SECONDS)
    unreachable = isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError)
    return (
        unreachable
        and not isinstance(error, exceptions.AuthenticationError)
        and waited_seconds < patience_seconds
    )


def _parse_url(pool_type: Any, url: str) -> Any:
    if not url.startswith(("redis://", "rediss://")):
        raise UsageError(
            "TOOLCELL_REDIS_URL must look like redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS."
        )
    try:
        pool = pool_type.from_url(url, **_OPTIONS)
        pool.connection_class(**pool.connection_kwargs)
    except (TypeError, ValueError):
        raise UsageError(
            "TOOLCELL_REDIS_URL has a bad port or option. Percent-encode any / ? # or @ in its password."
        ) from None
    return pool
