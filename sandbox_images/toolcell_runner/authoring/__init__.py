"""What a tool file imports, on the host and in a sandbox alike. It needs only pydantic."""

from toolcell_proto.calls import Image
from toolcell_proto.permissions import Permissions
from toolcell_runner.authoring.context import ToolContext, ToolFailure
from toolcell_runner.authoring.tools import Tool, tool, tool_of

__all__ = ["Image", "Permissions", "Tool", "ToolContext", "ToolFailure", "tool", "tool_of"]
