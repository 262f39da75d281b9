"""A connection to Redis that reconnects, and that many threads or tasks can use at once.

The client's code is written once, as coroutines over a `Connection`. A `BlockingConnection` never suspends
them, so `run_now` finishes them with no event loop. An `AsyncConnection` suspends them as usual.

Each holds redis-py's own connections, its links, directly: redis-py's client and pool would cost a tenth of a
warm call.

Where Redis has replicas, a reply is returned only once they have all that the primary had as it replied. So
nobody acts on anything that a failover could undo, whether they wrote it, wrote it before, or only read it.
"""

from __future__ import annotations

import asyncio
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from toolcell_proto.errors import ToolcellError, UnavailableError
from toolcell_runtime.lazy import LazyModule
from toolcell_runtime.ledger.batcher import Batcher
from toolcell_runtime.ledger.script import Command, key, load_function, operation
from toolcell_runtime.ledger.semaphore import FairSemaphore

# redis-py is a third of a client's imports. Put off until the first connection, it loads as the stack starts.
if TYPE_CHECKING:
    from redis import exceptions

    from toolcell_runtime.ledger import endpoint, redis_errors, sentinel
else:
    exceptions = LazyModule("redis.exceptions")
    endpoint = LazyModule("toolcell_runtime.ledger.endpoint")
    redis_errors = LazyModule("toolcell_runtime.ledger.redis_errors")
    sentinel = LazyModule("toolcell_runtime.ledger.sentinel")

T = TypeVar("T")

MAX_EXCHANGES = 8  # At once, and so the most links that a process or an event loop opens.
PATIENCE_SECONDS = 300  # Enough to outlast a failover, or a restart of Redis's machine.

_STARTING_SECONDS = 60  # For a Redis that is known to be on its way.
_REPLICA_MS = 1000  # How long one WAIT lasts.
_ALONE_SECONDS = 1  # How long "there is no replica" is believed.
_DEMOTED_SECONDS = 2  # How long a proxy may go on leading to the old primary.
# WAIT covers only what came before its own connection's last write. This write is allowed in a full Redis,
# and writes nothing in one that has no replica.
_ASK_REPLICAS: tuple[Command, ...] = (
    ("EXPIRE", key("replicas", "count"), 10**9),
    ("HGET", key("replicas", "count"), "count"),
)
_LAST_TRY_SECONDS = 2  # How long an answer is awaited past a deadline.

_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def giving_up_at(deadline: float) -> Iterator[None]:
    """Past this `time.monotonic`, an exchange is still tried once, but an outage is not waited out."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


class _Pool:
    """The links of one process or event loop, which no other can use."""

    def __init__(self, places: AbstractAsyncContextManager[Any]) -> None:
        self.places = places
        self.idle: list[Any] = []
        self.timeout: exceptions.TimeoutError | None = None
        """The latest."""


class Connection(ABC):
    def __init__(
        self,
        url: str,
        *,
        patience_seconds: float = PATIENCE_SECONDS,
        waits_for_replicas: bool = True,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_failure` is called after each try that fails. It may raise, to stop waiting out an outage."""
        self.url = url
        self.endpoint = endpoint.Endpoint(url)
        self._patience_seconds = patience_seconds
        self._waits_for_replicas = waits_for_replicas
        self._on_failure = on_failure
        self._alone_until = 0.0
        self._has_answered = False
        self._pools: dict[Any, _Pool] = {}

    async def send(self, *commands: Command, patience_seconds: float | None = None) -> Any:
        """The last command's reply. Each must be safe to repeat, as happens after a broken connection."""
        patience = self._patience_seconds if patience_seconds is None else patience_seconds
        return await self._persist(
            lambda: self._exchange(commands),
            lambda error: max(patience, _STARTING_SECONDS if redis_errors.code_of(error) == "LOADING" else 0),
        )

    def explain(self, error: exceptions.RedisError) -> ToolcellError:
        return redis_errors.explain(error, self.endpoint.name)

    @abstractmethod
    async def offload(self, function: Callable[[], T]) -> T:
        """Run something that blocks, without holding up an event loop."""

    @abstractmethod
    async def shield(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run something to its end, even if the task that awaits it is cancelled again."""

    def in_order(self, name: str) -> AbstractAsyncContextManager[Any]:
        """Tasks enter one at a time, in the order in which they came. Threads have no order to keep."""
        return nullcontext()

    async def close(self) -> None:
        idle = self._own_pool().idle
        with suppress(IndexError):
            while True:
                await self._disconnect(idle.pop())

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def _own_pool(self) -> _Pool: ...

    @abstractmethod
    async def _talk(self, link: Any, commands: Sequence[Command]) -> list[Any]: ...

    @abstractmethod
    async def _disconnect(self, link: Any) -> None: ...

    async def _persist(
        self, attempt: Callable[[], Awaitable[T]], patience_for: Callable[[exceptions.RedisError], float]
    ) -> T:
        """Try until it works, or an error has lasted for as many seconds as `patience_for` gives it."""

        def may_pass(error: Any) -> bool:
            self._on_failure()
            # A login that has worked may yet be added to a new primary.
            is_lost_login = self._has_answered and isinstance(error, exceptions.AuthenticationError)
            is_passing = is_lost_login or redis_errors.is_passing(error)
            return is_passing and time.monotonic() < min(started + patience_for(error), _deadline.get())

        try:
            try:
                return await attempt()
            except exceptions.RedisError as error:
                started = time.monotonic()
                if redis_errors.is_passing(error) and not isinstance(error, redis_errors.UnconfirmedError):
                    await self.close()  # The idle links are likely broken too, or lead to an old primary.
                if not may_pass(error):
                    raise
            import tenacity  # Slow to import.

            async for trying in tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception(may_pass),
                wait=tenacity.wait_random_exponential(multiplier=0.01, max=0.5),
                sleep=self.sleep,
            ):
                with trying:
                    reply = await attempt()
            return reply
        except exceptions.RedisError as error:
            raise self.explain(error) from None

    async def _exchange(self, commands: Sequence[Command]) -> Any:
        is_alone = not self._waits_for_replicas or time.monotonic() < self._alone_until
        return (await self._on_a_link(self._run if is_alone else self._run_and_confirm, commands))[-1]

    async def _on_a_link(self, use: Callable[[Any, Any], Awaitable[T]], argument: Any) -> T:
        pool = self._own_pool()
        earlier = pool.timeout
        async with pool.places:
            if pool.timeout and pool.timeout is not earlier:
                # Or each exchange in the queue would wait out a timeout of its own.
                raise type(pool.timeout)(*pool.timeout.args)
            try:
                link = pool.idle.pop()
            except IndexError:
                link = self.endpoint.make_connection(is_async=isinstance(self, AsyncConnection))
            try:
                reply = await use(link, argument)
            except BaseException as error:
                if isinstance(error, exceptions.TimeoutError):
                    pool.timeout = type(error)(*error.args)  # A copy, which keeps no frames alive.
                await self._disconnect(link)
                raise
            pool.idle.append(link)
            self._has_answered = True
            return reply

    async def _run(self, link: Any, commands: Sequence[Command]) -> list[Any]:
        try:
            return await self._talk(link, commands)
        except exceptions.ResponseError as error:
            if "Function not found" not in str(error):
                raise
        if len(commands) > 1:  # The link may have replies unread.
            await self._disconnect(link)
        return await self._talk(link, (load_function(), *commands))

    async def _run_and_confirm(self, link: Any, commands: Sequence[Command]) -> list[Any]:
        *replies, _, count = await self._run(link, (*commands, *_ASK_REPLICAS))
        if not (needed := int(count or 0)):
            self._alone_until = time.monotonic() + _ALONE_SECONDS
            return replies
        [answered] = await self._talk(link, [("WAIT", needed, _REPLICA_MS)])
        if answered < needed and answered < await self._report_replicas(link, answered):
            raise redis_errors.UnconfirmedError
        return replies

    async def _report_replicas(self, link: Any, answered: int) -> int:
        """On the link that waited for them, so that it cannot reach another primary."""
        report = operation("report_replicas", answered=answered, **self.endpoint.replica_terms(link))
        return int((await self._run(link, [report]))[-1])


class BlockingConnection(Connection):
    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, **options)
        self._batchers: dict[object, Batcher] = {}

    def execute(self, command: Command, patience_seconds: float | None = None) -> Any:
        return run_now(self.send(command, patience_seconds=patience_seconds))

    def execute_in_batch(self, command: Command, patience_seconds: float) -> Any:
        """Run an operation, together with those of its name that other threads are waiting to send."""
        kind = command[:4], patience_seconds
        batcher = self._batchers.get(kind) or self._batchers.setdefault(kind, Batcher())
        reply = batcher.run(command, partial(self.execute, patience_seconds=patience_seconds))
        if isinstance(reply, exceptions.RedisError):
            raise self.explain(reply)
        return reply

    def count_replicas(self, wait_ms: int = _REPLICA_MS) -> int:
        """Tell the ledger how many answer, and return how many it waits for.

        This asks with WAIT, since ordinary ACLs forbid INFO and ROLE.
        """

        async def count(link: Any, _: None) -> int:
            known = (await self._talk(link, _ASK_REPLICAS))[-1]
            [answered] = await self._talk(link, [("WAIT", int(known or 0) + 1, wait_ms)])
            return await self._report_replicas(link, answered) if answered or known else 0

        return run_now(self._persist(lambda: self._on_a_link(count, None), lambda _: self._patience_seconds))

    async def offload(self, function: Callable[[], T]) -> T:
        return function()

    async def shield(self, coroutine: Coroutine[Any, Any, None]) -> None:
        await coroutine

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _own_pool(self) -> _Pool:
        pid = os.getpid()
        return self._pools.get(pid) or self._pools.setdefault(pid, _Pool(FairSemaphore(MAX_EXCHANGES)))

    async def _talk(self, link: Any, commands: Sequence[Command]) -> list[Any]:
        if (seconds := _seconds_to_answer(link)) is None:
            link.send_packed_command(link.pack_commands(commands), check_health=False)
            return [link.read_response() for _ in commands]
        usual = link.socket_timeout, link.socket_connect_timeout
        link.socket_timeout, link.socket_connect_timeout = seconds, min(seconds, usual[1])
        try:
            link.send_packed_command(link.pack_commands(commands), check_health=False)
            return [link.read_response(timeout=seconds) for _ in commands]
        finally:
            link.socket_timeout, link.socket_connect_timeout = usual
            link.update_current_socket_timeout(usual[0])

    async def _disconnect(self, link: Any) -> None:
        link.disconnect()


class AsyncConnection(Connection):
    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, **options)
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def in_order(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault((asyncio.get_running_loop(), name), asyncio.Lock())

    async def offload(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def shield(self, coroutine: Coroutine[Any, Any, None]) -> None:
        await asyncio.shield(coroutine)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def _own_pool(self) -> _Pool:
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            self._pools = {other: pool for other, pool in self._pools.copy().items() if not other.is_closed()}
        return self._pools.get(loop) or self._pools.setdefault(loop, _Pool(asyncio.Semaphore(MAX_EXCHANGES)))

    async def _talk(self, link: Any, commands: Sequence[Command]) -> list[Any]:
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(_seconds_to_answer(link)):
                await link.send_packed_command(link.pack_commands(commands), check_health=False)
                if task.cancelling() > cancellations:  # Python 3.11's `wait_for` can swallow one.
                    raise asyncio.CancelledError
                return [await link.read_response() for _ in commands]
        except TimeoutError:
            raise exceptions.TimeoutError("No answer in time") from None

    async def _disconnect(self, link: Any) -> None:
        await link.disconnect(nowait=True)


def _seconds_to_answer(link: Any) -> float | None:
    """None unless a deadline comes before the link's own timeout."""
    seconds = max(0, _deadline.get() - time.monotonic()) + _LAST_TRY_SECONDS
    return seconds if seconds < link.socket_timeout else None


def identify(url: str) -> str:
    """The ledger's own id. A wrong address or password fails at once here, and a failover is waited out."""
    connection = BlockingConnection(url, waits_for_replicas=False)
    has_sentinels = connection.endpoint.service is not None

    def patience_for(error: exceptions.RedisError) -> float:
        if redis_errors.code_of(error) in ("BUSY", "LOADING"):
            return _STARTING_SECONDS
        if has_sentinels:
            return 0 if isinstance(error, sentinel.NoSentinelError) else _STARTING_SECONDS
        return _DEMOTED_SECONDS if redis_errors.code_of(error) else 0

    async def greet() -> None:
        try:
            reply = await connection._exchange([("HELLO", 2)])
        except exceptions.ResponseError:  # A proxy may not know HELLO. The next command gives its own error.
            return
        server = dict(zip(reply[::2], reply[1::2], strict=True))
        kinds = {b"cluster": redis_errors.IS_CLUSTER, b"sentinel": redis_errors.IS_SENTINEL}
        if fault := kinds.get(server.get(b"mode", b"")):
            raise UnavailableError(f"Redis at {connection.endpoint.name} {fault}")
        if server.get(b"role") == b"replica":
            raise exceptions.ReadOnlyError(status_code="READONLY")

    async def read_id() -> Any:
        await greet()
        return await connection._exchange([("GET", key("id"))])

    try:
        found = run_now(connection._persist(read_id, patience_for))
        if _may_have_uncounted_replicas(connection):
            with suppress(UnavailableError):  # Each role warns of a Redis that refuses WAIT.
                connection.count_replicas(wait_ms=200)
        connection._waits_for_replicas = True
        while not found:
            name = ("SET", key("id"), os.urandom(8).hex(), "NX")
            found = run_now(connection.send(name, ("GET", key("id"))))
        return str(found, "ascii")
    finally:
        run_now(connection.close())


def _may_have_uncounted_replicas(connection: BlockingConnection) -> bool:
    """Roles keep the count. Counting takes time, which ROLE saves where it is allowed."""
    if connection.execute(("EXISTS", key("roles"))):
        return False
    with suppress(UnavailableError):
        return bool(connection.execute(("ROLE",), patience_seconds=0)[2])
    return True


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise RuntimeError("A coroutine over a blocking connection must not suspend.")
