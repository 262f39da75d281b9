"""Sandboxes that last from call to call: the code tools' sessions, and MCP servers."""

from toolcell_workers.session.host import Sessions, Visit

__all__ = ["Sessions", "Visit"]
