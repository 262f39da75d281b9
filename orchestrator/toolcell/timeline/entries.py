"""What a timeline is made of."""

from enum import StrEnum
from typing import Literal

from pydantic import ConfigDict

from toolcell_proto.calls import Image
from toolcell_proto.message import Message


class State(StrEnum):
    HELD = "held"  # Behind another call of its batch.
    QUEUED = "queued"
    RUNNING = "running"
    BACKOFF = "backoff"
    NEEDS_APPROVAL = "needs_approval"
    NEEDS_ANSWER = "needs_answer"
    DELEGATED = "delegated"  # To a sub-agent.

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    DENIED = "denied"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"  # It was cut short, and may have had its effect.


EntryKind = Literal["prompt", "step", "retry", "call", "output"]
PhaseKind = Literal["held", "queued", "backoff", "approval", "answer", "agent", "model", "attempt"]
PartKind = Literal["argument", "text", "thinking", "summary", "prints", "result", "error", "notice"]


class _Documented(Message):
    model_config = ConfigDict(use_attribute_docstrings=True)  # For the OpenAPI document.


class Phase(_Documented):
    """A stretch of an entry's time, in Unix milliseconds. Each begins where the one before it ends."""

    kind: PhaseKind
    start_ms: int
    end_ms: int | None
    """Null while it lasts."""
    failed: bool = False


class Part(_Documented):
    """A piece of text to show, such as one argument, or what one attempt printed."""

    kind: PartKind
    label: str
    text: str
    is_string: bool = False
    """The text is a string argument as it is, and not JSON."""
    cut: int = 0
    """How many characters were left out of its middle."""


class Approval(_Documented):
    reason: str
    powers: tuple[str, ...]
    """What the tool may do, such as `destructive` or `network: example.com`."""
    deadline: float | None = None
    """The Unix time at which the call is denied, unless a person has decided."""


class Decision(_Documented):
    approved: bool
    by: str
    reason: str | None = None


class Entry(_Documented):
    """The prompt, a step of the model, a call, or the job's structured output."""

    id: str
    position: int
    """Its place among the job's entries."""
    kind: EntryKind
    name: str
    state: State
    label: str
    """The state in words, such as "exit code 1"."""
    is_open: bool
    waiting: str | None = None
    """What it is waiting for, worded to follow "waiting for"."""
    parent_id: str | None = None
    """The call whose code, or whose sub-agent, made this one."""
    job_id: str | None = None
    """The job of the sub-agent that this call started, or that made this call."""
    approval: Approval | None = None
    decision: Decision | None = None
    phases: tuple[Phase, ...] = ()
    parts: tuple[Part, ...] | None = None
    """Null if they have not changed since the event that the reader named."""
    image_count: int = 0
    images: tuple[Image, ...] = ()
    """Only in an entry that is read whole."""
