"""A toolset as functions or schemas for other loops, and an MCP server as a toolset."""
