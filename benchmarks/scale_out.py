"""Calls a second as workers are added, and the most that one worker process and one Redis take."""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.machine import ADD, add, running_stack, write_tools
from benchmarks.report import print_table
from toolcell import Client, Toolset

SLOTS = 16
NAP_SECONDS = 0.5
_MOST_WARM_UPS = 30
# The low limit lets 64 calls fit on one machine. It also has each sandbox check its memory every 12 ms or so,
# which is half of the CPU that such a call costs there.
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
    return time.clock_gettime(~pid << 3 | 2)  # What Linux's clock_getcpuclockid(3) gives.


@contextmanager
def without_sandbox() -> Iterator[tuple[Toolset, dict[str, int]]]:
    """Warm tools on a stack of their own, and the ids of its processes."""
    with running_stack(workers=0, orchestrators=0) as stack:
        (stack.folder / "sitecustomize.py").write_text(WITHOUT_SANDBOX)
        worker = stack.start_role("worker", env={"PYTHONPATH": str(stack.folder)})
        tools = stack.client().load(write_tools(stack, TOOLS))
        run_calls(tools, "add", 500)
        yield tools, {"The worker": worker.pid, "Redis": stack.redis.process.pid, "The client": os.getpid()}


def cpu_spent(pids: dict[str, int], run: Callable[[], object]) -> dict[str, float]:
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    run()
    return {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}


class RedisCpu(NamedTuple):
    """Seconds of Redis's CPU for one direct call."""

    one_at_a_time: float
    under_load: float


def redis_cpu_per_call(scale: float = 1) -> RedisCpu:
    """Starts its own stack. The sandbox is left out, or the cores would limit the load on Redis."""
    few, many = max(1, round(1500 * scale)), max(1, round(15_000 * scale))
    with without_sandbox() as (tools, pids):
        alone = cpu_spent(pids, lambda: [add(tools) for _ in range(few)])
        loaded = cpu_spent(pids, lambda: run_calls(tools, "add", many))
    return RedisCpu(alone["Redis"] / few, loaded["Redis"] / many)


def warm_up(client: Client, tools: Toolset, slots: int) -> None:
    """Until each slot has a container. Calls share the first few meanwhile, so a count of calls won't do."""
    for _ in range(_MOST_WARM_UPS):
        run_calls(tools, "nap", 4 * slots)
        if all(sum(role.sandboxes.values()) >= SLOTS for role in client.status().roles):
            return
    print(f"Some of the {slots} slots have no container yet, so their row includes starting those.")


def more_workers(scale: float) -> None:
    rows = []
    with running_stack(workers=0, orchestrators=0) as stack:
        for count in (1, 2, 4):
            while len(stack.workers) < count:
                stack.start_role("worker", "--concurrency", SLOTS)
            client, most = stack.client(), count * SLOTS / NAP_SECONDS
            tools = client.load(write_tools(stack, TOOLS))
            warm_up(client, tools, count * SLOTS)
            rate = run_calls(tools, "nap", round(most * 8 * scale))
            rows.append((count, count * SLOTS, f"{rate:.0f}", f"{rate / most:.0%}"))
    print_table(("Workers", "Slots", f"Calls of {NAP_SECONDS} s, a second", "Of what the slots allow"), rows)


def ceilings(scale: float) -> None:
    count = round(15_000 * scale)
    with without_sandbox() as (tools, pids):
        start = time.perf_counter()
        totals = cpu_spent(pids, lambda: run_calls(tools, "add", count))
        rate = count / (time.perf_counter() - start)
    spent = {name: seconds / count for name, seconds in totals.items()}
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
