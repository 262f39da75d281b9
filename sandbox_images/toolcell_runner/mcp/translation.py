"""From a server's tools and results to ours."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from toolcell_proto.calls import CallResult, Image
from toolcell_proto.json_schema import members
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import ToolSpec
from toolcell_runner.authoring import ToolFailure
from toolcell_runner.authoring.results import clean_text, failed, returned
from toolcell_runner.mcp.connection import ServerError

_MIN_MEDIA_CHARS = 32  # Anything shorter could occur in ordinary text.


def read_tools(listed: Sequence[Any]) -> list[ToolSpec]:
    tools: dict[str, ToolSpec] = {}
    for tool in map(_read_tool, listed):
        if tools.setdefault(tool.name, tool) is not tool:
            raise ServerError(f"The MCP server lists two tools named {tool.name}.")
    if not tools:
        raise ServerError("The MCP server has no tools. Its prompts and resources cannot be used.")
    return list(tools.values())


def _read_tool(tool: Any) -> ToolSpec:
    if not isinstance(tool, dict):
        raise ServerError("The MCP server lists something that is not a tool.")
    hints = tool.get("annotations")
    try:
        return ToolSpec(
            name=tool.get("name", ""),
            description=tool.get("description") or tool.get("title") or "",
            parameters=tool.get("inputSchema") or {"type": "object"},
            returns=_read_output_schema(tool.get("outputSchema")),
            permissions=_read_hints(hints if isinstance(hints, dict) else {}),
        )
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        raise ServerError(
            f"The MCP server's tool {str(tool.get('name'))[:200]!r} cannot be used. "
            f"In its {problem['loc'][0]}: {problem['msg']}."
        ) from None


def _read_output_schema(schema: Any) -> dict[str, Any] | None:
    """As `read_result` unwraps a value that is not an object, so this does its schema."""
    if not isinstance(schema, dict):
        return None
    if (properties := members(schema, "properties", dict)).keys() != {"result"}:
        return schema
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    return dict(members(properties, "result", dict)) | definitions or None


def _read_hints(hints: Mapping[str, Any]) -> Permissions:
    if hints.get("readOnlyHint") is True or hints.get("destructiveHint") is False:
        return Permissions()
    if hints.get("destructiveHint") is True:
        return Permissions(destructive=True)
    return Permissions(require_approval=True)  # The hints do not say, so `policy.confine` decides.


def read_result(result: Mapping[str, Any]) -> CallResult:
    content, data = result.get("content", []), result.get("structuredContent")
    if not isinstance(content, list):
        raise ServerError("The MCP server's result has no list of content.")
    if isinstance(data, dict) and data.keys() == {"result"} and not result.get("isError"):
        data = data["result"]  # How SDKs wrap a value that is not an object.
    answer = returned(data)
    if answer.error:
        return answer

    media = _Media(keeps_images=not result.get("isError"))
    blocks = [_read_block(block, media) for block in content]
    shown = media.replace_in(answer.output)
    blocks = [clean_text(media.replace_in(block)) for block in blocks]
    if result.get("isError"):
        return failed(ToolFailure("tool_error", "\n".join(blocks), details=shown))
    if data is None:
        return CallResult(output="\n".join(blocks), images=tuple(media.images))
    text = _join(blocks, shown)
    message = None if text == answer.for_model() else text
    return CallResult(output=answer.output, message=message, images=tuple(media.images))


class _Media:
    """A result's binary content. Each piece is kept once, and a label replaces its base64."""

    def __init__(self, *, keeps_images: bool) -> None:
        self.images: list[Image] = []
        self._keeps_images = keeps_images
        self._labels: dict[str, str] = {}

    def label(self, block: Any) -> str | None:
        match block:
            case {"type": "image" | "audio", "data": str(data), "mimeType": str(kind)} | {
                "resource": {"blob": str(data), "mimeType": str(kind)}
            }:
                if data not in self._labels:
                    self._labels[data] = self._take(data, kind)
                return self._labels[data]
        return None

    def replace_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self.label(value) or {key: self.replace_in(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.replace_in(item) for item in value]
        if isinstance(value, str):
            for data, label in self._labels.items():
                if len(data) >= _MIN_MEDIA_CHARS:
                    value = value.replace(data, label)
        return value

    def _take(self, data: str, kind: str) -> str:
        if self._keeps_images:
            with suppress(ValueError):
                self.images.append(Image.model_validate_json(to_json({"data": data, "media_type": kind})))
                return f"[image {len(self.images)}: {kind}]"
        return f"[{kind[:100]} content, left out]"


def _read_block(block: Any, media: _Media) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
            return text
        case {"type": "resource_link", "uri": str(uri)}:
            return f"[link: {uri}]"
    return media.label(block) or "[content of an unknown kind, left out]"


def _join(blocks: list[str], data: Any) -> str:
    """The content and the structured content, or only one of them where the other repeats it."""
    data_text, values = CallResult(output=data).for_model(), [_parse(block) for block in blocks]
    if not blocks or data in (values, blocks) or values == [data]:
        return data_text
    text = "\n".join(blocks)
    inner = next(iter(data.values())) if isinstance(data, dict) and len(data) == 1 else data
    if data in values or inner in (text, blocks):
        return text
    return data_text if values == [inner] else f"{text}\n{data_text}"


def _parse(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return text
