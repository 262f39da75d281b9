"""Serves toolsets to one MCP client. Each call goes through the queue to a sandbox, like any other."""

from toolcell.mcp_server.stdio import serve_toolsets
from toolcell.mcp_server.tool_server import Loaded

__all__ = ["Loaded", "serve_toolsets"]
