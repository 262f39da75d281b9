"""Handing records to a background thread, so that a call pays for one append and never for a collector."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

Record = TypeVar("Record")


class Outbox(Generic[Record]):
    def __init__(
        self, name: str, send: Callable[[list[Record]], bool], *, delay_seconds: float, capacity: int
    ) -> None:
        """`send` is given what has gathered after each delay, even nothing, and says if that went well."""
        self._name = name
        self._send = send
        self._delay_seconds = delay_seconds
        self._capacity = capacity
        self._lock = threading.Lock()
        self._records: list[Record] = []
        self._dropped = 0
        self._flushes: list[threading.Event] = []
        self._hurry = threading.Event()
        self._failing = False
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=f"toolcell-{name}", daemon=True)
        self._thread.start()

    def put(self, records: Sequence[Record]) -> None:
        """Take all of the records or, when full, none: half a job's spans would be orphans."""
        with self._lock:
            if len(self._records) < self._capacity:
                self._records += records
            else:
                self._dropped += len(records)

    def flush(self, timeout_seconds: float) -> None:
        """Wait until what was put has been sent. A collector that is known to be down is not waited for."""
        sent = threading.Event()
        with self._lock:
            if self._closed or self._failing:
                return
            self._flushes.append(sent)
        self._hurry.set()
        if not sent.wait(timeout_seconds):
            self._failing = True

    def close(self, timeout_seconds: float) -> None:
        with self._lock:
            self._closed = True
        self._hurry.set()
        self._thread.join(timeout_seconds)

    def _run(self) -> None:
        last = False
        while not last:
            self._hurry.wait(self._delay_seconds)
            self._hurry.clear()
            with self._lock:
                records, flushes, dropped, last = self._records, self._flushes, self._dropped, self._closed
                self._records, self._flushes, self._dropped = [], [], 0
            if dropped:
                log.warning("Dropped %d %s, as the collector does not keep up.", dropped, self._name)
            self._deliver(records)
            for flush in flushes:
                flush.set()

    def _deliver(self, records: list[Record]) -> None:
        try:
            failed = not self._send(records)
        except Exception as error:  # Exporters are plug-ins, and may raise anything.
            if not self._failing:
                log.warning("Cannot export %s: %s", self._name, error)
            failed = True
        if failed or records:
            self._failing = failed
