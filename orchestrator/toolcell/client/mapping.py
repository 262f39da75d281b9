"""Runs any number of calls through a sliding window, and gives their results in order."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import cast

from pydantic_core import to_json

from toolcell.client.pending import PendingWork
from toolcell.client.services import Services
from toolcell_proto.calls import Call, CallResult
from toolcell_proto.errors import BusyError, KeyClashError, QuotaError, UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.connection import BlockingConnection, run_now
from toolcell_runtime.ledger.intake import next_pause
from toolcell_runtime.ledger.script import MAX_BATCH

CALLS_AHEAD = 1000
_BYTES_AHEAD = 64 * MB  # Of arguments and contexts. A large result is read only when its turn comes.
_BATCH_BYTES = MB // 4
# A batch is this many times smaller than the backlog that it joins, so no slot waits while it is gathered.
_BATCH_SHARE = 8
_GATHER_SECONDS = 0.01  # The longest that a call waits for the input to give the rest of its batch.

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

    async def take_if_ready(self) -> Prepared | None:
        await asyncio.sleep(0)
        return None if self._queue.empty() else _unless_error(self._queue.get_nowait())

    def note_accepted(self) -> None:
        self._queue.task_done()

    def close(self) -> None:
        for task in filter(None, (self._reading, self._taking)):
            task.cancel()

    async def _read(self, calls: AsyncIterable[Prepared]) -> None:
        try:
            async for call in calls:
                await self._queue.put(call)
                if isinstance(call, PendingWork) and call.line:  # The input's next step must not overtake it.
                    await self._queue.join()
            await self._queue.put(StopAsyncIteration())
        except Exception as error:
            await self._queue.put(error)


class Window:
    def __init__(
        self,
        services: Services,
        calls: Iterator[Prepared] | AsyncIterable[Prepared],
        ahead: int,
        is_lazy: bool,
    ) -> None:
        """`is_lazy` says that reading the input may run the caller's code."""
        self._is_lazy = is_lazy
        self._services, self._ahead, self._pid = services, ahead, os.getpid()
        self._input = calls if isinstance(calls, Iterator) else _Prefetcher(calls)
        self._calls: deque[Prepared] = deque()
        self._bytes = 0
        self._unsent: deque[Prepared] = deque()
        """Taken from the input, and not yet accepted."""
        self._has_failed = False
        """One of those cannot be submitted, so neither are the rest."""
        self._end: Exception | None = None
        """What ended the input. It is raised after the results that came before it."""
        self._pause_seconds = 0.0

    async def results(self) -> AsyncGenerator[CallResult, None]:
        paused = self._services.paused_maps
        try:
            while self._calls or self._has_more:
                room = self._ahead - len(self._calls) if self._has_more else 0
                if self._bytes >= _BYTES_AHEAD and not self._unsent:
                    room = 0
                batch_size = max(1, min(len(self._calls) // _BATCH_SHARE, MAX_BATCH))
                earlier = len(self._calls)
                # Results that are ready go first, until there is room for a whole batch.
                if room >= batch_size or (room and not _is_ready(self._calls[0])):
                    await self._add(min(room, batch_size))
                # As many are given as were added, or they would fall behind a slow input.
                for _ in range(max(1, len(self._calls) - earlier)):
                    if not self._calls or (room and not _is_ready(self._calls[0])):
                        break
                    result = await self._take_first()
                    paused.add(self._cancel)
                    yield result
                    paused.discard(self._cancel)
            if self._end and not isinstance(self._end, StopAsyncIteration):
                raise self._end
        finally:
            if isinstance(self._input, _Prefetcher):
                self._input.close()
            await self._cancel()

    @property
    def _has_more(self) -> bool:
        return not self._has_failed and (not self._end or bool(self._unsent))

    async def _add(self, count: int) -> None:
        first = self._calls[0] if self._calls else None
        if not self._unsent:
            try:
                await self._gather(count, first)
            except Exception as error:
                self._end = self._end or error
        await self._submit()

    async def _submit(self) -> None:
        if len(self._unsent) > 1 and not (self._has_failed or self._pause_seconds):
            await self._submit_together()
        await self._submit_next()

    async def _gather(self, count: int, first: Prepared | None) -> None:
        source = self._input
        call = await source.take(first) if isinstance(source, _Prefetcher) else _take(source)
        if call is None:
            return
        most_bytes = min(self._bytes + _BATCH_BYTES, _BYTES_AHEAD)
        self._hold(call)
        if count == 1 or self._bytes >= most_bytes or not self._may_hold_back(call):
            return
        deadline = time.monotonic() + _GATHER_SECONDS
        with self._submitting_if_input_blocks():
            for _ in range(count - 1):
                call = await source.take_if_ready() if isinstance(source, _Prefetcher) else _take(source)
                if call is not None:
                    self._hold(call)
                if call is None or self._bytes >= most_bytes or time.monotonic() > deadline:
                    return

    def _may_hold_back(self, call: Prepared) -> bool:
        """A generator's next step may write to the call's workspace, or wait for the call's effect."""
        if not self._is_lazy:
            return True
        if isinstance(call, CallResult) or call.line:
            return False
        has_timer = isinstance(self._services.ledger.connection, BlockingConnection)
        return has_timer or isinstance(self._input, _Prefetcher)

    def _hold(self, call: Prepared) -> None:
        self._unsent.append(call)
        self._bytes += _size(call)

    @contextmanager
    def _submitting_if_input_blocks(self) -> Iterator[None]:
        """An iterator may wait for anything, even for the effect of a call that it has just given."""

        def submit() -> None:
            while self._unsent and not (self._has_failed or timer.finished.wait(self._pause_seconds)):
                run_now(self._submit())

        timer = threading.Timer(_GATHER_SECONDS, submit)
        timer.daemon = True
        if isinstance(self._services.ledger.connection, BlockingConnection):
            with suppress(RuntimeError):  # Python starts no thread once it has begun to exit.
                timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()

    async def _submit_together(self) -> None:
        calls = list(takewhile(_is_call, self._unsent.copy()))
        try:
            ids, failure = await PendingWork.offer(cast(list[PendingWork], calls)) if calls else ([], None)
        except Exception as error:
            self._fail(error)
            return
        for _ in ids:
            self._accept_next()
        if failure:
            self._fail(failure)

    async def _submit_next(self) -> None:
        if not self._unsent or self._has_failed:
            return
        call, first = self._unsent[0], self._calls[0] if self._calls else None
        try:
            if first is None:
                await self._services.delete_read_results()
            if isinstance(call, PendingWork):
                # Results that wait to be read may be what fills Redis, so they must not wait for room.
                await call.submit(waits_for_room=first is None)
        except Exception as error:
            if not (isinstance(error, BusyError | QuotaError) and first):
                self._fail(error)
                return
            self._pause_seconds = next_pause(self._pause_seconds)
            await self._services.delete_read_results()
            if isinstance(first, PendingWork):
                await first.wait(until=time.monotonic() + self._pause_seconds)
            return
        self._accept_next()

    def _fail(self, error: Exception) -> None:
        self._end, self._has_failed = error, True
        if isinstance(error, KeyClashError):  # None was accepted. Cancelling them could end another's calls.
            self._unsent.clear()

    def _accept_next(self) -> None:
        if isinstance(call := self._unsent[0], PendingWork):
            call.watch()
        self._calls.append(call)
        self._unsent.popleft()
        if isinstance(self._input, _Prefetcher):
            self._input.note_accepted()
        self._pause_seconds = 0

    async def _take_first(self) -> CallResult:
        if isinstance(first := self._calls[0], PendingWork):
            await first.wait()
        self._bytes -= _size(self._calls.popleft())
        if isinstance(first, CallResult):
            return first
        return CallResult.model_validate_json(await first.take_result(is_one_of_many=True))

    async def _cancel(self) -> None:
        ledger = self._services.ledger
        calls = [call for call in (*self._calls, *self._unsent) if isinstance(call, PendingWork)]
        if calls and os.getpid() == self._pid:  # A fork must not cancel its parent's.
            for call in calls:
                call.unwatch()
            # A running call with a key is left to finish, so that the same map can take its result later.
            await ledger.cancel_work(*(call.id for call in calls), spares_running=bool(calls[0].key_use))
            await ledger.forget_results(
                *(c.id for c in calls if c.may_be_forgotten and c not in self._unsent)
            )
            self._calls.clear()
            self._unsent.clear()
            self._end = UsageError("The client was closed, which cancelled the rest.")
        self._services.paused_maps.discard(self._cancel)
        await self._services.delete_read_results()


def _take(calls: Iterator[Prepared]) -> Prepared:
    if (call := next(calls, None)) is None:
        raise StopAsyncIteration  # StopIteration cannot pass through a coroutine.
    return call


def _unless_error(call: Prepared | Exception) -> Prepared:
    if isinstance(call, Exception):
        raise call
    return call


def _is_ready(call: Prepared) -> bool:
    return isinstance(call, CallResult) or call.is_ready


def _is_call(call: Prepared) -> bool:
    return isinstance(call, PendingWork) and isinstance(call.work, Call)


def _size(call: Prepared) -> int:
    if isinstance(call, PendingWork) and isinstance(call.work, Call):
        return len(call.work.arguments) + len(to_json(call.work.context))
    return 0
