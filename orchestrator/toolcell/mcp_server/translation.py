"""From our tools and results to MCP's."""

from base64 import b64encode

from mcp import types

from toolcell.schemas.portable import portable
from toolcell_proto.calls import CallResult
from toolcell_proto.tools import ToolSpec


def describe_tool(name: str, tool: ToolSpec) -> types.Tool:
    permissions = tool.permissions
    has_effects = permissions.network or permissions.filesystem is True or permissions.asks_by_default
    return types.Tool(
        name=name,
        description=tool.description,
        input_schema=portable(tool.parameters),
        annotations=types.ToolAnnotations(
            read_only_hint=not has_effects,
            destructive_hint=permissions.destructive,
            idempotent_hint=tool.idempotent,
            open_world_hint=bool(permissions.network or permissions.packages),
        ),
    )


def as_reply(result: CallResult) -> types.CallToolResult:
    images = [
        types.ImageContent(data=b64encode(image.data).decode(), mime_type=image.media_type)
        for image in result.images
    ]
    # Older protocol versions allow only an object. An MCP server's output may repeat its images as base64.
    is_structured = isinstance(result.output, dict) and not (result.message and images)
    # A client may give its model only the structured content.
    notices = {"toolcell_notices": texts} if (texts := result.notices_for_model()) else {}
    return types.CallToolResult(
        content=[types.TextContent(text=result.for_model()), *images],
        structured_content=result.output | notices if is_structured else None,
        is_error=not result.ok,
    )
