"""A step's requests to its model: the rate limit, the streamed events, the usage and the span."""

import time
from collections.abc import Callable
from typing import NamedTuple

from toolcell.loop.chat_span import chat_span
from toolcell.loop.rules import requests_per_minute
from toolcell.loop.streaming import Deduplicator
from toolcell.loop.turn import Turn
from toolcell.models.direct import Exchange
from toolcell.models.exchange import ChatRequest, Fault, Reply
from toolcell.models.history import History
from toolcell_proto.events import Event
from toolcell_proto.jobs import Usage
from toolcell_proto.spans import Span, TraceContext
from toolcell_runtime.ledger.step_lease import StepLease
from toolcell_runtime.settings import Settings
from toolcell_runtime.telemetry import Telemetry

_REPORT_SECONDS = 1  # Gemini gives a new count with each chunk.


class Asked(NamedTuple):
    outcome: Reply | Fault
    span: Span
    last_deltas: list[Event]
    """Not emitted yet, so that the step's commit can carry them."""


class Asker:
    def __init__(
        self, lease: StepLease, turn: Turn, trace: TraceContext, settings: Settings, telemetry: Telemetry
    ) -> None:
        self._lease = lease
        self._turn = turn
        self._trace = trace
        self._settings = settings
        self._telemetry = telemetry

    def ask(self, request: ChatRequest, history: History, *, is_shown: bool) -> Asked | None:
        """With `is_shown`, the reply's text is streamed to the job's watchers.

        Returns None if the step is over: it must wait for a rate limit, or its lease is lost.
        """
        limit = requests_per_minute(request.model.name, self._settings.rate_limits)
        if not self._lease.begin_request(self._turn.next_step, limit):
            return None
        start_ns = time.time_ns()
        exchange = Exchange(request, history)
        shown = Deduplicator(self._turn.next_step, self._turn.shown) if is_shown else None
        last_deltas = self._stream(exchange, shown)
        if stopped := self._lease.stopped.is_set():
            outcome: Reply | Fault = Fault("cancelled", "", usage=exchange.usage_so_far())
        else:
            outcome = exchange.outcome()
        content = exchange.content() if self._telemetry.captures_content else {}
        span = chat_span(self._trace, request, outcome, start_ns, content, repeated=self._lease.lost > 0)
        if outcome.usage.requests:
            self._telemetry.record_tokens(span)
        return None if stopped else Asked(outcome, span, last_deltas)

    def _stream(self, exchange: Exchange, shown: Deduplicator | None) -> list[Event]:
        reporter = _UsageReporter(self._turn.usage, self._lease.report_usage)
        self._lease.on_stop(exchange.cancel)
        try:
            while exchange.wait():
                reporter.update(exchange.usage_so_far)
                if shown and (events := shown.feed(exchange.take_deltas())):
                    self._lease.emit(*events)
        finally:
            self._lease.on_stop(None)
            exchange.cancel()
        return [*shown.feed(exchange.take_deltas()), *shown.close()] if shown else []


class _UsageReporter:
    """Tells the ledger what a request has used so far, so that this counts even if it never ends."""

    def __init__(self, earlier: Usage, report: Callable[[Usage], None]) -> None:
        self._earlier = earlier
        self._report = report
        self._reported = Usage()
        self._next_report = 0.0

    def update(self, read_usage: Callable[[], Usage]) -> None:
        if time.monotonic() >= self._next_report and (usage := read_usage()) != self._reported:
            self._report(self._earlier + usage)
            self._reported, self._next_report = usage, time.monotonic() + _REPORT_SECONDS
