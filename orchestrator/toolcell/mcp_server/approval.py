"""Asks the person behind an MCP client whether a call may run."""

import hashlib
import json
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from toolcell.timeline.parts import spell_out
from toolcell_proto.events import ApprovalRequested
from toolcell_runtime.terminal import escape_controls

DENIED = "A person denied this call."

# A box to tick, since some clients accept an empty form without showing it.
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run it", "default": False}},
    "required": ["approve"],
}


def can_ask(context: ServerRequestContext[Any]) -> bool:
    capabilities = context.session.client_capabilities
    asking = capabilities.elicitation if capabilities else None
    return asking is not None and (asking.form is not None or asking.url is None)


async def seek_approval(
    context: ServerRequestContext[Any],
    params: types.CallToolRequestParams,
    nested: ApprovalRequested | None = None,
) -> types.InputRequiredResult | str | None:
    """None if the person agreed, the reason if not, or a question for the client to answer in a new call.

    The question is about the client's own call, or about the `nested` one that its code has made.
    """
    call, call_id = (nested, nested.call_id) if nested else (params, None)
    if not can_ask(context):
        return f"{call.name} needs a person's approval, and this MCP client cannot ask for it (elicitation)."

    arguments = json.dumps(call.arguments or {}, ensure_ascii=False, sort_keys=True)
    question = spell_out(escape_controls(f"Run {call.name} with {arguments}?"))
    if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
        # The key ties an answer to the question that was shown, and to one of a cell's calls.
        key = hashlib.sha256(f"{call_id}{question}".encode()).hexdigest()
        if (answer := (params.input_responses or {}).get(key)) is None:
            form = types.ElicitRequestFormParams(message=question, requested_schema=_FORM)
            return types.InputRequiredResult(
                input_requests={key: types.ElicitRequest(params=form)}, request_state=call_id
            )
    else:
        try:
            answer = await context.session.elicit_form(question, _FORM, context.request_id)
        except MCPError as error:
            return f"{call.name} needs a person's approval, and asking for it failed: {error}"

    match answer:
        case types.ElicitResult(action="accept", content={"approve": True}):
            return None
    return DENIED
