"""One step of a job: read its turn, do what the machine says, and record that in one write.

A step may be repeated, after a lost orchestrator or a transient fault. Only the write has an effect.
If the history does not fit the model, the step first saves a summary, and starts again from each save.
"""

import logging
import random
from dataclasses import replace
from enum import Enum, auto

from toolcell.loop import summarising
from toolcell.loop.asking import Asked, Asker
from toolcell.loop.checks import check_agent
from toolcell.loop.machine import Ask, Record, finish, next_action
from toolcell.loop.pricing import check_costs_are_known, stated_price
from toolcell.loop.replies import pauses_other_jobs, retry_delay, review_reply
from toolcell.loop.rules import check_model_allowed
from toolcell.loop.summarising import Progress
from toolcell.loop.turn import Turn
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

# A step holds the text since the last summary in memory. Past this size it is summarised, even if the model
# would take it.
MAX_HISTORY_BYTES = 64 * MB


class _End(Enum):
    READ_AGAIN = auto()  # Progress towards a summary was saved, and the step goes on.
    STEP_OVER = auto()
    JOB_FINISHED = auto()


def run_step(lease: StepLease, settings: Settings, telemetry: Telemetry) -> None:
    if (record := lease.read()) is None:
        return
    job = record.spec
    with log_context(job_id=job.id, trace_id=job.trace.trace_id):
        end = _End.READ_AGAIN
        while record and end is _End.READ_AGAIN:
            end = _End.JOB_FINISHED if record.finished else _Step(lease, record, settings, telemetry).run()
            record = lease.read() if end is _End.READ_AGAIN else None
        if end is _End.JOB_FINISHED:
            lease.release()


class _Step:
    def __init__(self, lease: StepLease, record: JobRecord, settings: Settings, telemetry: Telemetry) -> None:
        self._lease = lease
        self._record = record
        self._settings = settings
        self._job = record.spec
        self._progress = Progress.model_validate_json(record.progress or "{}")
        self._turn = Turn.of(record.turn)
        self._turn.last = self._turn.last.model_copy(update={"usage": record.usage})
        self._turn.totals = record.totals
        self._asker = Asker(lease, self._turn, self._job.trace, settings, telemetry)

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
            return self._save(progress, self._overflow_event(cause), request, history)

        if (asked := self._asker.ask(request, history, is_shown=True)) is None:
            return _End.STEP_OVER
        if asked.outcome.overflow:
            unanswered, reply_chars = self._prompted_history(ask), _chars_of(asked.outcome)
            if progress := summarising.begin(self._progress, request, unanswered, job.id, reply_chars):
                return self._save(progress, self._note_overflow(asked), request, unanswered)
        return self._review(asked, history)

    def _summarise(self, request: ChatRequest, history: History) -> _End:
        piece = summarising.next_piece(self._progress, request, history, self._job.id)
        assert piece, "A summary is due only while a piece is left."
        transcript = History(())
        transcript.say(piece.prompt)
        if (asked := self._asker.ask(piece.request, transcript, is_shown=False)) is None:
            return _End.STEP_OVER
        asked = asked._replace(
            span=asked.span.model_copy(update={"name": f"summarise {model_name(request.model)}"})
        )
        outcome = asked.outcome
        if outcome.overflow and (progress := summarising.halve(self._progress, piece)):
            return self._save(progress, self._note_overflow(asked), request, history)
        if isinstance(outcome, Fault):
            return self._review(asked, history)
        progress = summarising.advance(self._progress, piece, outcome)
        summarised = Summarised(
            step=self._turn.next_step,
            text=progress.text,
            messages=history.summary.covers + progress.done,
            usage=self._report_usage(outcome),
            spans=(asked.span,),
        )
        return self._save(progress, summarised, request, history)

    def _save(self, progress: Progress, event: Event, request: ChatRequest, history: History) -> _End:
        summary = None
        if summarising.next_piece(progress, request, history, self._job.id) is None:
            summary = summarising.conclude(progress, history, self._job.id).model_dump_json().encode()
        progress = progress.model_copy(update={"is_due": summary is None, "saves": progress.saves + 1})
        saved = self._lease.save_summary(event, progress.model_dump_json().encode(), summary)
        return _End.READ_AGAIN if saved else _End.STEP_OVER

    def _note_overflow(self, asked: Asked) -> StepRetried:
        self._report_usage(outcome := asked.outcome)
        cause = outcome.message if isinstance(outcome, Fault) else "The reply filled the context window."
        return self._overflow_event(cause, asked.span)

    def _overflow_event(self, cause: str, *spans: Span) -> StepRetried:
        error = f"The history is too long for the model, and is being shortened. {cause}"
        return StepRetried(
            step=self._turn.next_step, attempt=self._progress.saves + 1, error=error, spans=spans
        )

    def _review(self, asked: Asked, history: History) -> _End:
        outcome = asked.outcome
        if isinstance(outcome, Fault):
            if self._postpone(outcome, asked.span):
                return _End.STEP_OVER
            if outcome.overflow:
                outcome = replace(outcome, message=f"{outcome.message} {summarising.CANNOT_FIT}")
        record = review_reply(self._job, self._turn, outcome, [asked.span])
        if record.replacement is not None:
            history.replace_reply(record.replacement)
        if record.finishes:
            history.drop_unanswered_prompt()
        return self._commit(Record([*asked.last_deltas, *record.events], record.calls), history)

    def _report_usage(self, outcome: Reply | Fault) -> Usage:
        """Record what a request has used, when the step's commit will not. Returns the job's total."""
        total = self._turn.usage + outcome.usage
        if outcome.usage.requests:
            self._lease.report_usage(total)
        return total

    def _postpone(self, fault: Fault, span: Span) -> bool:
        """Have the step repeated after a wait. False if the fault is final."""
        attempt = self._lease.failures + 1
        if (seconds := retry_delay(fault, attempt, random.random())) is None:
            return False
        self._report_usage(fault)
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
        """The answered history, and then the job's prompt or a correction."""
        history = self._answered_history()
        if self._turn.last.step == 0:
            history.say(self._job.prompt_parts or self._job.prompt, self._job.id)
        elif ask.prompt is not None:
            history.say(ask.prompt)
        return history

    def _answered_history(self) -> History:
        """The stored history, and then the results of its last calls, which may be an earlier job's."""
        history = History(self._record.messages, self._record.summary)
        turn = self._turn if self._turn.last.step else Turn.of(self._record.inherited)
        history.answer(turn.answers, self._job.agent.settings.get("max_result_chars"))
        return history

    def _commit(self, record: Record, history: History | None = None) -> _End:
        recorded = self._lease.commit(record.events, history.dump_added() if history else (), record.calls)
        return _End.JOB_FINISHED if recorded and record.finishes else _End.STEP_OVER


def _chars_of(outcome: Reply | Fault) -> int:
    if isinstance(outcome, Fault):
        return 0
    return len(outcome.text) + sum(len(call.arguments) for call in outcome.calls)
