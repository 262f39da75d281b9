"""Tells a client that its request is still being worked on. Many give up on one that stays silent."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from mcp.server import ServerRequestContext

T = TypeVar("T")

_GAP_SECONDS = 2


async def with_progress(
    context: ServerRequestContext[Any], work: asyncio.Future[T], describe: Callable[[], str]
) -> T:
    """The work's result. Only a client that asked for progress gets any. Cancelling leaves `work` running."""
    for seconds in count(_GAP_SECONDS, _GAP_SECONDS):
        await asyncio.wait([work], timeout=_GAP_SECONDS)
        if work.done():
            break
        await context.session.report_progress(seconds, message=describe())
    return work.result()
