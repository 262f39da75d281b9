"""Runs any number of calls through a sliding window, and gives their results in order."""

import asyncio
import os
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterator

from pydantic_core import to_json

from toolcell.client.pending import PendingWork
from toolcell.client.services import Services
from toolcell_proto.calls import Call, CallResult
from toolcell_proto.errors import BusyError, QuotaError, UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.intake import next_pause

CALLS_AHEAD = 1000
_BYTES_AHEAD = 64 * MB  # Of arguments and contexts. A large result is read only when its turn comes.

Prepared = PendingWork | CallResult
"""A call, or the result that refuses it."""


class _Prefetcher:
    """Reads an async iterable in a task of its own, so that a wait for input does not hold back a result."""

    def __init__(self, calls: AsyncIterable[Prepared]) -> None:
        self._queue = asyncio.Queue[Prepared | Exception](1)
        self._reading = asyncio.create_task(self._read(calls))
        self._taking: asyncio.Task[Prepared | Exception] | None = None

    async def take(self, first: Prepared | None) -> Prepared | None:
        """The next call, or None if `first` gets its result before that comes."""
        if not (self._taking or self._queue.empty()):
            return _unless_error(self._queue.get_nowait())
        taking = self._taking = self._taking or asyncio.create_task(self._queue.get())
        if isinstance(first, PendingWork):
            waiting = asyncio.create_task(first.wait())
            try:
                await asyncio.wait([taking, waiting], return_when=asyncio.FIRST_COMPLETED)
            finally:
                waiting.cancel()
                await asyncio.wait([waiting])
            if not waiting.cancelled():
                waiting.result()
        elif first is None:
            await asyncio.wait([taking])
        if not taking.done():
            return None
        self._taking = None
        return _unless_error(taking.result())

    def close(self) -> None:
        for task in filter(None, (self._reading, self._taking)):
            task.cancel()

    async def _read(self, calls: AsyncIterable[Prepared]) -> None:
        try:
            async for call in calls:
                await self._queue.put(call)
            await self._queue.put(StopAsyncIteration())
        except Exception as error:
            await self._queue.put(error)


class Window:
    def __init__(
        self, services: Services, calls: Iterator[Prepared] | AsyncIterable[Prepared], ahead: int
    ) -> None:
        self._services, self._ahead, self._pid = services, ahead, os.getpid()
        self._input = calls if isinstance(calls, Iterator) else _Prefetcher(calls)
        self._calls: deque[Prepared] = deque()
        self._bytes = 0
        self._next: Prepared | None = None
        """Taken from the input, and not yet accepted."""
        self._end: Exception | None = None
        """What ended the input. It is raised after the results that came before it."""
        self._pause_seconds = 0.0

    async def results(self) -> AsyncGenerator[CallResult, None]:
        paused = self._services.paused_maps
        try:
            while self._calls or not self._end:
                is_full = self._end or len(self._calls) >= self._ahead or self._bytes >= _BYTES_AHEAD
                if not is_full:
                    await self._add_next()
                if self._calls and (is_full or _is_ready(self._calls[0])):
                    result = await self._take_first()
                    paused.add(self._cancel)
                    yield result
                    paused.discard(self._cancel)
            if not isinstance(self._end, StopIteration | StopAsyncIteration):
                raise self._end
        finally:
            if isinstance(self._input, _Prefetcher):
                self._input.close()
            await self._cancel()

    async def _add_next(self) -> None:
        first = self._calls[0] if self._calls else None
        try:
            if self._next is None:
                source = self._input
                self._next = await source.take(first) if isinstance(source, _Prefetcher) else next(source)
            if isinstance(self._next, PendingWork):
                # Results that wait to be read may be what fills Redis, so they must not wait for room.
                await self._next.submit(waits_for_room=first is None)
                self._next.watch()
        except Exception as error:
            if not (isinstance(error, BusyError | QuotaError) and self._next and first):
                self._end = error
                return
            self._pause_seconds = next_pause(self._pause_seconds)
            if isinstance(first, PendingWork):
                await first.wait(until=time.monotonic() + self._pause_seconds)
            return
        if self._next:
            self._calls.append(self._next)
            self._bytes += _size(self._next)
            self._next, self._pause_seconds = None, 0

    async def _take_first(self) -> CallResult:
        if isinstance(first := self._calls[0], PendingWork):
            await first.wait()
        self._bytes -= _size(self._calls.popleft())
        return (
            first
            if isinstance(first, CallResult)
            else CallResult.model_validate_json(await first.take_result())
        )

    async def _cancel(self) -> None:
        ledger = self._services.ledger
        calls = [call for call in (*self._calls, self._next) if isinstance(call, PendingWork)]
        if calls and os.getpid() == self._pid:  # A fork must not cancel its parent's.
            for call in calls:
                call.unwatch()
            # A running call with a key is left to finish, so that the same map can take its result later.
            await ledger.cancel_work(*(call.id for call in calls), spares_running=bool(calls[0].key_use))
            await ledger.forget_results(*(c.id for c in calls if c.may_be_forgotten and c is not self._next))
            self._calls.clear()
            self._next, self._end = None, UsageError("The client was closed, which cancelled the rest.")
        self._services.paused_maps.discard(self._cancel)


def _unless_error(call: Prepared | Exception) -> Prepared:
    if isinstance(call, Exception):
        raise call
    return call


def _is_ready(call: Prepared) -> bool:
    return isinstance(call, CallResult) or call.is_ready


def _size(call: Prepared) -> int:
    if isinstance(call, PendingWork) and isinstance(call.work, Call):
        return len(call.work.arguments) + len(to_json(call.work.context))
    return 0
