"""A semaphore for threads that admits them in the order in which they came."""

import threading
from collections import deque


class FairSemaphore:
    """With `threading.Semaphore`, a busy thread can take its place back for ever while others wait."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: deque[threading.Lock] = deque()
        self._lock = threading.RLock()  # A finalizer can run, and use the ledger, at any point.

    def __enter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            gate = threading.Lock()
            gate.acquire()
            self._waiting.append(gate)
        try:
            gate.acquire()
        except BaseException:
            with self._lock:
                if gate in self._waiting:
                    self._waiting.remove(gate)
                else:  # It was interrupted just as it was given a place.
                    self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._free += 1

    async def __aenter__(self) -> None:
        """So that it can stand where asyncio's does. It blocks the thread all the same."""
        self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
