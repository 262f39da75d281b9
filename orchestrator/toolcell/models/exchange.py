"""What the loop asks of a model and what it gets back, in terms that no provider owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

from toolcell_proto.jobs import ModelSpec, Usage
from toolcell_runtime.prices import Price

Delta = tuple[Literal["text", "thinking"], str]


@dataclass(frozen=True)
class OfferedTool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    is_output: bool = False
    """Calling it gives the final answer, so no request follows."""


@dataclass(frozen=True)
class ChatRequest:
    """All that a model is sent besides the history."""

    model: ModelSpec
    instructions: str | None = None
    tools: Sequence[OfferedTool] = ()
    hosted_tools: Sequence[str] = ()
    tool_choice: str = "auto"
    settings: Mapping[str, Any] = field(default_factory=dict)
    price: Price | None = None
    """The operator's, if one is stated for the model."""


class Ending(Enum):
    COMPLETE = auto()
    PAUSED = auto()  # A hosted tool is unfinished, and the model wants the same history again.
    MALFORMED = auto()  # The model tried to write a call, and it cannot be read.
    TRUNCATED = auto()
    BLOCKED = auto()


@dataclass(frozen=True)
class RequestedCall:
    name: str
    arguments: str
    """The model's text, which need not be JSON."""


@dataclass(frozen=True)
class Reply:
    ending: Ending = Ending.COMPLETE
    text: str = ""
    calls: Sequence[RequestedCall] = ()
    usage: Usage = field(default_factory=lambda: Usage(requests=1))
    detail: str = ""
    """The provider's own words on how the reply ended."""
    finish_reason: str = "stop"
    """In the words of the OpenTelemetry conventions."""
    model: str | None = None
    id: str | None = None
    overflow: bool = False
    """It was cut off because it filled the model's context window."""


@dataclass(frozen=True)
class Fault:
    """A request that brought no reply."""

    kind: str
    message: str
    transient: bool = False
    rate_limited: bool = False
    retry_after_seconds: float | None = None
    overflow: bool = False
    """The request was more than the model can take."""
    usage: Usage = field(default_factory=Usage)
    """What the provider had counted before it failed."""
