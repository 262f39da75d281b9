"""Waiting for room, when the ledger refuses a submission with BusyError.

Refused submitters of one kind form a line. Only the first tries again, so Redis's load does not grow with the
line, and they are accepted in order. Each tenant has lines of its own.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext
from typing import TypeVar
from weakref import WeakValueDictionary

from toolcell_proto.errors import BusyError
from toolcell_runtime.ledger.connection import MAX_EXCHANGES, BlockingConnection, Connection
from toolcell_runtime.ledger.semaphore import FairSemaphore

T = TypeVar("T")

OnBusy = Callable[[BusyError], object]

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5


class _Line:
    def __init__(self, is_blocking: bool) -> None:
        # Gathered tasks try a few at a time, or thousands would be on their way before the first refusal.
        self.entrance = nullcontext() if is_blocking else asyncio.Semaphore(MAX_EXCHANGES)
        self.front = FairSemaphore(1) if is_blocking else asyncio.Lock()
        self.members: set[object] = set()
        self.refusal = ""


_lines: WeakValueDictionary[object, _Line] = WeakValueDictionary()


async def admit(
    connection: Connection, name: tuple[str, str], submit: Callable[[], Awaitable[T]], on_busy: OnBusy | None
) -> T:
    """Submit until it is accepted. `on_busy` hears of each refusal. Without it, the first is raised."""
    is_blocking = isinstance(connection, BlockingConnection)
    place = connection, os.getpid() if is_blocking else asyncio.get_running_loop(), name
    line, pause_seconds = _lines.get(place), 0.0
    if not on_busy:
        if line and line.members:
            raise BusyError(line.refusal)
        return await submit()
    line = line or _lines.setdefault(place, _Line(is_blocking))
    async with line.entrance:
        try:
            if not line.members:
                return await submit()
        except BusyError as error:
            line.refusal = str(error)
    async with AsyncExitStack() as held:
        line.members.add(held)
        held.callback(line.members.discard, held)
        if isinstance(line.front, FairSemaphore):
            held.enter_context(line.front)
        else:
            await held.enter_async_context(line.front)
        while True:
            try:
                return await submit()
            except BusyError as error:
                line.refusal = str(error)
                on_busy(error)
            pause_seconds = next_pause(pause_seconds)
            await connection.sleep(pause_seconds)


def next_pause(last_seconds: float) -> float:
    return min(2 * last_seconds or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
