"""Runs the functions of a client's jobs as they are requested, whichever job the caller is waiting for.

A call is claimed in the ledger before its function runs, and only one claim ever succeeds. Watching the
call's result keeps the claim alive. If this process dies, it lapses and the call ends as `outcome_unknown`.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from copy import deepcopy
from functools import cache, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from toolcell.client.caller_tools import THREAD_NAME, CallerTool
from toolcell.client.services import Services
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import BusyError, NotFoundError, ToolcellError, UnavailableError
from toolcell_proto.events import ToolRequested
from toolcell_proto.jobs import job_id_of
from toolcell_runner.authoring import ToolContext
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import AsyncConnection, Connection
from toolcell_runtime.ledger.mailbox import Outcome, Watch

log = logging.getLogger(__name__)

MAX_PARALLEL_CALLS = 32  # Of one tool, in one client.

_RETRY_SECONDS = 1
_QUIET_SECONDS = 1

K = TypeVar("K")
T = TypeVar("T")
Functions = Mapping[str, CallerTool]


class _Answerer:
    """All its methods run on one event loop."""

    def __init__(self, connection: AsyncConnection) -> None:
        self.connection = connection
        self._watchers: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._places: WeakKeyDictionary[CallerTool, asyncio.Semaphore] = WeakKeyDictionary()
        self._asked: set[tuple[str, int]] = set()
        """Watchers that must look once more before they end, since their job may have been retried."""
        self._is_closing = False

    def serve(self, ledger: LedgerClient, job_id: str, functions: Functions) -> None:
        if not self._is_closing:
            self._asked.add((job_id, id(functions)))
            _start_once(
                self._watchers, (job_id, id(functions)), partial(self._watch, ledger, job_id, functions)
            )

    async def close(self) -> None:
        """Functions that have begun give their answers first. Other calls are left for another process."""
        self._is_closing = True
        for task in self._watchers.values():
            task.cancel()
        if self._calls and (await asyncio.wait(self._calls.values(), timeout=_QUIET_SECONDS))[1]:
            log.warning(
                "Closing waits for the caller's functions that have begun: %s.", ", ".join(self._calls)
            )
        await asyncio.gather(*self._watchers.values(), *self._calls.values(), return_exceptions=True)
        await self.connection.close()

    async def _watch(self, ledger: LedgerClient, job_id: str, functions: Functions) -> None:
        seen, taken, context = 0, set[str](), None
        while True:
            self._asked.discard(name := (job_id, id(functions)))
            try:
                outcome = await ledger.wait_for(Watch("request", ledger.tenant, job_id, seen))
                if outcome is Outcome.OVER and name not in self._asked:
                    return
                state = await ledger.read_job(job_id)
                context = (await ledger.read_spec(job_id)).context if context is None else context
            except NotFoundError:
                return
            except UnavailableError as error:
                log.warning("The functions of job %s have to wait. %s", job_id, error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for request in state.requests:
                if request.call_id not in taken and (tool := functions.get(request.full_name)):
                    _start_once(
                        self._calls, request.call_id, partial(self._answer, ledger, tool, request, context)
                    )
            seen, taken = state.request_count, {request.call_id for request in state.requests}

    async def _answer(
        self, ledger: LedgerClient, tool: CallerTool, request: ToolRequested, values: Mapping[str, Any]
    ) -> None:
        id = request.call_id
        context = ToolContext(job_id=job_id_of(id), call_id=id, idempotency_key=id, context=deepcopy(values))
        try:
            async with self._places.setdefault(tool, asyncio.Semaphore(MAX_PARALLEL_CALLS)):
                if self._is_closing or not await self._persist(partial(ledger.claim_work, id)):
                    return
                ending = self._persist(lambda: ledger.wait_for(Watch("result", ledger.tenant, id)))
                result = await _unless_ended(ending, tool.run(request.arguments, context))
            if result:
                await self._persist(partial(ledger.answer_work, id, result))
        except ToolcellError as error:
            log.error("The call %s of %s could not be answered. %s", id, request.name, error)

    async def _persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Through any outage, until the client closes. Nothing else would take the call up again."""
        while True:
            try:
                return await attempt()
            except BusyError:  # A large result waits for room in Redis.
                pass
            except UnavailableError as error:
                if self._is_closing:
                    raise
                log.warning("A call of the caller's tools has to wait. %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _unless_ended(
    ending: Coroutine[Any, Any, object], run: Coroutine[Any, Any, CallResult]
) -> CallResult | None:
    """None if the call ends first, as when its job is cancelled. A thread is then left to itself."""
    ended, running = asyncio.create_task(ending), asyncio.create_task(run)
    try:
        await asyncio.wait([ended, running], return_when=asyncio.FIRST_COMPLETED)
        return await running if running.done() or ended.exception() else None
    finally:
        ended.cancel()
        running.cancel()


def _start_once(
    tasks: dict[K, asyncio.Task[None]], name: K, work: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    if name not in tasks:
        tasks[name] = asyncio.create_task(work())
        tasks[name].add_done_callback(lambda _: tasks.pop(name))


_answerers: WeakKeyDictionary[Connection, dict[asyncio.AbstractEventLoop, _Answerer]] = WeakKeyDictionary()
_starting = threading.Lock()


def serve(services: Services, job_id: str, functions: Functions) -> None:
    """From now until the job ends or the client closes. Asking again changes nothing."""
    connection = services.ledger.connection
    with _starting:
        loop = (
            asyncio.get_running_loop() if isinstance(connection, AsyncConnection) else _own_loop(os.getpid())
        )
        by_loop = {each: it for each, it in _answerers.get(connection, {}).items() if not each.is_closed()}
        answerer = by_loop.get(loop) or _Answerer(AsyncConnection(connection.url))
        _answerers[connection] = by_loop | {loop: answerer}
    ledger = services.with_ledger(answerer.connection, services.ledger.tenant).ledger
    loop.call_soon_threadsafe(answerer.serve, ledger, job_id, functions)


async def stop_serving(connection: Connection) -> None:
    if not (by_loop := _answerers.pop(connection, None)):
        return
    if isinstance(connection, AsyncConnection):
        if answerer := by_loop.get(asyncio.get_running_loop()):
            await answerer.close()
    elif answerer := by_loop.get(loop := _own_loop(os.getpid())):
        closing = asyncio.run_coroutine_threadsafe(answerer.close(), loop)
        if threading.current_thread().name != THREAD_NAME:  # A function would wait for itself.
            closing.result()


@cache
def _own_loop(pid: int) -> asyncio.AbstractEventLoop:
    """For blocking clients. All share it, so what an async function binds to its loop stays usable."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=THREAD_NAME, daemon=True).start()
    return loop
