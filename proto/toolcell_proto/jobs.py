"""A job: an agent, a prompt, and how it ended."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import Field

from toolcell_proto.calls import CallError, CallResult, ErrorKind, Image
from toolcell_proto.message import Message
from toolcell_proto.spans import TraceContext
from toolcell_proto.tools import ToolsetSpec, ToolSpec

ApprovalRule = Literal["allow", "ask", "deny"]


class ModelSpec(Message):
    """Which model to ask. Keys and endpoints are the operator's, so they have no place here."""

    name: str
    """`provider:model`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """What this kind of model needs besides, such as a scripted model's script."""


class AgentSpec(Message):
    model: ModelSpec
    name: str = "agent"
    instructions: str | None = None
    toolsets: tuple[ToolsetSpec, ...] = ()
    hosted_tools: tuple[str, ...] = ()
    max_steps: int = Field(default=20, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    """The job's budget, of input and output together."""
    max_cost: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The job's budget, in US dollars."""
    tool_choice: str = "auto"
    approval: dict[str, ApprovalRule] = Field(default_factory=dict)
    output_schema: dict[str, Any] | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    caller_tools: tuple[ToolSpec, ...] = ()
    """These run in no sandbox. The caller gives their results."""
    agents: tuple["SubAgent", ...] = ()

    def walk(self, path: str = "") -> Iterator[tuple[str, "AgentSpec"]]:
        """This agent and each beneath it, with the tool names that lead there, each followed by a slash."""
        yield path, self
        for each in self.agents:
            yield from each.agent.walk(f"{path}{each.name}/")

    @property
    def all_toolsets(self) -> list[ToolsetSpec]:
        """Its own toolsets and those of its sub-agents."""
        return [toolset for _, agent in self.walk() for toolset in agent.toolsets]

    @property
    def session_ids(self) -> list[str]:
        """The sessions that its tools were taken from, and not those that a job opens for itself."""
        toolsets = (each for toolset in self.all_toolsets for each in (toolset, *toolset.calls))
        return [each.session_id for each in toolsets if each.session_id]


class SubAgent(Message):
    name: str
    """The name of the tool that starts it."""
    description: str
    agent: AgentSpec


class Budget(Message):
    max_tokens: int | None
    max_cost: float | None


class JobSpec(Message):
    id: str
    tenant: str
    agent: AgentSpec
    prompt: str
    """The text of the prompt, without its images."""
    prompt_parts: tuple[str | Image, ...] = ()
    """The whole prompt in order, if it has images."""
    history_length: int = 0
    """How many of the job's messages were imported."""
    history_digest: str | None = None
    context: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    """The caller's own fields, for exports. Neither the model nor a tool sees them."""
    first_limits: dict[str, Any] = Field(default_factory=dict)
    """The original value of each of the agent's limits that a retry has raised."""
    group: str | None = None
    key: str | None = None
    files_digest: str | None = None
    """For a job with a key: the digest of the files that it was submitted with."""
    after: str | None = None
    """The job whose messages and workspace this one continues."""
    conversation_id: str
    """The id of the first job in that chain."""
    parent_id: str | None = None
    """The job that this one is a sub-agent of."""
    agent_path: str | None = None
    """Of a sub-agent: the tool names that lead to it, with slashes between them."""
    workspace_id: str | None = None
    """Of a sub-agent: the workspace of the job at the top, which it shares."""
    budgets_above: tuple[Budget, ...] = ()
    """The budgets of the jobs above it, nearest first."""
    rules_above: tuple[dict[str, ApprovalRule], ...] = ()
    """The approval rules of the agents above it. What one of them denies stays denied."""
    trace: TraceContext

    @property
    def budgets(self) -> tuple[Budget, ...]:
        """Every budget that the job must keep to, its own first."""
        return Budget(max_tokens=self.agent.max_tokens, max_cost=self.agent.max_cost), *self.budgets_above

    @property
    def images(self) -> int:
        return sum(isinstance(part, Image) for part in self.prompt_parts)


class OutsideCall(Message):
    """A call that takes no sandbox. Its result comes from its `job`, or without one from the caller."""

    id: str
    name: str
    job: JobSpec | None = None


def job_id_of(call_id: str) -> str:
    return call_id.partition(".")[0]


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"  # For a person's decision, or the caller's answer.
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in (JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.CANCELLED)


class FinishReason(StrEnum):
    STOP = "stop"
    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    MAX_COST = "max_cost"
    GROUP_BUDGET = "group_budget"
    TRUNCATED = "truncated"
    BLOCKED = "blocked"
    EMPTY = "empty"
    ERROR = "error"
    CANCELLED = "cancelled"


# What the parent's model reads. The job's own error says to raise a limit, which a model cannot do.
_CAUSES_FOR_PARENT = {
    FinishReason.MAX_STEPS: "It used all its steps. A smaller task may fit.",
    FinishReason.MAX_TOKENS: "It reached a limit on tokens.",
    FinishReason.MAX_COST: "It reached a limit on cost.",
    FinishReason.GROUP_BUDGET: "The budget of its group is spent.",
    FinishReason.TRUNCATED: "Its reply was cut off. Ask for less.",
}


class Usage(Message):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The input tokens that the provider read from its cache."""
    thinking_tokens: int = 0
    """The output tokens that were spent on thinking."""
    cost: float | None = None
    """In US dollars. None if a request's price is not known, or there has been no request."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Self) -> Self:
        costs = [usage.cost for usage in (self, other) if usage.requests]
        known = [cost for cost in costs if cost is not None]
        counts = {name: count + getattr(other, name) for name, count in self if name != "cost"}
        return type(self)(**counts, cost=sum(known) if known and known == costs else None)


class JobResult(Message):
    finish_reason: FinishReason
    text: str = ""
    output: Any = None
    usage: Usage = Field(default_factory=Usage)
    error: str | None = None
    messages: tuple[dict[str, Any], ...] = ()
    """The whole conversation. `job.result()` fills it in; the last event lacks it."""
    job_id: str = ""
    trace_id: str = ""

    @property
    def ok(self) -> bool:
        return self.finish_reason is FinishReason.STOP

    def as_call_result(self, *, is_structured: bool) -> CallResult:
        """What the parent of a sub-agent gets."""
        if self.ok:
            return CallResult(output=self.output if is_structured else self.text)
        cause = _CAUSES_FOR_PARENT.get(self.finish_reason, self.error)
        message = f"The sub-agent gave no answer, and what it did is not undone. {cause}"
        error = CallError(kind=ErrorKind.FAILED, code=self.finish_reason, message=message, may_have_run=True)
        return CallResult(error=error)
