"""Spans by the OpenTelemetry GenAI conventions, where more than one role makes them."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from toolcell_proto.calls import CallResult
from toolcell_proto.spans import Attributes, Span, SpanName, TraceContext

MAX_CONTENT_LENGTH = 32_000  # Collectors drop a whole batch that is too large.
MAX_NAME_LENGTH = 128  # A model can call a tool by any name.


class JobSpans(NamedTuple):
    trace: TraceContext
    own: Sequence[Span]
    workers: Sequence[Span]
    """Those that workers have left in the ledger."""


def as_content(value: object) -> str:
    """A prompt, arguments or a result as an attribute's value."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > MAX_CONTENT_LENGTH:
        return f"{text[:MAX_CONTENT_LENGTH]}… [{len(text) - MAX_CONTENT_LENGTH} more characters]"
    return text


def tool_span(
    context: TraceContext,
    name: str,
    call_id: str,
    arguments: object,
    result: CallResult | None,
    start_ns: int,
    end_ns: int,
    with_content: bool,
) -> Span:
    """The `execute_tool` span. A call that is still running has no result."""
    name = name[:MAX_NAME_LENGTH]
    attributes: Attributes = {
        "gen_ai.operation.name": SpanName.TOOL.value,
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.type": "function",
    }
    if result:
        attributes["toolcell.attempts"] = result.attempts
    if with_content:
        attributes["gen_ai.tool.call.arguments"] = as_content(arguments)
        if result:
            attributes["gen_ai.tool.call.result"] = as_content(result.for_model())
    return Span(
        name=f"{SpanName.TOOL} {name}",
        id=context.span_id,
        parent_id=context.parent_id,
        start_ns=start_ns,
        end_ns=end_ns,
        attributes=attributes,
        error=result.error.kind.value if result and result.error else None,
    )
