"""The span of one request to a model, by the OpenTelemetry GenAI conventions."""

import time
from collections.abc import Mapping

from toolcell.models.exchange import ChatRequest, Fault, Reply
from toolcell.models.specs import SAMPLING_SETTINGS, model_name, provider_of
from toolcell.trace.spans import REPEATED
from toolcell_proto.spans import Attributes, Span, SpanName, TraceContext, new_span_id
from toolcell_runtime.telemetry import as_content
from toolcell_runtime.telemetry.usage import usage_attributes


def chat_span(
    trace: TraceContext,
    request: ChatRequest,
    outcome: Reply | Fault,
    start_ns: int,
    content: Mapping[str, object],
    *,
    repeated: bool,
) -> Span:
    model = model_name(request.model)
    attributes: Attributes = {
        "gen_ai.operation.name": SpanName.CHAT.value,
        "gen_ai.provider.name": provider_of(request.model).otel_name,
        "gen_ai.request.model": model,
        **{
            f"gen_ai.request.{name}": request.settings[name]
            for name in SAMPLING_SETTINGS
            if name in request.settings
        },
        **{f"gen_ai.{name}": as_content(value) for name, value in content.items() if value},
    }
    if repeated:
        attributes[REPEATED] = True
    if isinstance(outcome, Reply):
        attributes["gen_ai.response.model"] = outcome.model or model
        attributes["gen_ai.response.finish_reasons"] = [outcome.finish_reason]
        if outcome.id:
            attributes["gen_ai.response.id"] = outcome.id
    if isinstance(outcome, Reply) or outcome.usage.requests:
        attributes |= usage_attributes(outcome.usage)
    return Span(
        name=f"{SpanName.CHAT} {model}",
        id=new_span_id(),
        parent_id=trace.span_id,
        start_ns=start_ns,
        end_ns=time.time_ns(),
        attributes=attributes,
        error=outcome.kind if isinstance(outcome, Fault) else None,
    )
