"""Spans as plain data. The ledger keeps them for `toolcell trace`, and `telemetry` exports them."""

import hashlib
import os
from enum import StrEnum
from typing import Self

from pydantic import Field

from toolcell_proto.message import Message

Attributes = dict[str, str | int | float | bool | list[str]]


class SpanName(StrEnum):
    # The GenAI conventions' operations. The agent's, model's or tool's name follows these.
    AGENT = "invoke_agent"
    CHAT = "chat"
    TOOL = "execute_tool"

    LOAD = "load toolset"
    APPROVAL_WAIT = "approval wait"
    ANSWER_WAIT = "answer wait"
    QUEUE_WAIT = "queue wait"
    RETRY_WAIT = "retry wait"
    ATTEMPT = "attempt"
    IMAGE_BUILD = "image build"
    COLD_START = "cold start"
    SESSION_WAKE = "session wake"
    WORKSPACE_SYNC = "workspace sync"
    SANDBOX = "sandbox"
    CONNECT = "connect"


class Span(Message):
    name: str
    id: str
    parent_id: str | None
    start_ns: int
    end_ns: int
    attributes: Attributes = Field(default_factory=dict)
    error: str | None = None
    """The kind of failure, if it failed."""


class TraceContext(Message):
    """The place in a trace of a job's or a call's own span, chosen before any process works on it."""

    trace_id: str
    span_id: str
    parent_id: str | None = None
    sampled: bool | None = None
    """The caller's sampling decision, where the caller had a span."""

    @classmethod
    def new(cls) -> Self:
        return cls(trace_id=os.urandom(16).hex(), span_id=new_span_id())

    def child(self, name: str) -> Self:
        """The place of a span beneath this one. Every process derives the same from the same name."""
        span_id = hashlib.sha256(f"{self.span_id}{name}".encode()).hexdigest()[:16]
        return self.model_copy(update={"span_id": span_id, "parent_id": self.span_id})


def new_span_id() -> str:
    return os.urandom(8).hex()
