"""Calls a second as workers are added, and the most that one worker process and one Redis take."""

import argparse
import itertools
import os
import time
from pathlib import Path

from benchmarks.machine import ADD, running_stack, write_tools
from benchmarks.report import print_table
from toolcell import Toolset

SLOTS = 16
NAP_SECONDS = 0.5
TOOLS = f"""{ADD}
import time

@tool(memory="64MB", disk="1MB")
def nap(a: int, b: int) -> int:
    time.sleep({NAP_SECONDS})
    return a + b
"""
# Python runs this as it starts a worker. All of a call's path is then real, up to the sandbox.
WITHOUT_SANDBOX = """
from toolcell_proto.calls import CallResult
from toolcell_workers.executor import Executor, Outcome

Executor.run = lambda *_, **__: Outcome(CallResult(output=42))
"""


def run_calls(tools: Toolset, name: str, count: int) -> float:
    """Returns calls a second."""
    start = time.perf_counter()
    for result in tools.map(name, itertools.repeat({"a": 15, "b": 27}, count), ahead=256):
        assert result.output == 42, result.error
    return count / (time.perf_counter() - start)


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def more_workers(scale: float) -> None:
    rows = []
    with running_stack(workers=0, orchestrators=0) as stack:
        for count in (1, 2, 4):
            while len(stack.workers) < count:
                stack.start_role("worker", "--concurrency", SLOTS)
            tools, most = stack.client().load(write_tools(stack, TOOLS)), count * SLOTS / NAP_SECONDS
            run_calls(tools, "nap", round(most * 8 * scale))  # Each slot starts a container.
            rate = run_calls(tools, "nap", round(most * 8 * scale))
            rows.append((count, count * SLOTS, f"{rate:.0f}", f"{rate / most:.0%}"))
    print_table(("Workers", "Slots", f"Calls of {NAP_SECONDS} s, a second", "Of what the slots allow"), rows)


def ceilings(scale: float) -> None:
    count = round(15_000 * scale)
    with running_stack(workers=0, orchestrators=0) as stack:
        (stack.folder / "sitecustomize.py").write_text(WITHOUT_SANDBOX)
        worker = stack.start_role("worker", env={"PYTHONPATH": str(stack.folder)})
        tools = stack.client().load(write_tools(stack, TOOLS))
        pids = {"The worker": worker.pid, "Redis": stack.redis.process.pid, "The client": os.getpid()}
        run_calls(tools, "nap", 500)
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        rate = run_calls(tools, "nap", count)
        spent = {name: (cpu_seconds(pid) - before[name]) / count for name, pid in pids.items()}
    print_table(
        (
            f"With no sandbox, at {rate:,.0f} calls a second",
            "CPU a call",
            "Cores busy",
            "A whole core would take",
        ),
        (
            (name, f"{each * 1000:.2f} ms", f"{each * rate:.2f}", f"{1 / each:,.0f}/s")
            for name, each in spent.items()
        ),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (more_workers, ceilings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    for name in [options.part] if options.part else parts:
        parts[name](options.scale)
