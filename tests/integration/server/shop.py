"""The tools that the server's tests upload."""

import os
from pathlib import Path

from toolcell import Permissions, ToolContext, ToolFailure, tool


@tool
def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


@tool
def draw_lot() -> str:
    """Something new each time."""
    return os.urandom(8).hex()


@tool(permissions=Permissions(filesystem=True))
def copy(source: str, target: str) -> str:
    """Copy a file."""
    Path(target).write_bytes(Path(source).read_bytes())
    return target


@tool(permissions=Permissions(destructive=True, scopes=["payments"]))
def refund(order: int, note: str = "") -> str:
    """Refund an order."""
    print("refunding", order)
    return f"refunded {order}"


@tool(retries=1, permissions=Permissions(filesystem=True))
def spread(ctx: ToolContext, text: str) -> str:
    """Put the text wherever a tool can."""
    print(text)
    if ctx.attempt == 1:
        raise ToolFailure("busy", text, retryable=True)
    Path("<img src=x onerror=alert(1)>.html").write_text(text)
    return text
