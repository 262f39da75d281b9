"""Keeps the time for which a tool waits on Redis or the store from counting against its timeout."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from toolcell_proto.wire.frames import SECONDS, Kind
from toolcell_proto.wire.layout import IMPORT_SECONDS
from toolcell_workers.countdown import Countdown

GRACE_SECONDS = 3
"""How long after a call's deadline the supervisor may take to report the timeout."""

MOST_EXTRA_SECONDS = 120  # The tool's other threads run on meanwhile, so there has to be an end.


class CallClock(Countdown):
    """How long the worker waits for an outcome. The supervisor keeps the timeout, and hears of pauses."""

    def __init__(self, timeout_seconds: float, send: Callable[[Kind, bytes], None]) -> None:
        super().__init__(IMPORT_SECONDS + timeout_seconds + GRACE_SECONDS)
        self._send = send
        self._lock = threading.Lock()
        self._pauses = 0
        self._paused_at = self._paused_seconds = self._extra_seconds = 0.0
        self._is_closed = False

    @property
    def is_overdrawn(self) -> bool:
        """Whether the tool was kept waiting for longer than could be made up to it."""
        return self._extra_seconds >= MOST_EXTRA_SECONDS

    def has_run_out(self) -> bool:
        return super().has_run_out() and self.seconds_left + self._extra_seconds < 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """From any number of threads. All the extra time is granted first, and the unused part taken back."""
        with self._lock:
            self._pauses += 1
            if self._pauses == 1:
                self._paused_at = time.monotonic()
                self._grant(MOST_EXTRA_SECONDS)
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                if not self._pauses:
                    self._paused_seconds += time.monotonic() - self._paused_at
                    self._grant(min(self._paused_seconds, MOST_EXTRA_SECONDS))

    def close(self) -> None:
        """Grant no more, since the sandbox's next call would get it."""
        with self._lock:
            self._is_closed = True

    def _grant(self, seconds: float) -> None:
        if not self._is_closed:
            self._extra_seconds = seconds
            with suppress(OSError):  # The call's thread notices that the sandbox is gone.
                self._send(Kind.EXTRA_TIME, SECONDS.pack(seconds))
