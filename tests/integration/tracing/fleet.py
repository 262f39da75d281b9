# /// script
# dependencies = ["opentelemetry-sdk"]
# ///
"""The tools of the traced job."""

import time
import urllib.request
from pathlib import Path

from opentelemetry import trace

from toolcell import Permissions, ToolContext, ToolFailure, tool

tracer = trace.get_tracer("fleet")


@tool(retries=1, idempotent=True, permissions=Permissions(network=True, filesystem=True))
def fetch(ctx: ToolContext, url: str) -> str:
    """Save a page. The first attempt fails."""
    if ctx.attempt == 1:
        raise ToolFailure("busy", "Try again.", retryable=True)
    with tracer.start_as_current_span("download"):
        Path("page.txt").write_bytes(urllib.request.urlopen(url).read())
    return "saved"


@tool(permissions=Permissions(destructive=True))
def retire(ship: str) -> str:
    """Take a ship out of service."""
    return f"retired {ship}"


@tool
def chatter(count: int) -> None:
    """Make many spans."""
    for _ in range(count):
        with tracer.start_as_current_span("chatter"):
            pass


@tool(idempotent=True)
def drift() -> None:
    """Take longer than any test."""
    print("Adrift.", flush=True)
    time.sleep(600)
