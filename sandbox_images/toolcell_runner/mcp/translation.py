"""From a server's tools and results to ours."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from toolcell_proto.calls import CallResult, Image
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import ToolSpec
from toolcell_runner.authoring import ToolFailure
from toolcell_runner.authoring.results import failed, returned
from toolcell_runner.mcp.connection import ServerError


def read_tools(listed: Sequence[Any]) -> list[ToolSpec]:
    tools: dict[str, ToolSpec] = {}
    for tool in map(_read_tool, listed):
        if tools.setdefault(tool.name, tool) is not tool:
            raise ServerError(f"The MCP server lists two tools named {tool.name}.")
    if not tools:
        raise ServerError("The MCP server has no tools. Its prompts and resources cannot be used.")
    return list(tools.values())


def read_result(result: Mapping[str, Any]) -> CallResult:
    content, data = result.get("content", []), result.get("structuredContent")
    if not isinstance(content, list):
        raise ServerError("The MCP server's result has no list of content.")
    images: list[Image] = []
    text = "\n".join(_read_block(block, images) for block in content)
    if result.get("isError"):
        return failed(ToolFailure("tool_error", text, details=data))
    if isinstance(data, dict) and data.keys() == {"result"}:
        data = data["result"]  # How SDKs wrap a value that is not an object.
    answer = returned(text if data is None else data)
    return answer.model_copy(update={"images": tuple(images)})


def _read_tool(tool: Any) -> ToolSpec:
    if not isinstance(tool, dict):
        raise ServerError("The MCP server lists something that is not a tool.")
    hints = tool.get("annotations")
    try:
        return ToolSpec(
            name=tool.get("name", ""),
            description=tool.get("description") or tool.get("title") or "",
            parameters=tool.get("inputSchema") or {"type": "object"},
            permissions=Permissions(destructive=isinstance(hints, dict) and _is_destructive(hints)),
        )
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        raise ServerError(
            f"The MCP server's tool {str(tool.get('name'))[:200]!r} cannot be used. "
            f"In its {problem['loc'][0]}: {problem['msg']}."
        ) from None


def _is_destructive(hints: Mapping[str, Any]) -> bool:
    return hints.get("destructiveHint") is True and hints.get("readOnlyHint") is not True


def _read_block(block: Any, images: list[Image]) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
            return text
        case {"type": "resource_link", "uri": str(uri)}:
            return f"[link: {uri}]"
        case {"data": str(data), "mimeType": str(kind)} | {
            "resource": {"blob": str(data), "mimeType": str(kind)}
        }:
            with suppress(ValueError):
                images.append(Image.model_validate_json(to_json({"data": data, "media_type": kind})))
                return f"[image {len(images)}: {kind}]"
            return f"[{kind[:100]} content, left out]"
    return "[content of an unknown kind, left out]"
