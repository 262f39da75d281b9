"""From a job's timeline to its spans.

No process holds a job's span open, since any of them may die and a job may wait for days. The spans are
worked out from the ledger instead, with ids that depend only on the job, so any process gets the same.
A span that has ended never changes, whatever events follow.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from toolcell.models.specs import model_name
from toolcell.timeline.entries import Phase, PhaseKind, State
from toolcell.timeline.timeline import Timeline, order_of
from toolcell.timeline.track import Track
from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.events import (
    Event,
    Finished,
    JobRetried,
    Started,
    StepFinished,
    StepRetried,
    StepStarted,
    Summarised,
    Text,
    Thinking,
    ToolCalled,
    ToolFinished,
    ToolOutput,
    ToolRetried,
)
from toolcell_proto.jobs import JobResult, JobSpec, job_id_of
from toolcell_proto.spans import Attributes, Span, SpanName, TraceContext
from toolcell_runtime.telemetry import as_content, tool_span
from toolcell_runtime.telemetry.usage import usage_attributes

RUNNING = "toolcell.running"
"""The attribute of a span that has not ended. Its end is the time at which it was read."""
REPEATED = "toolcell.repeated"
"""The attribute of a request that was made again, because the orchestrator that first made it was lost."""
JOB_ATTEMPT = "toolcell.job.attempt"
"""The attribute of a retried job's span, from its second attempt on."""

_MS = 1_000_000
_GAP_NS = 250 * _MS
_WAITS: dict[PhaseKind, str] = {
    "backoff": SpanName.RETRY_WAIT,
    "approval": SpanName.APPROVAL_WAIT,
    "answer": SpanName.ANSWER_WAIT,
}


def whole_trace(spec: JobSpec, events: Sequence[Event]) -> list[Span]:
    """All the job's spans, the root first, without content, as far as the job has come."""
    spans: list[Span] = []
    for attempt in _attempts(spec, events):
        job = _SpanBuilder(attempt, with_content=False)
        job.add(attempt.events)
        spans += [*job.own(), *job.workers]
    return spans


def spans_since(
    spec: JobSpec, events: Sequence[Event], cursor: str | None, with_content: bool
) -> tuple[list[Span], list[Span]]:
    """The spans that have ended since the event `cursor`: the orchestrators', and the workers'.

    Unless the job has finished, the events may begin at any `StepFinished` up to the cursor.
    """
    found = [_spans_since(attempt, cursor, with_content) for attempt in _attempts(spec, events)]
    return [span for own, _ in found for span in own], [span for _, workers in found for span in workers]


class _Attempt(NamedTuple):
    """One attempt at a job, as if it were a job of its own."""

    number: int
    spec: JobSpec
    events: Sequence[Event]


def _attempts(spec: JobSpec, events: Sequence[Event]) -> Iterator[_Attempt]:
    current: list[Event] = []
    number = 1
    for event in events:
        if isinstance(event, JobRetried):
            result = JobResult(finish_reason=event.finish_reason, error=event.error, usage=event.usage)
            current.append(Finished(id=event.ending_id, result=result))
            yield _Attempt(number, spec.model_copy(update={"trace": event.trace}), current)
            number, spec = event.attempt, spec.model_copy(update={"trace": event.next_trace})
            current = [Started(id=event.id, prompt=spec.prompt)]
        else:
            current.append(event)
    yield _Attempt(number, spec, current)


def _spans_since(attempt: _Attempt, cursor: str | None, with_content: bool) -> tuple[list[Span], list[Span]]:
    job, events = _SpanBuilder(attempt, with_content), attempt.events
    seen = sum(order_of(event.id) <= order_of(cursor) for event in events) if cursor else 0
    job.add(events[:seen])
    sent, workers_sent = {span.id for span in job.own() if RUNNING not in span.attributes}, len(job.workers)
    job.add(events[seen:])
    own = [span for span in job.own() if RUNNING not in span.attributes and span.id not in sent]
    return own, job.workers[workers_sent:]


class _SpanBuilder:
    """The timeline says what happened when, and how it ended. Events add the spans that roles measured."""

    def __init__(self, attempt: _Attempt, with_content: bool) -> None:
        self.workers: list[Span] = []
        self._spec = attempt.spec
        self._attempt_number = attempt.number
        self._with_content = with_content
        self._timeline = Timeline(attempt.spec.id, max_chars=1)  # Only its times and states are used.
        self._places: dict[str, TraceContext] = {}
        """Where each call's span is, by the id of its track."""
        self._calls: dict[str, ToolCalled] = {}
        self._results: dict[str, CallResult] = {}
        self._steps: dict[str, None] = {}
        self._measured: defaultdict[str, list[Span]] = defaultdict(list)
        """The spans that a track's own events hold."""
        self._requests: list[Span] = []
        self._ends: dict[tuple[str, int], str | None] = {}
        """By track and phase number: each attempt or request whose end is recorded, and any error to show."""
        self._finish: Finished | None = None
        self._start_ns = self._end_ns = self._last_ns = 0

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            self._start_ns, self._last_ns = self._start_ns or event.time_ns, event.time_ns
            if not isinstance(event, Text | Thinking | ToolOutput):
                self._timeline.add(event)
                self._note(event)

    def own(self) -> list[Span]:
        """All but the workers' spans, the root first."""
        self._end_ns = self._finish.time_ns if self._finish else time.time_ns()
        tracks = [track for id in (*self._steps, *self._calls) if (track := self._timeline.track(id))]
        parts = [*self._requests, *(span for track in tracks for span in self._spans_of(track))]
        if not self._finish and self._last_ns and all(track.outcome for track in tracks):
            # A step has no event until an orchestrator has taken it.
            wait = Phase(kind="queued", start_ms=self._last_ns // _MS, end_ms=None)
            parts.append(self._span(SpanName.QUEUE_WAIT, self._spec.trace, "next", wait))
        return [self._root(parts), *parts]

    def _note(self, event: Event) -> None:
        match event:
            case StepStarted():
                self._steps[f"step-{event.step}"] = None
            case StepRetried() | Summarised() | StepFinished():
                self._steps[id := f"step-{event.step}"] = None
                self._requests += event.spans
                self._note_end(id, event.spans, None)
            case ToolCalled():
                self._calls[event.call_id] = event
                above = self._places.get(event.parent_id or "", self._spec.trace)
                self._places[event.call_id] = above.child(event.call_id)
            # The results of a sub-agent's requests are repeated here. Its own job has their spans.
            case ToolRetried() | ToolFinished() if job_id_of(event.call_id) == self._spec.id:
                self.workers += event.spans
                error = event.error if isinstance(event, ToolRetried) else event.result.error
                # An attempt with no spans lost its worker, unless it was cancelled: its worker exports that.
                is_lost = not event.spans and error and error.kind is not ErrorKind.CANCELLED
                self._note_end(event.call_id, event.spans, "worker_lost" if is_lost else None)
                if isinstance(event, ToolFinished):
                    self._results[event.call_id] = event.result
            case Finished():
                self._finish = event

    def _note_end(self, id: str, spans: Sequence[Span], error: str | None) -> None:
        self._measured[id] += spans
        if track := self._timeline.track(id):
            self._ends[id, len(track.phases) - 1] = error

    def _spans_of(self, track: Track) -> Iterator[Span]:
        place = self._places.get(track.id, self._spec.trace)
        for number, phase in enumerate([*track.phases, *self._open_phases(track)]):
            mark = f"{track.id} {number}"
            if phase.kind == "approval":
                yield self._approval_wait(track, place, phase)
            elif phase.kind in _WAITS:
                yield self._span(_WAITS[phase.kind], place, mark, phase)
            elif phase.kind == "queued" and track.kind == "step":  # A worker measures a call's.
                yield self._span(SpanName.QUEUE_WAIT, place, mark, phase)
            elif phase.kind == "attempt" and (error := self._ends.get((track.id, number))):
                yield self._span(SpanName.ATTEMPT, place, mark, phase, error=error)
            elif phase.kind == "model":
                yield from self._unanswered_request(track, number, phase)
        if track.kind == "call":
            if track.decision and all(phase.kind != "approval" for phase in track.phases):
                at_ms = order_of(track.first_event_id)[0]  # It was too quick for the timeline to show.
                yield self._approval_wait(track, place, Phase(kind="approval", start_ms=at_ms, end_ms=at_ms))
            yield self._call(track, place)

    def _open_phases(self, track: Track) -> Iterator[Phase]:
        if track.outcome:
            return
        if track.wait:
            yield Phase(kind=track.wait, start_ms=track.reached_ms, end_ms=None)
        elif track.backoff_until_ms * _MS > self._end_ns:
            yield Phase(kind="backoff", start_ms=track.reached_ms, end_ms=None)
        elif track.kind == "step":
            yield Phase(kind="model", start_ms=max(track.reached_ms, track.backoff_until_ms), end_ms=None)

    def _call(self, track: Track, place: TraceContext) -> Span:
        call, outcome = self._calls[track.id], track.outcome
        end_ns = order_of(track.last_event_id)[0] * _MS if outcome else self._end_ns
        result = self._results.get(track.id)
        if track.decision and not track.decision.approved:  # It has ended before it gets its result.
            result = CallResult.failure(
                ErrorKind.DENIED, track.decision.reason or "A person denied this call."
            )
        end_ns = max(call.time_ns, end_ns, *(span.end_ns for span in self._measured[track.id]))
        span = tool_span(
            place, call.name, call.call_id, call.arguments, result, call.time_ns, end_ns, self._with_content
        )
        if not outcome:
            return span.model_copy(update={"attributes": span.attributes | {RUNNING: True}})
        return span.model_copy(update={"error": _error_of(track)})

    def _approval_wait(self, track: Track, place: TraceContext, phase: Phase) -> Span:
        attributes: Attributes = {}
        if decision := track.decision:
            attributes = {"toolcell.approved": decision.approved, "toolcell.decided_by": decision.by}
        error = None if decision and decision.approved else _error_of(track)
        return self._span(SpanName.APPROVAL_WAIT, place, "", phase, attributes, error)

    def _unanswered_request(self, track: Track, number: int, phase: Phase) -> Iterator[Span]:
        """A request that left no span: it is under way, its job has ended, or its orchestrator was lost."""
        attributes: Attributes = {
            "gen_ai.operation.name": SpanName.CHAT.value,
            "gen_ai.request.model": self._model,
        }
        name, mark = f"{SpanName.CHAT} {self._model}", f"{track.id} {number}"
        span = self._span(name, self._spec.trace, mark, phase, attributes, _error_of(track))
        if (track.id, number) not in self._ends:
            yield span
            return
        within = (each for each in self._measured[track.id] if span.start_ns <= each.start_ns <= span.end_ns)
        # The time before a repeated request is the lost one's. If it is short, none had been sent.
        if (
            (first := next(within, None))
            and REPEATED in first.attributes
            and first.start_ns - span.start_ns > _GAP_NS
        ):
            yield span.model_copy(update={"end_ns": first.start_ns, "error": "interrupted"})

    def _span(
        self,
        name: str,
        parent: TraceContext,
        mark: str,
        phase: Phase,
        attributes: Attributes | None = None,
        error: str | None = None,
    ) -> Span:
        start_ns = phase.start_ms * _MS
        return Span(
            name=name,
            id=parent.child(f"{name} {mark}").span_id,
            parent_id=parent.span_id,
            start_ns=start_ns,
            end_ns=max(start_ns, self._end_ns) if phase.end_ms is None else phase.end_ms * _MS,
            attributes=(attributes or {}) | ({RUNNING: True} if phase.end_ms is None else {}),
            error=error,
        )

    def _root(self, parts: Sequence[Span]) -> Span:
        spec, result = self._spec, self._finish.result if self._finish else None
        attributes: Attributes = {
            "gen_ai.operation.name": SpanName.AGENT.value,
            "gen_ai.agent.name": spec.agent.name,
            "gen_ai.conversation.id": spec.conversation_id,
            "gen_ai.request.model": self._model,
            "toolcell.job.id": spec.id,
            "toolcell.tenant": spec.tenant,
        }
        if self._attempt_number > 1:
            attributes[JOB_ATTEMPT] = self._attempt_number
        for part in parts:
            if provider := part.attributes.get("gen_ai.provider.name"):
                attributes["gen_ai.provider.name"] = provider
        if result:
            attributes["gen_ai.response.finish_reasons"] = [result.finish_reason.value]
            attributes |= usage_attributes(result.usage)
        else:
            attributes[RUNNING] = True
        if self._with_content:
            attributes |= self._content()
        # Events are timed by Redis, in milliseconds, so a child span may start earlier or end later.
        start_ns = self._start_ns or self._end_ns
        return Span(
            name=f"{SpanName.AGENT} {spec.agent.name}",
            id=spec.trace.span_id,
            parent_id=spec.trace.parent_id,
            start_ns=min([start_ns, *(part.start_ns for part in parts)]),
            end_ns=max([self._end_ns, *(part.end_ns for part in parts)]),
            attributes=attributes,
            error=result.finish_reason.value if result and not result.ok else None,
        )

    def _content(self) -> Attributes:
        def parts(text: str) -> list[dict[str, str]]:
            return [{"type": "text", "content": text}]

        content: dict[str, object] = {
            "gen_ai.input.messages": [{"role": "user", "parts": parts(self._spec.prompt)}]
        }
        if instructions := self._spec.agent.instructions:
            content["gen_ai.system_instructions"] = parts(instructions)
        if self._finish:
            result = self._finish.result
            content["gen_ai.output.messages"] = [
                {"role": "assistant", "parts": parts(result.text), "finish_reason": result.finish_reason}
            ]
        return {key: as_content(value) for key, value in content.items()}

    @property
    def _model(self) -> str:
        return model_name(self._spec.agent.model)


def _error_of(track: Track) -> str | None:
    if not track.outcome or track.outcome.state is State.SUCCEEDED:
        return None
    return track.outcome.error or track.outcome.state.value
