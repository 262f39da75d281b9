"""Makes an unmodified stdio MCP server answer a sandbox's calls. The server is a process of the child's."""
