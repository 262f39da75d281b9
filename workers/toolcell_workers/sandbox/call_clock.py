"""Keeps the time for which a tool waits on Redis, the store or a person from counting against its timeout."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from toolcell_proto.wire.frames import SECONDS, Kind
from toolcell_proto.wire.layout import IMPORT_SECONDS
from toolcell_workers.countdown import Countdown

GRACE_SECONDS = 3
"""How long after a call's deadline the supervisor may take to report the timeout."""

MOST_EXTRA_SECONDS = 120  # Bounded, because the tool's other threads keep running during a wait.


class Allowance:
    """The most that one kind of wait may add to a call's timeout. Waits that overlap count once."""

    def __init__(self, most_seconds: float) -> None:
        self._most_seconds = most_seconds
        self._waits = 0
        self._began_at = self._used_seconds = 0.0

    @property
    def seconds_left(self) -> float:
        current_seconds = time.monotonic() - self._began_at if self._waits else 0
        return self._most_seconds - self._used_seconds - current_seconds

    @property
    def extra_seconds(self) -> float:
        """All of it is granted during a wait, and the unused part is taken back afterwards."""
        return self._most_seconds if self._waits else min(self._used_seconds, self._most_seconds)

    def begin_wait(self) -> None:
        if not self._waits:
            self._began_at = time.monotonic()
        self._waits += 1

    def end_wait(self) -> None:
        self._waits -= 1
        if not self._waits:
            self._used_seconds += time.monotonic() - self._began_at


class CallClock(Countdown):
    """How long the worker waits for an outcome. The supervisor keeps the timeout, and hears of pauses."""

    def __init__(self, timeout_seconds: float, send: Callable[[Kind, bytes], None]) -> None:
        super().__init__(IMPORT_SECONDS + timeout_seconds + GRACE_SECONDS)
        self._send = send
        self._lock = threading.Lock()
        self._for_outages = Allowance(MOST_EXTRA_SECONDS)
        self._allowances = {self._for_outages}
        self._extra_seconds = 0.0
        self._is_closed = False

    @property
    def is_overdrawn(self) -> bool:
        """Whether the tool waited for Redis or the store for longer than its timeout can be extended."""
        return self._for_outages.extra_seconds >= MOST_EXTRA_SECONDS

    def has_run_out(self) -> bool:
        return super().has_run_out() and self.seconds_left + self._extra_seconds < 0

    @contextmanager
    def paused(self, allowance: Allowance | None = None) -> Iterator[None]:
        """From any number of threads. With no allowance, the wait is for Redis or the store."""
        allowance = allowance or self._for_outages
        with self._lock:
            self._allowances.add(allowance)
            allowance.begin_wait()
            self._grant()
        try:
            yield
        finally:
            with self._lock:
                allowance.end_wait()
                self._grant()

    def close(self) -> None:
        """Grant no more, since the sandbox's next call would get it."""
        with self._lock:
            self._is_closed = True

    def _grant(self) -> None:
        seconds = sum(each.extra_seconds for each in self._allowances)
        if not self._is_closed and seconds != self._extra_seconds:
            self._extra_seconds = seconds
            with suppress(OSError):  # The call's thread notices that the sandbox is gone.
                self._send(Kind.EXTRA_TIME, SECONDS.pack(seconds))
