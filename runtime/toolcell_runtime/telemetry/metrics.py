"""The metrics: queues, calls, sandboxes, tokens and cost."""

import logging
from collections.abc import Callable, Iterable, Sequence

from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExporter, MetricReader, PeriodicExportingMetricReader

from toolcell_proto.calls import Call, CallResult
from toolcell_proto.spans import Span
from toolcell_runtime.ledger.status import QueueStatus
from toolcell_runtime.telemetry.environment import Destination, positive_integer
from toolcell_runtime.telemetry.resource import role_resource
from toolcell_runtime.telemetry.usage import COST, TOKEN_PARTS

# A warm call takes milliseconds, and the SDK's own buckets begin at five seconds.
SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
TOKEN_BUCKETS = tuple(4**power for power in range(14))
_TOKEN_ATTRIBUTES = (
    "gen_ai.operation.name",
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.response.model",
)


class Meters:
    def __init__(
        self, role: str, destination: Destination, read_queues: Callable[[], Sequence[QueueStatus]]
    ) -> None:
        self.destination = destination
        reader: MetricExporter | MetricReader = destination.load()
        if isinstance(reader, MetricExporter):  # Otherwise it is scraped, as Prometheus's is.
            if destination.default_port:  # No endpoint was named. It is often Jaeger, which refuses metrics.
                logging.getLogger(type(reader).__module__).disabled = True
            reader = PeriodicExportingMetricReader(
                reader, positive_integer("OTEL_METRIC_EXPORT_INTERVAL", 60_000)
            )
        self.provider = MeterProvider([reader], role_resource(role), shutdown_on_exit=False)
        meter = self.provider.get_meter("toolcell")

        def observe(value: Callable[[QueueStatus], float]) -> Iterable[Observation]:
            return [Observation(value(queue), {"toolcell.queue": queue.name}) for queue in read_queues()]

        meter.create_observable_gauge(
            "toolcell.queue.depth",
            [lambda _: observe(lambda queue: queue.depth)],
            unit="{task}",
            description="Work that waits for a free slot.",
        )
        meter.create_observable_gauge(
            "toolcell.queue.age",
            [lambda _: observe(lambda queue: queue.oldest_seconds)],
            unit="s",
            description="How long the oldest of that work has waited.",
        )
        self._duration = meter.create_histogram(
            "toolcell.call.duration",
            unit="s",
            description="The time of an attempt on its worker.",
            explicit_bucket_boundaries_advisory=SECONDS_BUCKETS,
        )
        self._sandboxes = meter.create_counter(
            "toolcell.sandbox.uses",
            unit="{attempt}",
            description="Attempts, by whether they met a warm sandbox.",
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            description="Tokens used by a model step.",
            explicit_bucket_boundaries_advisory=TOKEN_BUCKETS,
        )
        # Not more types in that histogram, whose sum would then count these twice.
        self._token_parts = meter.create_counter(
            "toolcell.model.tokens",
            unit="{token}",
            description="Input tokens read from a cache, and output tokens spent on thinking.",
        )
        self._cost = meter.create_counter(
            "toolcell.model.cost", unit="{USD}", description="The cost of requests whose price is known."
        )

    def record_call(self, call: Call, result: CallResult, seconds: float, warm: bool) -> None:
        outcome = result.error.kind.value if result.error else "ok"
        tool = {"toolcell.tenant": call.tenant, "gen_ai.tool.name": call.tool.name}
        self._duration.record(seconds, tool | {"toolcell.outcome": outcome})
        self._sandboxes.add(1, {"toolcell.warm": warm})

    def record_tokens(self, chat: Span) -> None:
        step = {name: chat.attributes[name] for name in _TOKEN_ATTRIBUTES if name in chat.attributes}
        for kind in ("input", "output"):
            # Zero means that the provider gave no count, which the conventions say not to report.
            if isinstance(count := chat.attributes.get(f"gen_ai.usage.{kind}_tokens"), int) and count > 0:
                self._tokens.record(count, step | {"gen_ai.token.type": kind})
        for kind, attribute in TOKEN_PARTS.items():
            if isinstance(count := chat.attributes.get(attribute), int):
                self._token_parts.add(count, step | {"gen_ai.token.type": kind})
        if isinstance(cost := chat.attributes.get(COST), float):
            self._cost.add(cost, step)
