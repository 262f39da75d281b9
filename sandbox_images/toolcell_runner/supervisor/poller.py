import select
import time
from collections.abc import Callable

Handler = Callable[[], bool]
"""Deals with a descriptor that is ready, and says whether to go on watching it."""

_STALL_SECONDS = 1  # A wait that ends this late means that the sandbox, or its machine, was paused.


class Poller:
    """Waits on descriptors. asyncio would cost more than the whole of a quick call."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Handler] = {}
        self._stalled_seconds = 0.0

    def now(self) -> float:
        """The clock that times a tool. It stands still while the sandbox does."""
        return time.monotonic() - self._stalled_seconds

    def add(self, descriptor: int, handler: Handler, events: int = select.POLLIN) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, events)

    def remove(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def poll(self, seconds: float) -> None:
        seconds, began = max(seconds, 0), time.monotonic()
        ready = self._poll.poll(seconds * 1000)
        if (late_seconds := time.monotonic() - began - seconds) > _STALL_SECONDS:
            self._stalled_seconds += late_seconds
        for descriptor, _ in ready:
            if not self._handlers[descriptor]():
                self.remove(descriptor)
