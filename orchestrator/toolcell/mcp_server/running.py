"""A call that is under way, and whose code may stop to ask the person behind the client."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
from mcp import types
from mcp.server import ServerRequestContext

from toolcell.client.following import OnApproval
from toolcell.mcp_server.approval import DENIED, seek_approval
from toolcell.mcp_server.progress import with_progress
from toolcell_proto.calls import CallResult
from toolcell_proto.events import ApprovalRequested


class RunningCall:
    """In the newer protocol a question ends the client's request, so one call may span several requests."""

    def __init__(self, run: Callable[[OnApproval], Coroutine[Any, Any, CallResult]]) -> None:
        self._question: tuple[ApprovalRequested, asyncio.Future[bool | str]] | None = None
        self._has_news = asyncio.Event()
        # A separate task, because anyio would also cancel the await that withdraws a cancelled call.
        self._task = asyncio.create_task(run(self._ask))
        self._task.add_done_callback(lambda _: self._has_news.set())

    async def follow(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> CallResult | types.InputRequiredResult:
        """Its result, or a question for the client to answer in a new request. An exception cancels it."""
        try:
            while not self._task.done():
                if not self._question:
                    await self._wait_for_news(context, params.name)
                    continue
                request, answer = self._question
                verdict = await seek_approval(context, params, request)
                if isinstance(verdict, types.InputRequiredResult):
                    return verdict
                if not answer.done():
                    self._question = None
                    answer.set_result(verdict is None or (verdict != DENIED and verdict))
        except BaseException:
            await self.cancel()
            raise
        return self._task.result()

    async def cancel(self) -> None:
        self._task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])

    async def _wait_for_news(self, context: ServerRequestContext[Any], name: str) -> None:
        self._has_news.clear()
        news = asyncio.create_task(self._has_news.wait())
        try:
            await with_progress(context, news, lambda: f"{name} is running")
        finally:
            news.cancel()

    async def _ask(self, request: ApprovalRequested) -> bool | str:
        answer: asyncio.Future[bool | str] = asyncio.get_running_loop().create_future()
        self._question = request, answer
        self._has_news.set()
        try:
            return await asyncio.wait_for(answer, (request.deadline or 0) - time.time())
        except TimeoutError:
            self._question = None
            return "Nobody answered in time."
