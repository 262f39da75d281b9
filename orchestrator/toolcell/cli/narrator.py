"""A job's events as lines in a terminal."""

import re
from collections.abc import Callable, Iterable

from toolcell.cli import console
from toolcell.timeline.outcomes import outcome_of
from toolcell.timeline.parts import STREAMS
from toolcell.timeline.timeline import START, order_of
from toolcell_proto import events
from toolcell_proto.jobs import job_id_of

ReadEvents = Callable[[str, str], Iterable[events.Event]]
"""The events so far of the job with this id, after the event with that id."""

_CallEvent = events.ToolCalled | events.AgentStarted | events.ToolOutput | events.ToolRetried
_LINE_END = re.compile(r"\r?\n|\r(?=.)")  # A final \r may be the first half of \r\n.


class Narrator:
    """Shows each event in a line or two. A call that code or a sub-agent made is indented beneath its parent.

    A sub-agent's calls are shown when it ends, and before each request, so that a person sees what led to it.
    """

    def __init__(self, read_events: ReadEvents) -> None:
        self._read_events = read_events
        self._agents: dict[str, tuple[str, str]] = {}
        """By the call that started a sub-agent: its job's id, and that of its last event that was read."""
        self._streamed: dict[tuple[str, str], str] = {}
        """What the current attempt of a call has printed, by the call's id and the stream."""
        self._unended: dict[tuple[str, str], str] = {}
        """The last line of that, which is held back until it is whole."""
        self._indents: dict[str, str] = {}
        """By the id of a call, or of a sub-agent's job."""

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.Request | events.ToolFinished):
            for call_id in list(self._agents):
                if call_id == event.call_id or (isinstance(event, events.Request) and event.agent):
                    self._catch_up(call_id, event.id)
        # The job repeats some results of its sub-agents' calls. `_catch_up` shows those, in their order.
        if not (isinstance(event, events.ToolFinished) and job_id_of(event.call_id) in self._indents):
            self._tell(event)

    def flush(self, call_id: str | None = None) -> None:
        """Show the unended lines of one call, or of all."""
        for key, line in list(self._unended.items()):
            if call_id in (None, key[0]):
                self._show_prints(*key, "\n" if line else "")
                del self._unended[key]

    def _catch_up(self, call_id: str, until: str) -> None:
        """Show what the sub-agent that this call started has done, up to the time of the event `until`."""
        if call_id not in self._agents:  # It is no sub-agent, or its end has been shown.
            return
        job_id, after = self._agents[call_id]
        for event in self._read_events(job_id, after):
            if order_of(event.id)[0] > order_of(until)[0]:
                break
            self._agents[call_id] = job_id, event.id
            if isinstance(event, events.ToolFinished) and job_id_of(event.call_id) == job_id:
                self._catch_up(event.call_id, until)
                self._tell(event)
            elif isinstance(event, _CallEvent):
                self._tell(event)
                if isinstance(event, events.AgentStarted):
                    self._catch_up(event.call_id, until)

    def _tell(self, event: events.Event) -> None:
        match event:
            case events.Text():
                console.write(event.text)
            case events.StepFinished():
                console.end_line()
                if event.correction:
                    console.note(console.one_line(f"The model is told: {event.correction}", 200), dim=True)
            case events.StepRestarted():
                console.note("The model's reply was cut off, and starts again.", color="yellow")
            case events.StepRetried():
                console.note(f"Asking again in {event.delay_seconds:.1f} s: {event.error}", color="yellow")
            case events.JobRetried():
                console.note(f"Retried after {event.finish_reason}. {event.error or ''}", color="yellow")
            case events.Summarised():
                console.note(
                    f"The history was too long, so {event.messages} messages are summarised.", dim=True
                )
            case events.ToolCalled():
                if (above := event.parent_id or job_id_of(event.call_id)) in self._indents or event.parent_id:
                    self._indents[event.call_id] = self._indents.get(above, "") + "    "
                self._line(event.call_id, f"> {event.name}({console.as_json(event.arguments)})", "cyan")
            case events.ToolRequested():
                self._line(
                    event.call_id,
                    f"? {event.full_name} waits for the caller's answer to {event.call_id}",
                    "yellow",
                )
            case events.AgentStarted():
                self._agents[event.call_id] = event.job_id, START
                self._indents[event.job_id] = self._indents.get(event.call_id, "")
                self._line(
                    event.call_id, f"~ {event.name} is a sub-agent: toolcell watch {event.job_id}", "cyan"
                )
            case events.ToolOutput():
                key = event.call_id, event.stream
                self._streamed[key] = self._streamed.get(key, "") + event.text
                self._show_prints(*key, event.text)
            case events.ToolRetried():
                self._end_attempt(event.call_id)
                console.note(
                    f"  {event.name}: attempt {event.attempt} ended with {event.error.kind}", "yellow"
                )
            case events.ToolFinished():
                self._show_result(event)
            case events.ApprovalDecided():
                decision = "approved" if event.approved else "denied"
                console.note(f"  {event.name}: {decision} by {event.by}", dim=True)

    def _show_result(self, event: events.ToolFinished) -> None:
        result, outcome = event.result, outcome_of(event.name, event.result)
        for stream in STREAMS:
            seen = self._streamed.get((event.call_id, stream), "")
            if (text := getattr(result, stream)).startswith(seen):
                self._show_prints(event.call_id, stream, text[len(seen) :])
        self._end_attempt(event.call_id)
        detail = result.error.message if result.error else console.result_text(result)
        text = f"{outcome.label}: {detail}" if outcome.error else detail
        self._line(event.call_id, f"< {event.name}: {text}", "red" if outcome.error else "green")
        self._indents.pop(event.call_id, None)
        self._agents.pop(event.call_id, None)
        console.note_notices(result)

    def _end_attempt(self, call_id: str) -> None:
        self.flush(call_id)
        for stream in STREAMS:
            self._streamed.pop((call_id, stream), None)

    def _line(self, call_id: str, text: str, color: str) -> None:
        console.note(self._indents.get(call_id, "") + console.one_line(text, 200, keep_spaces=True), color)

    def _show_prints(self, call_id: str, stream: str, text: str) -> None:
        key = call_id, stream
        *lines, self._unended[key] = _LINE_END.split(self._unended.get(key, "") + text)
        if lines:
            indent = self._indents.get(call_id, "")
            console.note("\n".join(f"{indent}  | {line}" for line in lines), dim=True)
