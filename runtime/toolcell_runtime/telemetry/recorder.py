"""A process's telemetry. The SDK is imported only once something collects, and then in the background."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from toolcell_proto.calls import Call, CallResult
from toolcell_proto.spans import Span, TraceContext
from toolcell_runtime.telemetry.conventions import JobSpans
from toolcell_runtime.telemetry.environment import Destination, captures_content, destinations

if TYPE_CHECKING:
    from toolcell_runtime.ledger.status import QueueStatus
    from toolcell_runtime.telemetry.metrics import Meters
    from toolcell_runtime.telemetry.traces import SpanSender

log = logging.getLogger(__name__)

PROBE_SECONDS = 1
CLOSE_SECONDS = 3


class Telemetry:
    def __init__(self, role: str) -> None:
        self.captures_content = captures_content()
        self._role = role
        self._senders: list[SpanSender] = []
        self._meters: list[Meters] = []
        self._queue_readers: list[Callable[[], Sequence[QueueStatus]]] = []
        self._collectors = destinations("traces")
        self._unconnected = [*self._collectors, *destinations("metrics")]
        self._connecting = threading.Lock()
        self._started = threading.Event()  # Waited for, so that a role's first spans are not lost.
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="toolcell-telemetry", daemon=True).start()

    @property
    def has_collector(self) -> bool:
        """Whether spans have anywhere to go. This may try a connection, so keep it off a call's path."""
        return any(destination.is_open() for destination in self._collectors)

    def samples(self, trace: TraceContext) -> bool:
        self._connect()
        return all(sender.is_sampled(trace) for sender in self._senders)

    def deliver(self, jobs: Sequence[JobSpans], *, is_repeat: bool = False) -> list[bool]:
        """Send now, and say of each job whether a collector took its spans."""
        answers = [sender.deliver(jobs, is_repeat=is_repeat) for sender in self._senders]
        return [any(taken[position] for taken in answers) for position in range(len(jobs))]

    def export(self, trace: TraceContext, spans: Iterable[Span]) -> None:
        self._started.wait()
        if self._senders:
            spans = list(spans)
            for sender in self._senders:
                sender.send(trace, spans)

    def record_call(self, call: Call, result: CallResult, seconds: float, warm: bool) -> None:
        self._started.wait()
        for meters in self._meters:
            meters.record_call(call, result, seconds, warm)

    def record_tokens(self, chat: Span) -> None:
        """Count the tokens of one model step, from its span."""
        self._started.wait()
        for meters in self._meters:
            meters.record_tokens(chat)

    def observe_queues(self, read: "Callable[[], Sequence[QueueStatus]]") -> None:
        """Have `read` called, from another thread, each time that metrics are collected."""
        self._queue_readers.append(read)

    def close(self) -> None:
        self._closed.set()
        with self._connecting:
            self._unconnected = []
        shutdowns = [sender.processor.shutdown for sender in self._senders]
        shutdowns += [meters.provider.shutdown for meters in self._meters if meters.destination.is_open()]
        _finish_within(CLOSE_SECONDS, shutdowns)

    def _watch(self) -> None:
        self._connect()
        self._started.set()
        while self._unconnected and not self._closed.wait(PROBE_SECONDS):
            self._connect()

    def _connect(self) -> None:
        """Set up the SDK for each collector that has appeared."""
        with self._connecting:
            for destination in [each for each in self._unconnected if each.is_open()]:
                self._unconnected.remove(destination)
                try:
                    self._set_up(destination)
                except Exception as error:  # Exporters are plug-ins, and may raise anything.
                    log.warning("Cannot export %s: %s", destination.signal, error)

    def _set_up(self, destination: Destination) -> None:
        if destination.signal == "traces":
            from toolcell_runtime.telemetry.traces import SpanSender

            self._senders.append(SpanSender(self._role, destination))
        else:
            from toolcell_runtime.telemetry.metrics import Meters

            self._meters.append(Meters(self._role, destination, self._read_queues))

    def _read_queues(self) -> "list[QueueStatus]":
        return [queue for read in self._queue_readers for queue in read()]


def _finish_within(seconds: float, actions: Iterable[Callable[[], object]]) -> None:
    """The SDK's shutdown can overrun its timeout, so each runs in a thread that is abandoned."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=action, daemon=True) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
