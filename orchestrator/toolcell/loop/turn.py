"""Where a job stands, read from its events since the model's last reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from toolcell_proto.calls import CallResult
from toolcell_proto.events import (
    ApprovalDecided,
    Event,
    JobRetried,
    StepFinished,
    StepRestarted,
    Summarised,
    Text,
    Thinking,
    ToolCalled,
    ToolFinished,
)
from toolcell_proto.jobs import Usage


@dataclass
class Turn:
    last: StepFinished = field(default_factory=lambda: StepFinished(step=0))
    calls: list[ToolCalled] = field(default_factory=list)
    decisions: dict[str, ApprovalDecided] = field(default_factory=dict)
    results: dict[str, CallResult] = field(default_factory=dict)
    shown: list[Text | Thinking] = field(default_factory=list)
    """What earlier attempts at the next step have streamed."""
    totals: Sequence[Usage] = ()
    """What the job has spent with its sub-agents, and then the same for each job above it."""

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        turn = cls()
        for event in events:
            match event:
                case StepFinished():
                    turn = cls(event)
                case ToolCalled(parent_id=None):
                    turn.calls.append(event)
                case ApprovalDecided():
                    turn.decisions[event.call_id] = event
                case ToolFinished():
                    turn.results[event.call_id] = event.result
                case Text() | Thinking():
                    turn.shown.append(event)
                case Summarised():
                    turn.last = turn.last.model_copy(update={"usage": event.usage})
                case JobRetried():
                    turn.shown = turn.shown if event.step == turn.last.step else []
                    resumed = {"step": event.step, "correction": event.correction, "corrections": 0}
                    turn.last = turn.last.model_copy(update=resumed)
                case StepRestarted():
                    turn.shown.clear()
        return turn

    @property
    def usage(self) -> Usage:
        """Of the job's own requests so far."""
        return self.last.usage

    @property
    def next_step(self) -> int:
        return self.last.step + 1

    @property
    def open_calls(self) -> list[ToolCalled]:
        return [call for call in self.calls if call.call_id not in self.results]

    @property
    def answers(self) -> list[CallResult | None]:
        """The results in the order of the calls."""
        return [self.results.get(call.call_id) for call in self.calls]
