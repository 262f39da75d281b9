"""A process's telemetry. The SDK is imported only once something collects, and then in the background."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from toolcell_proto.calls import Call, CallResult
from toolcell_proto.jobs import Usage
from toolcell_proto.spans import Span, TraceContext
from toolcell_proto.telemetry import environment
from toolcell_proto.telemetry.measurements import CallMeasurement, Measurement, TokenMeasurement
from toolcell_proto.telemetry.outbox import Outbox

if TYPE_CHECKING:
    from toolcell_proto.ledger.status import QueueStatus
    from toolcell_proto.telemetry.metrics import Meters
    from toolcell_proto.telemetry.traces import SpanSender

FLUSH_SECONDS = 5
CLOSE_SECONDS = 3
CAPACITY = 100_000


class Telemetry:
    def __init__(self, role: str) -> None:
        self.captures_content = environment.captures_content()
        self._destinations = environment.destinations("traces")
        self._spans = [_span_outbox(role, to) for to in self._destinations]
        self._queue_readers: list[Callable[[], Sequence[QueueStatus]]] = []
        self._meterings = [
            _Metering(role, to, self._read_queues) for to in environment.destinations("metrics")
        ]

    @property
    def collects(self) -> bool:
        """Whether spans would go anywhere now. This may try a connection, so a call should not ask."""
        return any(destination.is_open() for destination in self._destinations)

    def export(self, trace: TraceContext, spans: Iterable[Span]) -> None:
        if self._spans:
            placed = [(trace, span) for span in spans]
            for outbox in self._spans:
                outbox.put(placed)

    def record_call(self, call: Call, result: CallResult, seconds: float, warm: bool) -> None:
        outcome = result.error.kind.value if result.error else "ok"
        self._record(CallMeasurement(call.tenant, call.tool.name, outcome, seconds, warm))

    def record_tokens(self, model: str, usage: Usage) -> None:
        """Count the tokens of one model step."""
        self._record(TokenMeasurement(model, usage.input_tokens, usage.output_tokens))

    def observe_queues(self, read: "Callable[[], Sequence[QueueStatus]]") -> None:
        """Have `read` called, from another thread, each time that metrics are collected."""
        self._queue_readers.append(read)

    def flush(self) -> None:
        """Wait, for a few seconds at most, until the spans exported so far have left the process."""
        for outbox in self._spans:
            outbox.flush(FLUSH_SECONDS)

    def close(self) -> None:
        for outbox in self._spans:
            outbox.close(CLOSE_SECONDS)
        for metering in self._meterings:
            metering.close()

    def _record(self, measurement: Measurement) -> None:
        for metering in self._meterings:
            metering.outbox.put((measurement,))

    def _read_queues(self) -> "list[QueueStatus]":
        return [queue for read in self._queue_readers for queue in read()]


def _span_outbox(role: str, destination: environment.Destination) -> Outbox[tuple[TraceContext, Span]]:
    sender: SpanSender | None = None

    def send(spans: list[tuple[TraceContext, Span]]) -> bool:
        nonlocal sender
        if not spans or not destination.is_open():
            return True
        if sender is None:
            from toolcell_proto.telemetry import traces

            sender = traces.SpanSender(role, destination)
        return sender.send(spans)

    return Outbox(
        "spans",
        send,
        delay_seconds=environment.positive_integer("OTEL_BSP_SCHEDULE_DELAY", 1000) / 1000,
        capacity=environment.positive_integer("OTEL_BSP_MAX_QUEUE_SIZE", CAPACITY),
    )


class _Metering:
    """Feeds measurements to the SDK from the moment that a collector is seen, and exports at intervals."""

    def __init__(
        self, role: str, destination: environment.Destination, read_queues: "Callable[[], list[QueueStatus]]"
    ) -> None:
        self._role = role
        self._destination = destination
        self._read_queues = read_queues
        self._meters: Meters | None = None
        self._interval_seconds = environment.positive_integer("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000
        self._due = 0.0
        self.outbox = Outbox(
            "measurements", self._send, delay_seconds=min(self._interval_seconds, 1), capacity=CAPACITY
        )

    def close(self) -> None:
        self._due = self._interval_seconds = 0
        self.outbox.close(CLOSE_SECONDS)

    def _send(self, measurements: list[Measurement]) -> bool:
        due = time.monotonic() >= self._due
        if due:
            self._due = time.monotonic() + self._interval_seconds
        if self._meters is None and (due or measurements) and self._destination.is_open():
            from toolcell_proto.telemetry import metrics

            self._meters = metrics.Meters(self._role, self._destination, self._read_queues)
        if self._meters:
            self._meters.record(measurements)
            if due and self._destination.is_open():
                self._meters.export()
        return True
