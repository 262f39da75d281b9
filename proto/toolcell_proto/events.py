"""A job's events: what its watchers see, and all that the loop knows of it."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from toolcell_proto.calls import CallError, CallResult
from toolcell_proto.jobs import FinishReason, JobResult, Usage
from toolcell_proto.message import Message
from toolcell_proto.permissions import Permissions
from toolcell_proto.spans import Span, TraceContext

EVENT_ID_PATTERN = r"^[0-9]{1,15}-[0-9]{1,15}$"


class BaseEvent(Message):
    id: str = ""
    """Given by the ledger. Pass it as `after` to resume."""

    @property
    def time_ns(self) -> int:
        """When the ledger recorded the event, to the millisecond."""
        return int(self.id.partition("-")[0]) * 1_000_000


class Started(BaseEvent):
    type: Literal["started"] = "started"
    prompt: str
    images: int = 0
    """How many came with the prompt. The job's spec has them."""


class StepStarted(BaseEvent):
    type: Literal["step"] = "step"
    step: int


class Text(BaseEvent):
    type: Literal["text"] = "text"
    step: int
    text: str


class Thinking(BaseEvent):
    type: Literal["thinking"] = "thinking"
    step: int
    text: str


class StepRestarted(BaseEvent):
    """A repeated step gave another reply: what was shown of this step so far is void."""

    type: Literal["step_restarted"] = "step_restarted"
    step: int


class StepRetried(BaseEvent):
    """A request to the model failed, and will be made again."""

    type: Literal["step_retry"] = "step_retry"
    step: int
    attempt: int
    error: str
    delay_seconds: float = 0
    spans: tuple[Span, ...] = ()


class StepFinished(BaseEvent):
    type: Literal["step_finished"] = "step_finished"
    step: int
    text: str = ""
    usage: Usage = Field(default_factory=Usage)
    """The job's total so far."""
    correction: str | None = None
    """Why the reply was not accepted, as the model is told."""
    corrections: int = 0
    """How many replies in a row have not been accepted."""
    spans: tuple[Span, ...] = ()


class Summarised(BaseEvent):
    """The history no longer fitted the model, which from now on reads a summary of its older turns."""

    type: Literal["summary"] = "summary"
    step: int
    text: str
    messages: int
    """How many messages the summary stands for. The job's record keeps them."""
    usage: Usage = Field(default_factory=Usage)
    """The job's total so far."""
    spans: tuple[Span, ...] = ()


class ToolCalled(BaseEvent):
    type: Literal["tool_call"] = "tool_call"
    call_id: str
    name: str
    arguments: Any
    """A mapping, or the model's text where that is not a JSON object."""
    parent_id: str | None = None
    """The call whose code made this one. The model did not, so it is no part of the history."""


class Request(BaseEvent):
    """A call that waits for someone outside. A sub-agent's is also an event of each job above it."""

    call_id: str
    name: str
    arguments: Any
    agent: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """If a sub-agent asks: the tool names that lead to it, such as `researcher/reader`."""

    @property
    def full_name(self) -> str:
        return f"{self.agent}/{self.name}" if self.agent else self.name


class ToolRequested(Request):
    """A call of one of the caller's tools waits for `job.answer`."""

    type: Literal["tool_request"] = "tool_request"


class AgentStarted(BaseEvent):
    """A call has started a sub-agent, whose job has events of its own."""

    type: Literal["agent_started"] = "agent_started"
    call_id: str
    name: str
    job_id: str


class ToolOutput(BaseEvent):
    """What a running tool has printed."""

    type: Literal["tool_output"] = "tool_output"
    call_id: str
    stream: Literal["stdout", "stderr"]
    text: str


class ToolRetried(BaseEvent):
    type: Literal["tool_retry"] = "tool_retry"
    call_id: str
    name: str
    attempt: int
    """The attempt that failed."""
    error: CallError
    delay_seconds: float = 0
    spans: tuple[Span, ...] = ()


class ToolFinished(BaseEvent):
    type: Literal["tool_result"] = "tool_result"
    call_id: str
    name: str
    result: CallResult
    spans: tuple[Span, ...] = ()


class ApprovalRequested(Request):
    type: Literal["approval"] = "approval"
    reason: str
    permissions: Permissions
    deadline: float | None = None
    """If code waits for this call: the Unix time at which it is denied, unless a person has decided."""


class ApprovalDecided(BaseEvent):
    type: Literal["decision"] = "decision"
    call_id: str
    name: str
    arguments: Any
    approved: bool
    by: str
    reason: str | None = None

    @property
    def denial(self) -> str:
        """What the call's maker is told if it is denied."""
        return f"A person denied this call{f': {self.reason}' if self.reason else '.'}"


class JobRetried(BaseEvent):
    """The job had ended, and goes on. This stands in the place of its earlier `finish`."""

    type: Literal["job_retry"] = "job_retry"
    attempt: int
    """The number of the attempt that begins."""
    finish_reason: FinishReason
    error: str | None = None
    usage: Usage
    ending_id: str
    """The id of the `finish` event that this replaces."""
    trace: TraceContext
    """The span of the attempt that ended. The next attempt's spans go beneath it."""
    step: int = 0
    """The last step that counts. It is 0 if the job had made no call, and so starts over."""
    correction: str | None = None
    """What the model is told first, if anything."""

    @property
    def next_trace(self) -> TraceContext:
        return self.trace.child("retry")


class Finished(BaseEvent):
    type: Literal["finish"] = "finish"
    result: JobResult


Event = Annotated[
    Started
    | StepStarted
    | Text
    | Thinking
    | StepRestarted
    | StepRetried
    | StepFinished
    | Summarised
    | ToolCalled
    | ToolRequested
    | AgentStarted
    | ToolOutput
    | ToolRetried
    | ToolFinished
    | ApprovalRequested
    | ApprovalDecided
    | JobRetried
    | Finished,
    Field(discriminator="type"),
]


@cache
def event_adapter() -> TypeAdapter[Event]:
    return TypeAdapter(Event)
