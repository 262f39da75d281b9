"""One entry of a timeline, while events still add to it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from toolcell.timeline.entries import (
    Approval,
    Decision,
    Entry,
    EntryKind,
    Part,
    PartKind,
    Phase,
    PhaseKind,
    State,
)
from toolcell.timeline.outcomes import Outcome
from toolcell_proto.calls import Image, plain_text
from toolcell_runtime.ledger.progress import WorkProgress
from toolcell_runtime.ledger.states import WorkState

_LEAST_WAIT_MS = 5  # Events and spans are timed by different clocks, so a shorter wait is noise.
_GAP = "\n[…]\n"
_WAITS: dict[PhaseKind, tuple[State, str]] = {
    "approval": (State.NEEDS_APPROVAL, "needs approval"),
    "answer": (State.NEEDS_ANSWER, "needs an answer"),
    "agent": (State.DELEGATED, "sub-agent at work"),
}


@dataclass
class Track:
    id: str
    position: int
    kind: EntryKind
    name: str
    reached_ms: int
    """Where its phases end so far."""
    max_chars: int | None = None
    first_event_id: str = ""
    last_event_id: str = ""
    parent_id: str | None = None
    job_id: str | None = None
    approval: Approval | None = None
    decision: Decision | None = None
    outcome: Outcome | None = None
    wait: PhaseKind | None = None
    """What it has been doing since `reached_ms`, if an event has said so."""
    backoff_until_ms: int = 0
    attempts: int = 0
    phases: list[Phase] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    streamed: dict[str, Part] = field(default_factory=dict)
    """What the current attempt has written, by stream. It joins `parts` when the attempt ends."""
    image_count: int = 0
    images: tuple[Image, ...] = ()

    @property
    def chars(self) -> int:
        return sum(len(part.text) for part in (*self.parts, *self.streamed.values()))

    def add(self, parts: Iterable[Part]) -> None:
        self.parts += map(self._clip, parts)

    def write(self, kind: PartKind, stream: str, text: str) -> None:
        before = self.streamed.get(stream) or Part(kind=kind, label=stream, text="")
        self.streamed[stream] = self._clip(before.model_copy(update={"text": before.text + text}))

    def rewrite(self, kind: PartKind, stream: str, text: str) -> None:
        self.streamed[stream] = self._clip(Part(kind=kind, label=stream, text=text))

    def keep_streamed(self) -> None:
        self.parts += self.streamed.values()
        self.streamed = {}

    def advance(self, kind: PhaseKind, until_ms: int, *, failed: bool = False) -> None:
        """Add a phase from `reached_ms` to `until_ms`."""
        if phases := self._phases_until([(kind, until_ms)], failed=failed):
            self.phases += phases
            self.reached_ms = max(self.reached_ms, until_ms)

    def wait_until(self, until_ms: int, queued_ms: int = 0) -> None:
        """Add the phases of waiting up to `until_ms`. `queued_ms` is when it entered the queue, if known."""
        for kind, end_ms in self._waits(until_ms, queued_ms):
            self.advance(kind, end_ms)

    def begin(self, wait: PhaseKind | None, now_ms: int) -> None:
        """End the current wait, and start this one."""
        self.advance(self.wait or "held", now_ms)
        self.wait = wait

    def entry(self, work: WorkProgress | None = None, *, with_parts: bool = True) -> Entry:
        """`work` is what the ledger says of it now. Only that can tell a queued call from a running one."""
        state, label, phases = (*self.outcome[:2], []) if self.outcome else self._progress(work)
        waiting = "another call of its batch" if state is State.HELD else None
        if work and work.waiting and not self.outcome and self.wait not in _WAITS:
            waiting = work.waiting.reason
        return Entry(
            id=self.id,
            position=self.position,
            kind=self.kind,
            name=self.name,
            state=state,
            label=label,
            is_open=not self.outcome,
            waiting=waiting,
            parent_id=self.parent_id,
            job_id=self.job_id,
            approval=self.approval,
            decision=self.decision,
            phases=(*self.phases, *phases),
            parts=tuple(map(_as_shown, (*self.parts, *self.streamed.values()))) if with_parts else None,
            image_count=self.image_count,
            images=self.images,
        )

    def _progress(self, work: WorkProgress | None) -> tuple[State, str, list[Phase]]:
        """The state of an unfinished entry, and its phases since `reached_ms`."""
        kind: PhaseKind
        ended: list[tuple[PhaseKind, int]] = []
        if self.wait in _WAITS:
            kind, (state, label) = self.wait, _WAITS[self.wait]
        elif not work or work.state is WorkState.BLOCKED:
            kind, state, label = "held", State.HELD, "held"
        elif work.state is WorkState.DELAYED:
            kind, state, label = "backoff", State.BACKOFF, "backing off"
        elif work.state is WorkState.ASSIGNED:
            kind, state, label = "attempt" if self.kind == "call" else "model", State.RUNNING, "running"
            ended = self._waits(work.started_us // 1000, work.since_us // 1000)
        else:
            kind, state, label = "queued", State.QUEUED, "stalled" if work.stranded else "queued"
            ended = self._waits(work.since_us // 1000, work.since_us // 1000)
        phases = self._phases_until(ended)
        start_ms = phases[-1].end_ms if phases else self.reached_ms
        return state, label, [*phases, Phase(kind=kind, start_ms=start_ms or 0, end_ms=None)]

    def _waits(self, until_ms: int, queued_ms: int) -> list[tuple[PhaseKind, int]]:
        held: PhaseKind = "held" if self.kind == "call" and not self.attempts else "queued"
        waits: list[tuple[PhaseKind, int]] = [("backoff", self.backoff_until_ms), (held, queued_ms)]
        return [*((kind, min(end_ms, until_ms)) for kind, end_ms in waits), ("queued", until_ms)]

    def _phases_until(self, ends: Iterable[tuple[PhaseKind, int]], *, failed: bool = False) -> list[Phase]:
        phases, start_ms = [], self.reached_ms
        for kind, end_ms in ends:
            if kind in ("attempt", "model") or end_ms - start_ms >= _LEAST_WAIT_MS:
                phases.append(
                    Phase(kind=kind, start_ms=start_ms, end_ms=max(start_ms, end_ms), failed=failed)
                )
                start_ms = max(start_ms, end_ms)
        return phases

    def _clip(self, part: Part) -> Part:
        """Keep both ends, and more of the last, which is where a reader follows prints and finds errors."""
        if self.max_chars is None or (excess := len(part.text) - self.max_chars - len(_GAP)) <= 0:
            return part
        head = self.max_chars // 4
        text = part.text[:head] + _GAP + part.text[head + len(_GAP) + excess :]
        cut = part.cut + excess + (0 if part.cut else len(_GAP))
        return part.model_copy(update={"text": text, "cut": cut})


def _as_shown(part: Part) -> Part:
    return part.model_copy(update={"text": plain_text(part.text)}) if part.kind == "prints" else part
