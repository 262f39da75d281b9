"""Work that lasts only as long as the request that asked for it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
from fastapi import HTTPException, Request

from toolcell.client.following import OnOutput
from toolcell.server.problems import describe_error
from toolcell.server.views import CallEvent, ProblemEvent, ResultEvent, ResultView
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import ToolcellError

T = TypeVar("T")


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Wait for the work, and cancel it if the caller hangs up. The request's body must have been read."""
    async with _running(work) as task, _running(_wait_for_disconnect(request)) as disconnect:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
    raise HTTPException(400, "The caller hung up.")


async def call_events(
    request: Request, call: Callable[[OnOutput], Coroutine[Any, Any, CallResult]]
) -> AsyncGenerator[CallEvent, None]:
    """What a call prints, then how it ended. Closing this cancels the call."""
    events = asyncio.Queue[CallEvent | None]()  # A call's prints are bounded, so this is too.
    async with _running(call(events.put_nowait)) as task:
        task.add_done_callback(lambda _: events.put_nowait(None))
        while event := await events.get():
            yield event
    try:
        yield ResultEvent(result=ResultView.of(task.result()))
    except ToolcellError as error:
        status, detail = describe_error(request, error)
        yield ProblemEvent(status=status, detail=detail)


@asynccontextmanager
async def _running(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """A separate task, because anyio would also cancel the awaits that clean up after a cancelled call."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        if task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
