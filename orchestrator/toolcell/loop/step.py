"""One step of a job: read its turn, do what the machine says, and record that in one write.

A step may be repeated, after a lost orchestrator or a transient fault. Only the write has an effect.
"""

import logging
import random
import time
from dataclasses import replace

from toolcell.loop.chat_span import chat_span
from toolcell.loop.checks import check_agent
from toolcell.loop.machine import Ask, Record, finish, next_action
from toolcell.loop.pricing import check_cost_is_known, stated_price
from toolcell.loop.replies import pauses_other_jobs, retry_delay, review_reply
from toolcell.loop.rules import check_model_allowed, requests_per_minute
from toolcell.loop.spending import UsageReporter
from toolcell.loop.streaming import Deduplicator
from toolcell.loop.turn import Turn
from toolcell.models.direct import Exchange
from toolcell.models.exchange import Fault
from toolcell.models.faults import MAX_MESSAGE_CHARS
from toolcell.models.history import History
from toolcell.trace.spans import job_spans
from toolcell_proto.errors import UsageError
from toolcell_proto.events import Event, Finished, StepRetried
from toolcell_proto.jobs import FinishReason
from toolcell_proto.limits import MB
from toolcell_proto.spans import Span
from toolcell_runtime.ledger.step_lease import JobRecord, StepLease
from toolcell_runtime.settings import Settings
from toolcell_runtime.telemetry import Telemetry, log_context

log = logging.getLogger(__name__)

MAX_HISTORY_BYTES = 64 * MB  # Of text. Each step holds all of it in memory.


def run_step(lease: StepLease, settings: Settings, telemetry: Telemetry) -> None:
    if (record := lease.read()) is None:
        return
    job = record.spec
    with log_context(job_id=job.id, trace_id=job.trace.trace_id):
        if record.finished or _Step(lease, record, settings, telemetry).run():
            # Release the lease only after the export: if this process dies first, another one exports.
            if telemetry.collects:
                if (events := lease.all_events()) is None:
                    return
                telemetry.export(job.trace, job_spans(job, events, telemetry.captures_content))
                telemetry.flush()
            lease.release()


class _Step:
    def __init__(self, lease: StepLease, record: JobRecord, settings: Settings, telemetry: Telemetry) -> None:
        self._lease = lease
        self._record = record
        self._settings = settings
        self._telemetry = telemetry
        self._job = record.spec
        self._turn = Turn.of(record.turn)
        self._turn.last = self._turn.last.model_copy(update={"usage": record.usage})

    def run(self) -> bool:
        """Whether this step finished the job."""
        try:
            return self._advance()
        except UsageError as error:
            message = str(error)
        except (ValueError, RecursionError) as error:
            # The job's own data is at fault, so a repeat would only pay for the same reply again.
            log.exception("A step could not be processed.")
            message = f"Step {self._turn.next_step} could not be processed. {error}"
        return self._commit(Record([finish(self._turn, FinishReason.ERROR, message[:MAX_MESSAGE_CHARS])]))

    def _advance(self) -> bool:
        if self._turn.last.step == 0:
            check_agent(self._job.agent)  # Our client checks too, but a job may come from another.
        match action := next_action(self._job, self._turn):
            case Ask():
                return self._ask(action)
            case Finished():
                return self._commit(Record([action]), self._answered_history())
            case Record():
                return self._commit(action)

    def _ask(self, ask: Ask) -> bool:
        job, turn, model = self._job, self._turn, ask.request.model.name
        check_model_allowed(model, job.tenant, self._settings.ceiling_for(job.tenant).models)
        price = stated_price(ask.request.model, self._settings.prices)
        if job.agent.max_cost:
            check_cost_is_known(ask.request.model, price, turn.last.usage)
        history = self._answered_history()
        if history.stored_text_bytes > MAX_HISTORY_BYTES:
            raise UsageError(
                f"The conversation is over {MAX_HISTORY_BYTES // MB} MB. Start anew, with big data in files."
            )
        if not self._lease.begin_request(
            turn.next_step, requests_per_minute(model, self._settings.rate_limits)
        ):
            return False
        if ask.prompt is not None:
            history.say(ask.prompt)

        start_ns = time.time_ns()
        exchange = Exchange(replace(ask.request, price=price), history)
        last_deltas = self._stream(exchange)
        if self._lease.stopped.is_set():
            return False
        outcome = exchange.outcome()
        content = exchange.content() if self._telemetry.captures_content else {}
        span = chat_span(job.trace, ask.request, outcome, start_ns, content, repeated=self._lease.lost > 0)

        if outcome.usage.requests:
            self._telemetry.record_tokens(span)
        if isinstance(outcome, Fault) and self._postpone(outcome, span):
            return False
        record = review_reply(job, turn, outcome, [span])
        if record.replacement is not None:
            history.replace_reply(record.replacement)
        if record.finishes:
            history.drop_unanswered_prompt()
        return self._commit(Record([*last_deltas, *record.events], record.calls), history)

    def _stream(self, exchange: Exchange) -> list[Event]:
        """Stream the reply. Its last events are returned, so that the step's one write can include them."""
        deduplicator = Deduplicator(self._turn.next_step, self._turn.shown)
        reporter = UsageReporter(self._turn.last.usage, self._lease.report_usage)
        self._lease.on_stop(exchange.cancel)
        try:
            while exchange.wait():
                reporter.update(exchange.usage_so_far)
                if events := deduplicator.feed(exchange.take_deltas()):
                    self._lease.emit(*events)
        finally:
            self._lease.on_stop(None)
            exchange.cancel()
        return [*deduplicator.feed(exchange.take_deltas()), *deduplicator.close()]

    def _postpone(self, fault: Fault, span: Span) -> bool:
        attempt = self._lease.failures + 1
        if (seconds := retry_delay(fault, attempt, random.random())) is None:
            return False
        if fault.usage.requests:
            self._lease.report_usage(self._turn.last.usage + fault.usage)
        step = self._turn.next_step
        retried = StepRetried(
            step=step, attempt=attempt, error=fault.message, delay_seconds=seconds, spans=(span,)
        )
        cause = "the provider's rate limit" if fault.rate_limited else f"backoff after attempt {attempt}"
        self._lease.postpone(
            seconds, f"{cause} ({fault.message})", retried, pause_model=pauses_other_jobs(fault, attempt)
        )
        return True

    def _answered_history(self) -> History:
        history = History(self._record.messages)
        turn = self._turn if self._turn.last.step else Turn.of(self._record.inherited)
        history.answer(turn.answers, self._job.agent.settings.get("max_result_chars"))
        return history

    def _commit(self, record: Record, history: History | None = None) -> bool:
        recorded = self._lease.commit(record.events, history.dump_added() if history else (), record.calls)
        return recorded and record.finishes
