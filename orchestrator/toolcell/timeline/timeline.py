"""Folds a job's events into entries. Pure, and each event costs the same however many came before it."""

from collections.abc import Iterable, Iterator, Sequence

from toolcell.timeline.entries import Approval, Decision, Entry, EntryKind, State
from toolcell.timeline.outcomes import Outcome, outcome_of
from toolcell.timeline.parts import argument_parts, error_parts, part, prints_of, result_parts
from toolcell.timeline.track import Track
from toolcell_proto import events
from toolcell_proto.grants import needed_grants
from toolcell_proto.jobs import FinishReason, job_id_of
from toolcell_proto.permissions import Permissions
from toolcell_proto.spans import Span, SpanName
from toolcell_runtime.ledger.progress import WorkProgress

START = "0-0"
"""Comes before every event's id."""

_DONE = Outcome(State.SUCCEEDED, "done")
_Request = events.ApprovalRequested | events.ToolRequested
_StepEvent = (
    events.StepStarted
    | events.Text
    | events.Thinking
    | events.StepRestarted
    | events.StepRetried
    | events.Summarised
    | events.StepFinished
)


class Timeline:
    def __init__(self, job_id: str, max_chars: int | None = None) -> None:
        """With `max_chars`, a longer text loses its middle and pictures are only counted."""
        self._job_id = job_id
        self._max_chars = max_chars
        self._tracks: dict[str, Track] = {}
        """In the order of their last change."""
        self._open: dict[str, Track] = {}
        self._step = 0
        """The number of the last step that finished."""
        self._attempt = 1
        self._due_ms = 0
        """When the next step could start."""
        self.last_event_id = START

    def add(self, event: events.Event) -> None:
        self.last_event_id = event.id
        match event:
            case events.Started():
                self._say("prompt", event.prompt).image_count = event.images
                self._due_ms = self._now_ms
            case events.JobRetried():
                self._retry(event)
            case events.Finished():
                self._finish(event)
            case events.ToolCalled():
                self._start_call(event).parent_id = event.parent_id
            case events.ApprovalRequested() | events.ToolRequested():
                self._request(event)
            case _ if isinstance(event, _StepEvent):
                self._add_to_step(event)
            case _ if event.call_id in self._open:
                self._add_to_call(self._touch(event.call_id), event)

    def track(self, id: str) -> Track | None:
        return self._tracks.get(id)

    def track_begun_by(self, event_id: str) -> Track | None:
        return next((each for each in self._tracks.values() if each.first_event_id == event_id), None)

    def entries(self, work: Sequence[WorkProgress] = ()) -> list[Entry]:
        """All, in order. `work` is that of the job's `Progress`, as it was at the last event."""
        closed = [track.entry() for track in self._tracks.values() if track.outcome]
        return sorted([*closed, *self.open_entries(work)], key=lambda entry: entry.position)

    def closed_since(self, event_id: str) -> list[Track]:
        """What has ended since that event, in the order in which it did."""
        found, since = [], order_of(event_id)
        for track in reversed(self._tracks.values()):
            if order_of(track.last_event_id) <= since:
                break
            if track.outcome:
                found.append(track)
        return found[::-1]

    def open_entries(self, work: Sequence[WorkProgress], seen: str = START) -> Iterator[Entry]:
        """The unfinished entries. One that has not changed since the event `seen` has no parts."""
        by_id = {each.id: each for each in work}
        step = by_id.get(self._job_id)
        for track in self._open.values():
            is_new = seen == START or order_of(track.last_event_id) > order_of(seen)
            yield track.entry(step if track.kind == "step" else by_id.get(track.id), with_parts=is_new)
        if step and not self._open:  # A step has no event until an orchestrator has taken it.
            yield Track(
                self._step_id(self._step + 1), len(self._tracks), "step", "model", self._due_ms
            ).entry(step)

    @property
    def _now_ms(self) -> int:
        return order_of(self.last_event_id)[0]

    def _is_own(self, call: Track) -> bool:
        """A sub-agent's requests are repeated among the events of each job above it."""
        return job_id_of(call.id) == self._job_id

    def _start(self, id: str, kind: EntryKind, name: str, start_ms: int) -> Track:
        track = Track(id, len(self._tracks), kind, name, start_ms, self._max_chars, self.last_event_id)
        self._tracks[id] = track
        return self._touch(id)

    def _touch(self, id: str) -> Track:
        """Note that the current event changes the track."""
        track = self._tracks[id] = self._open[id] = self._tracks.pop(id)
        track.last_event_id, track.outcome = self.last_event_id, None
        return track

    def _close(self, track: Track, outcome: Outcome) -> None:
        track.keep_streamed()
        track.outcome, track.wait = outcome, None
        del self._open[track.id]

    def _say(self, kind: EntryKind, value: object) -> Track:
        track = self._start(f"{kind}-{self.last_event_id}", kind, kind, self._now_ms)
        track.add([part("text", kind, value)])
        self._close(track, _DONE)
        return track

    def _step_id(self, step: int) -> str:
        return f"step-{step}" if self._attempt == 1 else f"step-{step}-{self._attempt}"

    def _retry(self, event: events.JobRetried) -> None:
        self._close_all(event.finish_reason)
        ending = (
            f"Retried, as attempt {event.attempt}. It had ended as {event.finish_reason}. {event.error or ''}"
        )
        self._say("retry", ending.strip())
        self._attempt, self._step, self._due_ms = event.attempt, event.step, self._now_ms

    def _finish(self, event: events.Finished) -> None:
        self._close_all(event.result.finish_reason)
        if event.result.output is not None:
            self._say("output", event.result.output)

    def _close_all(self, reason: FinishReason) -> None:
        is_cancelled = reason is FinishReason.CANCELLED
        for id in list(self._open):
            track = self._touch(id)
            if track.wait:
                track.advance(track.wait, self._now_ms)
            track.wait_until(self._now_ms)
            state = State.CANCELLED if is_cancelled else State.FAILED
            self._close(track, Outcome(state, state.value))

    def _add_to_step(self, event: _StepEvent) -> None:
        id, now_ms = self._step_id(event.step), self._now_ms
        step = (
            self._touch(id)
            if id in self._tracks
            else self._start(id, "step", "model", self._due_ms or now_ms)
        )
        match event:
            case events.StepStarted():
                step.wait_until(now_ms)
                step.wait = "model"
            case events.Text() | events.Thinking():
                step.write(event.type, event.type, event.text)
            case events.StepRestarted():
                step.streamed = {}
            case events.StepRetried():
                self._end_request(step, event.spans, failed=True)
                step.backoff_until_ms = now_ms + round(event.delay_seconds * 1000)
                step.attempts += 1  # Not `event.attempt`, which numbers faults and overflows separately.
                step.add([part("error", f"attempt {step.attempts}", event.error)])
            case events.Summarised():
                self._end_request(step, event.spans, failed=False)
                step.add([part("summary", f"summary of {event.messages} messages", event.text)])
            case events.StepFinished():
                failed = any(span.error for span in event.spans[-1:])
                self._end_request(step, event.spans, failed=failed)
                if event.text:
                    step.rewrite("text", "text", event.text)
                if event.correction:
                    step.write("notice", "not accepted", event.correction)
                self._close(step, Outcome(State.FAILED, "failed") if failed else _DONE)
                self._step, self._due_ms = event.step, now_ms

    def _end_request(self, step: Track, spans: Sequence[Span], *, failed: bool) -> None:
        if spans and not step.wait:  # Only a step's first request has an event at its start.
            step.wait_until(min(spans[-1].start_ns // 1_000_000, self._now_ms))
        step.advance("model", self._now_ms, failed=failed)
        step.wait = None

    def _start_call(self, event: events.ToolCalled | _Request) -> Track:
        name = event.name if isinstance(event, events.ToolCalled) else event.full_name
        call = self._start(event.call_id, "call", name, self._now_ms)
        call.add(argument_parts(event.arguments))
        return call

    def _request(self, event: _Request) -> None:
        call = self._touch(event.call_id) if event.call_id in self._tracks else self._start_call(event)
        if not self._is_own(call):
            call.job_id = job_id_of(event.call_id)
            call.parent_id = self._call_above(call.job_id, event.agent or "")
        call.parts = list(argument_parts(event.arguments))  # Never cut: a person has to judge them.
        if isinstance(event, events.ToolRequested):
            call.begin("answer", self._now_ms)
        else:
            powers = tuple(_powers(event.permissions))
            call.approval = Approval(reason=event.reason, powers=powers, deadline=event.deadline)
            call.begin("approval", self._now_ms)

    def _call_above(self, job_id: str, path: str) -> str | None:
        """The call that started this sub-agent. For a deeper one, only the name of that call is known."""
        calls = [each for each in self._open.values() if each.wait == "agent"]
        found = [each.id for each in calls if each.job_id == job_id] or [
            each.id for each in calls if each.name == path.partition("/")[0]
        ]
        return found[0] if len(found) == 1 else None

    def _add_to_call(
        self,
        call: Track,
        event: events.ApprovalDecided
        | events.AgentStarted
        | events.ToolOutput
        | events.ToolRetried
        | events.ToolFinished,
    ) -> None:
        now_ms = self._now_ms
        match event:
            case events.ApprovalDecided():
                call.decision = Decision(approved=event.approved, by=event.by, reason=event.reason)
                call.begin(None, now_ms)
                if not event.approved:  # Its result comes only once all the calls of its batch are decided.
                    self._close(call, Outcome(State.DENIED, "denied"))
                elif not self._is_own(call):  # The rest is among the sub-agent's events.
                    self._close(call, Outcome(State.SUCCEEDED, "approved"))
            case events.AgentStarted():
                call.job_id = event.job_id
                call.begin("agent", now_ms)
            case events.ToolOutput():
                call.write("prints", event.stream, event.text)
            case events.ToolRetried():
                self._end_attempt(call, event.spans, failed=True)
                call.attempts = event.attempt
                call.backoff_until_ms = now_ms + round(event.delay_seconds * 1000)
                call.keep_streamed()
                call.add(error_parts(f"attempt {event.attempt}", event.error))
            case events.ToolFinished():
                self._end_call(call, event)
        if call.outcome and not call.parent_id:
            self._due_ms = now_ms

    def _end_call(self, call: Track, event: events.ToolFinished) -> None:
        result, outcome = event.result, outcome_of(event.name, event.result)
        failed = outcome.state in (State.FAILED, State.UNKNOWN)
        if call.wait:
            call.advance(call.wait, self._now_ms, failed=failed)
        elif event.spans or result.attempts > call.attempts:
            self._end_attempt(call, event.spans, failed=failed)
        else:
            call.wait_until(self._now_ms)
        for stream, text in prints_of(event.name, result).items():
            call.rewrite("prints", stream, text)
        call.keep_streamed()
        call.add(result_parts(event.name, result))
        call.image_count = len(result.images)
        call.images = () if self._max_chars else result.images
        self._close(call, outcome)

    def _end_attempt(self, call: Track, spans: Iterable[Span], *, failed: bool) -> None:
        """The worker's spans say when the attempt began. A lost or cancelled attempt has no spans."""
        # The first of each name is the worker's, since a tool may give its own spans any name.
        starts = {span.name: min(span.start_ns // 1_000_000, self._now_ms) for span in reversed(list(spans))}
        begun_ms = starts.get(SpanName.ATTEMPT, min(call.backoff_until_ms, self._now_ms))
        call.wait_until(begun_ms, starts.get(SpanName.QUEUE_WAIT, 0))
        call.advance("attempt", self._now_ms, failed=failed)


def order_of(event_id: str) -> tuple[int, int]:
    """The event's time in milliseconds, and its number within that millisecond."""
    milliseconds, _, number = event_id.partition("-")
    return int(milliseconds or 0), int(number or 0)


def _powers(permissions: Permissions) -> Iterator[str]:
    if permissions.destructive:
        yield "destructive"
    if permissions.filesystem:
        yield "reads and writes files" if permissions.filesystem is True else "reads files"
    for grant in needed_grants(permissions):
        if grant != "filesystem":
            yield "network: any public host" if grant == "network" else grant.replace(":", ": ", 1)
