"""What a raw completion server is sent: the conversation as one text, and the shape of a forced call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_ai import messages as ai

from toolcell_proto.json_schema import relocate

_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}


def chat_messages(instructions: str, history: Sequence[ai.ModelMessage]) -> Iterator[dict[str, Any]]:
    if instructions:
        yield {"role": "system", "content": instructions}
    for message in history:
        if isinstance(message, ai.ModelResponse):
            calls = [
                {"id": call.tool_call_id, "name": call.tool_name, "arguments": call.args_as_dict()}
                for call in message.tool_calls
            ]
            yield {
                "role": "assistant",
                "content": message.text,
                "reasoning_content": message.thinking,
                "tool_calls": calls,
            }
            continue
        for part in message.parts:
            if isinstance(part, ai.UserPromptPart):
                text = part.content if isinstance(part.content, str) else "\n\n".join(map(str, part.content))
                yield {"role": "user", "content": text}
            elif isinstance(part, ai.ToolReturnPart):
                yield {
                    "role": "tool",
                    "tool_call_id": part.tool_call_id,
                    "content": part.model_response_str(),
                }


def thinking_variables(thinking: object) -> dict[str, Any]:
    """The `thinking` setting, under each of the names that templates have for it."""
    if thinking is None:
        return {}
    variables: dict[str, Any] = {"enable_thinking": bool(thinking), "thinking": bool(thinking)}
    if thinking is not True:
        variables["reasoning_effort"] = _EFFORTS.get(str(thinking), thinking) or "low"
    return variables


def call_schema(tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A JSON Schema for one call to any of these tools, in the bare form that every format accepts."""
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": tool["name"]}, "arguments": {"$ref": f"#/$defs/tool{index}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, tool in enumerate(tools)
    ]
    definitions = {
        f"tool{index}": relocate(tool["parameters"], f"#/$defs/tool{index}")
        for index, tool in enumerate(tools)
    }
    return {"anyOf": calls, "$defs": definitions}
