"""One step of a job: read its turn, do what the machine says, and record that in one write.

A step may be repeated, after a lost orchestrator or a transient fault. Only the write has an effect.
If the history does not fit the model, the step first saves a summary, and starts again from each save.
"""

import logging
import random
import time
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from toolcell.loop import summarising
from toolcell.loop.chat_span import chat_span
from toolcell.loop.checks import check_agent
from toolcell.loop.machine import Ask, Record, finish, next_action
from toolcell.loop.pricing import check_costs_are_known, stated_price
from toolcell.loop.replies import pauses_other_jobs, retry_delay, review_reply
from toolcell.loop.rules import check_model_allowed, requests_per_minute
from toolcell.loop.spending import UsageReporter
from toolcell.loop.streaming import Deduplicator
from toolcell.loop.summarising import Progress
from toolcell.loop.turn import Turn
from toolcell.models.direct import Exchange
from toolcell.models.exchange import ChatRequest, Fault, Reply
from toolcell.models.faults import MAX_MESSAGE_CHARS
from toolcell.models.history import History
from toolcell.models.specs import model_name
from toolcell_proto.errors import UsageError
from toolcell_proto.events import Event, Finished, StepRetried, Summarised
from toolcell_proto.jobs import FinishReason, Usage
from toolcell_proto.limits import MB
from toolcell_proto.spans import Span
from toolcell_runtime.ledger.step_lease import JobRecord, StepLease
from toolcell_runtime.settings import Settings
from toolcell_runtime.telemetry import Telemetry, log_context

log = logging.getLogger(__name__)

# Of text since the last summary, which a step holds in memory. Only a model that never refuses gets this far.
MAX_HISTORY_BYTES = 64 * MB


class _End(Enum):
    GOES_ON = auto()
    OVER = auto()
    JOB_FINISHED = auto()


class _Asked(NamedTuple):
    outcome: Reply | Fault
    span: Span
    last_deltas: list[Event]


def run_step(lease: StepLease, settings: Settings, telemetry: Telemetry) -> None:
    if (record := lease.read()) is None:
        return
    job = record.spec
    with log_context(job_id=job.id, trace_id=job.trace.trace_id):
        end = _End.GOES_ON
        while record and end is _End.GOES_ON:
            end = _End.JOB_FINISHED if record.finished else _Step(lease, record, settings, telemetry).run()
            record = lease.read() if end is _End.GOES_ON else None
        if end is _End.JOB_FINISHED:
            lease.release()


class _Step:
    def __init__(self, lease: StepLease, record: JobRecord, settings: Settings, telemetry: Telemetry) -> None:
        self._lease = lease
        self._record = record
        self._settings = settings
        self._telemetry = telemetry
        self._job = record.spec
        self._progress = Progress.model_validate_json(record.progress or "{}")
        self._turn = Turn.of(record.turn)
        self._turn.last = self._turn.last.model_copy(update={"usage": record.usage})
        self._turn.totals = record.totals

    def run(self) -> _End:
        try:
            return self._advance()
        except UsageError as error:
            message = str(error)
        except (ValueError, RecursionError) as error:
            # The job's own data is at fault, so a repeat would only pay for the same reply again.
            log.exception("A step could not be processed.")
            message = f"Step {self._turn.next_step} could not be processed. {error}"
        return self._commit(Record([finish(self._turn, FinishReason.ERROR, message[:MAX_MESSAGE_CHARS])]))

    def _advance(self) -> _End:
        if self._turn.last.step == 0:
            check_agent(self._job.agent)  # Our client checks too, but a job may come from another.
        match action := next_action(self._job, self._turn):
            case Ask():
                return self._ask(action)
            case Finished():
                return self._commit(Record([action]), self._answered_history())
            case Record():
                return self._commit(action)

    def _ask(self, ask: Ask) -> _End:
        job, model = self._job, ask.request.model
        check_model_allowed(model.name, job.tenant, self._settings.ceiling_for(job.tenant).models)
        request = replace(ask.request, price=stated_price(model, self._settings.prices))
        check_costs_are_known(job, self._turn, self._settings.prices)
        history = self._prompted_history(ask)
        if self._progress.is_due:
            return self._summarise(request, history)
        if history.stored_text_bytes > MAX_HISTORY_BYTES and (
            progress := summarising.begin(self._progress, request, history, job.id)
        ):
            cause = f"The conversation is over {MAX_HISTORY_BYTES // MB} MB."
            return self._save(progress, self._refusal(cause), request, history)

        deduplicator = Deduplicator(self._turn.next_step, self._turn.shown)
        if (asked := self._request(request, history, deduplicator)) is None:
            return _End.OVER
        if asked.outcome.overflow:
            unanswered, reply_chars = self._prompted_history(ask), _chars_of(asked.outcome)
            if progress := summarising.begin(self._progress, request, unanswered, job.id, reply_chars):
                return self._save(progress, self._refusal_of(asked), request, unanswered)
        return self._review(asked, history)

    def _summarise(self, request: ChatRequest, history: History) -> _End:
        piece = summarising.next_piece(self._progress, request, history, self._job.id)
        assert piece, "A summary is due only while a piece is left."
        transcript = History(())
        transcript.say(piece.prompt)
        if (asked := self._request(piece.request, transcript)) is None:
            return _End.OVER
        asked = asked._replace(
            span=asked.span.model_copy(update={"name": f"summarise {model_name(request.model)}"})
        )
        outcome = asked.outcome
        if outcome.overflow and (progress := summarising.halve(self._progress, piece)):
            return self._save(progress, self._refusal_of(asked), request, history)
        if isinstance(outcome, Fault):
            return self._review(asked, history)
        progress = summarising.advance(self._progress, piece, outcome)
        summarised = Summarised(
            step=self._turn.next_step,
            text=progress.text,
            messages=history.summary.covers + progress.done,
            usage=self._count(outcome),
            spans=(asked.span,),
        )
        return self._save(progress, summarised, request, history)

    def _save(self, progress: Progress, event: Event, request: ChatRequest, history: History) -> _End:
        summary = None
        if summarising.next_piece(progress, request, history, self._job.id) is None:
            summary = summarising.conclude(progress, history, self._job.id).model_dump_json().encode()
        progress = progress.model_copy(update={"is_due": summary is None, "saves": progress.saves + 1})
        saved = self._lease.save_summary(event, progress.model_dump_json().encode(), summary)
        return _End.GOES_ON if saved else _End.OVER

    def _refusal_of(self, asked: _Asked) -> StepRetried:
        self._count(outcome := asked.outcome)
        cause = outcome.message if isinstance(outcome, Fault) else "The reply filled the context window."
        return self._refusal(cause, asked.span)

    def _refusal(self, cause: str, *spans: Span) -> StepRetried:
        error = f"The history is too long for the model, and is being shortened. {cause}"
        return StepRetried(
            step=self._turn.next_step, attempt=self._progress.saves + 1, error=error, spans=spans
        )

    def _review(self, asked: _Asked, history: History) -> _End:
        outcome = asked.outcome
        if isinstance(outcome, Fault):
            if self._postpone(outcome, asked.span):
                return _End.OVER
            if outcome.overflow:
                outcome = replace(outcome, message=f"{outcome.message} {summarising.CANNOT_FIT}")
        record = review_reply(self._job, self._turn, outcome, [asked.span])
        if record.replacement is not None:
            history.replace_reply(record.replacement)
        if record.finishes:
            history.drop_unanswered_prompt()
        return self._commit(Record([*asked.last_deltas, *record.events], record.calls), history)

    def _request(
        self, request: ChatRequest, history: History, shown: Deduplicator | None = None
    ) -> _Asked | None:
        """None if the step is over: it must wait for a rate limit, or its lease is lost."""
        limit = requests_per_minute(request.model.name, self._settings.rate_limits)
        if not self._lease.begin_request(self._turn.next_step, limit):
            return None
        start_ns = time.time_ns()
        exchange = Exchange(request, history)
        last_deltas = self._stream(exchange, shown)
        if stopped := self._lease.stopped.is_set():
            outcome: Reply | Fault = Fault("cancelled", "", usage=exchange.usage_so_far())
        else:
            outcome = exchange.outcome()
        content = exchange.content() if self._telemetry.captures_content else {}
        span = chat_span(self._job.trace, request, outcome, start_ns, content, repeated=self._lease.lost > 0)
        if outcome.usage.requests:
            self._telemetry.record_tokens(span)
        return None if stopped else _Asked(outcome, span, last_deltas)

    def _stream(self, exchange: Exchange, shown: Deduplicator | None) -> list[Event]:
        """Stream the reply. Its last events are returned, so that the step's one write can include them."""
        reporter = UsageReporter(self._turn.last.usage, self._lease.report_usage)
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

    def _count(self, outcome: Reply | Fault) -> Usage:
        """Record what a request has used, when the step's commit will not. Returns the job's total."""
        total = self._turn.last.usage + outcome.usage
        if outcome.usage.requests:
            self._lease.report_usage(total)
        return total

    def _postpone(self, fault: Fault, span: Span) -> bool:
        attempt = self._lease.failures + 1
        if (seconds := retry_delay(fault, attempt, random.random())) is None:
            return False
        self._count(fault)
        step = self._turn.next_step
        retried = StepRetried(
            step=step, attempt=attempt, error=fault.message, delay_seconds=seconds, spans=(span,)
        )
        cause = "the provider's rate limit" if fault.rate_limited else f"backoff after attempt {attempt}"
        self._lease.postpone(
            seconds, f"{cause} ({fault.message})", retried, pause_model=pauses_other_jobs(fault, attempt)
        )
        return True

    def _prompted_history(self, ask: Ask) -> History:
        history = self._answered_history()
        if self._turn.last.step == 0:
            history.say(self._job.prompt_parts or self._job.prompt, self._job.id)
        elif ask.prompt is not None:
            history.say(ask.prompt)
        return history

    def _answered_history(self) -> History:
        history = History(self._record.messages, self._record.summary)
        turn = self._turn if self._turn.last.step else Turn.of(self._record.inherited)
        history.answer(turn.answers, self._job.agent.settings.get("max_result_chars"))
        return history

    def _commit(self, record: Record, history: History | None = None) -> _End:
        recorded = self._lease.commit(record.events, history.dump_added() if history else (), record.calls)
        return _End.JOB_FINISHED if recorded and record.finishes else _End.OVER


def _chars_of(outcome: Reply | Fault) -> int:
    if isinstance(outcome, Fault):
        return 0
    return len(outcome.text) + sum(len(call.arguments) for call in outcome.calls)
