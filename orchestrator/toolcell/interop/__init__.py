"""Lends a toolset to other people's loops and MCP clients, and makes a toolset of their MCP servers."""
