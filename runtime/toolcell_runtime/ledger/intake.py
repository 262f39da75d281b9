"""Waiting for room, when the ledger refuses a submission with BusyError.

Refused submitters of one kind form a line. Only the first tries again, so Redis's load does not grow with the
line, and they are accepted in order. Each tenant has lines of its own.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TypeVar
from weakref import WeakValueDictionary

from toolcell_proto.errors import BusyError
from toolcell_runtime.ledger.connection import BlockingConnection, Connection
from toolcell_runtime.ledger.semaphore import FairSemaphore

T = TypeVar("T")

OnBusy = Callable[[BusyError], object]

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.5


class _Line:
    def __init__(self, front: FairSemaphore | asyncio.Lock, refusal: str) -> None:
        self.front, self.refusal = front, refusal
        self.members: set[object] = set()


_lines: WeakValueDictionary[object, _Line] = WeakValueDictionary()


async def admit(
    connection: Connection, name: tuple[str, str], submit: Callable[[], Awaitable[T]], on_busy: OnBusy | None
) -> T:
    """Submit until it is accepted. `on_busy` hears of each refusal. Without it, the first is raised."""
    is_blocking = isinstance(connection, BlockingConnection)
    place = connection, os.getpid() if is_blocking else asyncio.get_running_loop(), name
    line, pause_seconds = _lines.get(place), 0.0
    if not (line and line.members):
        try:
            return await submit()
        except BusyError as error:
            if not on_busy:
                raise
            front = FairSemaphore(1) if is_blocking else asyncio.Lock()
            line = _lines.setdefault(place, _Line(front, str(error)))
    elif not on_busy:
        raise BusyError(line.refusal)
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
