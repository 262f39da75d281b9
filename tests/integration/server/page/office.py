"""The tools of the jobs that the page's tests look at."""

import base64
import time
from pathlib import Path

from toolcell import Permissions, ToolContext, ToolFailure, tool

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
SCRIPT = "<script>top.document.title = 'ran'</script>"


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool(permissions=Permissions(destructive=True))
def pay(note: str = "", seconds: float = 0) -> str:
    """Pay someone."""
    print("paying", flush=True)
    time.sleep(seconds)
    return "paid"


@tool(timeout=1, permissions=Permissions(destructive=True))
def wire() -> None:
    """Never answer in time."""
    time.sleep(60)


@tool(retries=1)
def flaky(ctx: ToolContext) -> None:
    """Fail each time."""
    print(f"words of attempt {ctx.attempt}")
    raise ToolFailure("busy", "The bank is busy.", details={"branch": 7}, retryable=True)


@tool
def chatter(lines: int) -> None:
    """Print in bursts, and then hang."""
    for number in range(1, lines + 1):
        print(f"line {number}", flush=True)
        time.sleep(0.5 if number % 500 == 0 else 0)
    time.sleep(60)


@tool(permissions=Permissions(filesystem=True))
def write_files(count: int) -> None:
    """Write pictures, a page and many notes."""
    Path("chart.png").write_bytes(base64.b64decode(PIXEL))
    Path("drawing.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7">{SCRIPT}</svg>'
    )
    Path("index.html").write_text(SCRIPT)
    Path("model.bin").write_bytes(b"\0\1\2")
    for number in range(count):
        Path(f"note {number:03}.txt").write_text(f"\ufeffcafé\r\nnumber {number}")
