"""From our spans to an OpenTelemetry exporter.

The SDK's tracer picks ids and times itself, whereas ours are settled before a span is exported, often in
another process. So finished spans are built directly, which also costs less.
"""

import logging
from collections.abc import Iterator, Sequence

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from toolcell_proto.limits import MB
from toolcell_proto.spans import Span, SpanName, TraceContext
from toolcell_runtime.telemetry.conventions import JobSpans
from toolcell_runtime.telemetry.environment import Destination, positive_integer
from toolcell_runtime.telemetry.resource import role_resource, shared_resource

log = logging.getLogger(__name__)

_BATCH_BYTES = 2 * MB  # By default a collector takes 4 MB in a request over gRPC, and 20 MB over HTTP.
_SPAN_OVERHEAD_BYTES = 200  # Its ids, times and status.
_SCOPE = InstrumentationScope("toolcell")
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_NO_STATUS = Status()
_OUTGOING = (SpanName.CHAT, SpanName.CONNECT)


class SpanSender(SpanExporter):
    """Sends spans, through a batch processor or at once, in requests of a size that collectors take."""

    def __init__(self, role: str, destination: Destination) -> None:
        self.destination = destination
        self._exporter: SpanExporter = destination.load()
        self._resource = role_resource(role)
        self._job_resources = [shared_resource(name) for name in ("orchestrator", "worker")]
        self._sampler = TracerProvider(resource=self._resource, shutdown_on_exit=False).sampler
        self._max_length = SpanLimits().max_span_attribute_length
        # A burst of calls can make more spans than the SDK's default queue holds.
        capacity = positive_integer("OTEL_BSP_MAX_QUEUE_SIZE", 100_000)
        self.processor = BatchSpanProcessor(
            self,
            max_queue_size=capacity,
            schedule_delay_millis=positive_integer("OTEL_BSP_SCHEDULE_DELAY", 1000),
            max_export_batch_size=min(capacity, positive_integer("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)),
        )

    def send(self, trace: TraceContext, spans: Sequence[Span]) -> None:
        if self.is_sampled(trace):
            for span in spans:
                self.processor.on_end(self._convert(trace, span, self._resource))

    def deliver(self, jobs: Sequence[JobSpans], *, is_repeat: bool) -> list[bool]:
        """In a repeat, one of a job's requests is enough, since the collector may never take the others."""
        converted = [
            [
                self._convert(job.trace, span, resource)
                for spans, resource in zip((job.own, job.workers), self._job_resources, strict=True)
                for span in spans
            ]
            for job in jobs
        ]
        taken: set[int] = set()
        for resource in self._job_resources:  # Zipkin's exporter gives a whole request one service.
            for batch in _batches(
                [span for spans in converted for span in spans if span.resource is resource]
            ):
                if batch and self.destination.is_open() and self._export_batch(batch):
                    taken.update(map(id, batch))
        return [(any if is_repeat else all)(id(span) in taken for span in spans) for spans in converted]

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """The processor counts spans and not bytes, so its batch may take several requests."""
        taken = [self._export_batch(batch) for batch in _batches(spans)]
        return SpanExportResult.SUCCESS if all(taken) else SpanExportResult.FAILURE

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _export_batch(self, batch: Sequence[ReadableSpan]) -> bool:
        try:
            return not self.destination.is_open() or self._exporter.export(batch) is SpanExportResult.SUCCESS
        except Exception as error:  # Exporters are plug-ins, and may raise anything.
            log.warning("Cannot export %d spans: %s", len(batch), error)
            return False

    def is_sampled(self, trace: TraceContext) -> bool:
        """Decided from the trace's id and the caller's choice alone, so that every process agrees."""
        trace_id = int(trace.trace_id, 16)
        parent = None
        if trace.sampled is not None:
            caller = SpanContext(trace_id, int(trace.span_id, 16), True, TraceFlags(trace.sampled))
            parent = set_span_in_context(NonRecordingSpan(caller))
        return self._sampler.should_sample(parent, trace_id, "").decision is Decision.RECORD_AND_SAMPLE

    def _convert(self, trace: TraceContext, span: Span, resource: Resource) -> ReadableSpan:
        trace_id = int(trace.trace_id, 16)
        attributes = span.attributes | {"error.type": span.error} if span.error else span.attributes
        if self._max_length is not None:
            attributes = {
                key: value[: self._max_length] if isinstance(value, str) else value
                for key, value in attributes.items()
            }
        return ReadableSpan(
            name=span.name,
            context=SpanContext(trace_id, int(span.id, 16), False, _SAMPLED),
            parent=SpanContext(trace_id, int(span.parent_id, 16), False, _SAMPLED)
            if span.parent_id
            else None,
            resource=resource,
            attributes=attributes,
            kind=SpanKind.CLIENT if span.name.partition(" ")[0] in _OUTGOING else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, span.error) if span.error else _NO_STATUS,
            start_time=span.start_ns,
            end_time=span.end_ns,
            instrumentation_scope=_SCOPE,
        )


def _batches(spans: Sequence[ReadableSpan]) -> Iterator[list[ReadableSpan]]:
    batch: list[ReadableSpan] = []
    batch_bytes = 0
    for span in spans:
        texts = (span.name, *(f"{key}={value!s}" for key, value in (span.attributes or {}).items()))
        size = _SPAN_OVERHEAD_BYTES + sum(len(text.encode(errors="replace")) for text in texts)
        if batch and batch_bytes + size > _BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(span)
        batch_bytes += size
    yield batch
