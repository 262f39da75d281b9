"""Decides when to ask Docker what an idle sandbox holds. No call waits for the answer."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from toolcell_workers.sandbox.sandbox import Sandbox

_SETTLING_SECONDS = 0.3  # After a call, the next child executes the tool file.
_LEAST_SECONDS = 1
_ACTIVE_SECONDS = 2
_MOST_SECONDS = 30
_MOST_AT_ONCE = 32  # Older engines take up to a second to answer.


class Idle(NamedTuple):
    sandbox: Sandbox
    since: float
    is_active: bool = False
    """It has processes or threads in the background, which may grow at any time."""


class Meter:
    def __init__(self, measure: Callable[[Sandbox], None]) -> None:
        self._take_measurement = measure
        self._measured_at: WeakKeyDictionary[Sandbox, float] = WeakKeyDictionary()
        self._under_way: set[Sandbox] = set()

    def measure_due(self, all_idle: Iterable[Idle]) -> None:
        now = time.monotonic()
        due = [each.sandbox for each in all_idle if self._is_due(each, now)]
        due.sort(key=lambda sandbox: self._measured_at.get(sandbox, 0))
        for sandbox in due[: _MOST_AT_ONCE - len(self._under_way)]:
            self._measured_at[sandbox] = now
            self._under_way.add(sandbox)
            threading.Thread(target=self._measure, args=[sandbox], name="sandbox meter", daemon=True).start()

    def _is_due(self, idle: Idle, now: float) -> bool:
        """Soon after each use, and then less often the longer it has been idle."""
        if idle.sandbox in self._under_way:
            return False
        if (measured_at := self._measured_at.get(idle.sandbox)) is None:
            return True
        seconds = _MOST_SECONDS
        if now - idle.since >= _SETTLING_SECONDS:
            seconds = _ACTIVE_SECONDS if idle.is_active else _MOST_SECONDS
            seconds = min(seconds, max(_LEAST_SECONDS, round(measured_at - idle.since)))
        return now - measured_at >= seconds

    def _measure(self, sandbox: Sandbox) -> None:
        try:
            self._take_measurement(sandbox)
        finally:
            self._under_way.discard(sandbox)
