"""The stack that a benchmark runs on, and what the machine says of its processes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tests.support.stack import Stack
from toolcell import Toolset

NO_TELEMETRY = {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}

ADD = '''
from toolcell import tool

@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
'''


@contextmanager
def running_stack(env: dict[str, str] | None = None, **options: Any) -> Iterator[Stack]:
    """Default settings, and a Redis that syncs every write."""
    with (
        tempfile.TemporaryDirectory(prefix="toolcell-benchmark-") as folder,
        closing(Stack(Path(folder), NO_TELEMETRY | (env or {}), **options)) as stack,
    ):
        yield stack


def write_tools(stack: Stack, source: str, name: str = "tools") -> Path:
    path = stack.folder / f"{name}.py"
    path.write_text(source)
    return path


def add(tools: Toolset) -> None:
    assert tools.call("add", {"a": 15, "b": 27}).output == 42


def busy_seconds() -> float:
    """CPU time used by the whole machine so far: the kernel, the engine and the sandboxes included."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def memory_mb(pid: int, measure: str = "Rss") -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{measure}:")) / 1024
