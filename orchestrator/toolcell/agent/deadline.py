"""The `timeout` of a run, which counts from before its job is submitted."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from toolcell.client.blocking import Client
from toolcell_proto.errors import UsageError


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"A timeout is a number of seconds above 0, not {timeout!r:.80}.")
        self._timeout = math.inf if timeout is None else timeout
        self._start = time.monotonic()

    @property
    def seconds_left(self) -> float:
        return self._start + self._timeout - time.monotonic()

    def missed(self, outcome: str, activity: str) -> TimeoutError:
        return TimeoutError(f"{outcome} at its timeout of {self._timeout:g} s. It was {activity}.")

    @contextmanager
    def timer(self, action: Callable[[], None]) -> Iterator[None]:
        """Call `action` if the deadline comes during this block.

        It has a thread of its own, since the caller's may be held up, as by an `on_approval` that waits.
        """
        timer = threading.Timer(seconds := self.seconds_left, action)
        timer.daemon = True
        if seconds <= 0:
            action()
        elif seconds < threading.TIMEOUT_MAX:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def while_submitting(self, client: Client) -> Iterator[Client]:
        """The same client, except that in this block its waits for a load or for room end at the deadline."""
        services, is_submitting = client.inner.services, True

        def on_waiting(reason: str) -> None:
            if is_submitting and self.seconds_left < 0:
                raise self.missed("No job had been submitted", reason or "loading its tools")
            if services.on_waiting:
                services.on_waiting(reason)

        try:
            yield client if self._timeout == math.inf else Client.over(services.telling(on_waiting))
        finally:
            is_submitting = False
