"""The stack under overload: large results, many calls at once, a heavy tenant, a long conversation."""

import argparse
import asyncio
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event
from pathlib import Path

from benchmarks.machine import ADD, add, busy_seconds, running_stack, write_tools
from benchmarks.report import ms, print_table, seconds_for
from tests.support.stack import Stack, eventually
from toolcell import Agent, AsyncClient, Client, ScriptedModel, Toolset
from toolcell_runtime.settings import Settings

RESULT_BYTES = 500_000
PAYLOAD_BYTES = 10_000_000
TURN_BYTES = 10_000
OPEN_FILES = 256
ROUNDS = 4  # The tenants are measured apart and together in turn, so that a drift affects both alike.

TOOLS = f"""{ADD}
import os

@tool
def produce(size: int) -> str:
    return os.urandom(size // 2).hex()

@tool
def measure(text: str) -> int:
    return len(text)
"""

PROCESSES = multiprocessing.get_context("spawn")


def unique_text(size: int) -> str:
    """Equal values could be stored once, which would flatter the figures."""
    return os.urandom(size // 2).hex()


def mb(size: float) -> str:
    return f"{size / 2**20:,.1f} MB"


def store_bytes(stack: Stack) -> int:
    total = 0
    for path in Path(stack.settings().store_url).rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def results(scale: float) -> None:
    """Jobs whose results are many times what Redis may hold."""
    each = max(1, round(1000 * scale))
    with running_stack(redis_options=("--maxmemory", "64mb")) as stack:
        client = stack.client()
        tools = client.load(write_tools(stack, TOOLS))
        agents = {
            "a tool's result": Agent(
                ScriptedModel(("produce", {"size": RESULT_BYTES}), "Done."), tools=[tools]
            ),
            "the model's answer": Agent(ScriptedModel("{{prompt}}" * (RESULT_BYTES // 1000))),
        }
        start = time.perf_counter()
        jobs = [
            (kind, client.submit(agent, unique_text(1000)))
            for _ in range(each)
            for kind, agent in agents.items()
        ]

        def have_finished() -> bool:
            return not any(count for status, count in client.counts().items() if not status.finished)

        eventually(have_finished, 600, every=0.2)
        seconds, whole = time.perf_counter() - start, dict.fromkeys(agents, 0)
        for kind, job in jobs:
            *earlier, last = job.history()
            outputs = [event.result.output for event in earlier if event.type == "tool_result"]
            whole[kind] += last.result.ok and len(outputs[0] if outputs else last.result.text) == RESULT_BYTES
        peak = stack.redis.connection.info("memory")["used_memory_peak"]

        rows = ((kind, f"{each:,}", f"{count:,}") for kind, count in whole.items())
        print_table(("500 kB as", "Jobs", "Finished and read back whole"), rows)
        print(
            f"They finished in {seconds:.1f} s. Redis peaked at {mb(peak)} of its 64 MB, and the store holds "
            f"{mb(store_bytes(stack))}.\n"
        )


def gather_calls(settings: Settings, toolset_id: str, count: int) -> float:
    async def gather() -> None:
        async with AsyncClient(settings=settings) as client:
            tools = await client.toolset(toolset_id)
            sums = await asyncio.gather(*(tools.call("add", {"a": n, "b": 1}) for n in range(count)))
            assert [result.output for result in sums] == list(range(1, count + 1))

    return seconds_for(lambda: asyncio.run(gather()))


def map_calls(settings: Settings, toolset_id: str, count: int) -> float:
    def map_all() -> None:
        with Client(settings=settings) as client:
            sums = client.toolset(toolset_id).map("add", ({"a": n, "b": 1} for n in range(count)))
            assert [result.output for result in sums] == list(range(1, count + 1))

    return seconds_for(map_all)


def count_connections(pid: int, port: int) -> int:
    """The process's sockets that lead to this port, as the kernel lists them."""
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    sockets = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return sum(fields[2].endswith(f":{port:04X}") and f"socket:[{fields[9]}]" in own for fields in sockets)


def connections(scale: float) -> None:
    """Many calls at once, from a process that may open few files."""
    count, rows = max(1, round(20_000 * scale)), []
    limit = (resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    with running_stack(orchestrators=0) as stack:
        tools = stack.client().load(write_tools(stack, TOOLS))
        for name, caller in {"asyncio.gather": gather_calls, "tools.map": map_calls}.items():
            with ProcessPoolExecutor(1, PROCESSES, resource.setrlimit, limit) as process:
                pid, most = process.submit(os.getpid).result(), 0
                calling = process.submit(caller, stack.settings(), tools.id, count)
                while wait([calling], timeout=0.1).not_done:
                    most = max(most, count_connections(pid, stack.redis.port))
                rows.append((name, f"{count:,}", most, f"{count / calling.result():,.0f}"))
    print_table((f"At ulimit -n {OPEN_FILES}", "Calls", "Most connections seen", "Calls a second"), rows)


def send_payloads(settings: Settings, path: Path, sending: Event, idle: Event, sent: Synchronized) -> None:
    """One call at a time. Its client, worker and sandbox take turns, and so need one core between them."""
    with Client(tenant="heavy", settings=settings) as client:
        tools, filler = client.load(path), unique_text(PAYLOAD_BYTES - 20)
        while True:
            assert tools.call("measure", {"text": unique_text(20) + filler}).output == PAYLOAD_BYTES
            sent.value += 1
            if not sending.is_set():
                idle.set()
                sending.wait()


def time_calls(tools: Toolset, count: int) -> list[float]:
    samples = []
    for _ in range(count):
        time.sleep(0.005)
        samples.append(seconds_for(lambda: add(tools)))
    return samples


def neighbour(scale: float) -> None:
    """One tenant's quick calls, on the worker that another's large ones use."""
    count = max(2, round(2000 * scale / ROUNDS))
    samples: dict[bool, list[float]] = {False: [], True: []}
    seconds, cpu_seconds = dict.fromkeys(samples, 0.0), dict.fromkeys(samples, 0.0)
    sending, idle, sent = PROCESSES.Event(), PROCESSES.Event(), PROCESSES.Value("i", -1)
    with running_stack(orchestrators=0) as stack:
        path = write_tools(stack, TOOLS)
        tools = stack.client("light").load(path)
        heavy = PROCESSES.Process(target=send_payloads, args=(stack.settings(), path, sending, idle, sent))
        heavy.start()
        try:
            time_calls(tools, 20)
            for is_beside in [False, True] * ROUNDS:
                assert idle.wait(60), "The heavy tenant's call did not succeed."
                if is_beside:
                    idle.clear()
                    sending.set()
                start, busy = time.perf_counter(), busy_seconds()
                samples[is_beside] += time_calls(tools, count)
                seconds[is_beside] += time.perf_counter() - start
                cpu_seconds[is_beside] += busy_seconds() - busy
                sending.clear()
            assert idle.wait(60), "The heavy tenant's call did not succeed."
        finally:
            heavy.kill()
            heavy.join()

    slowest = {
        key: statistics.quantiles(each, n=100, method="inclusive")[98] for key, each in samples.items()
    }
    rows = (
        (
            name,
            f"{len(samples[key]):,}",
            ms(statistics.median(samples[key])),
            ms(slowest[key]),
            f"{slowest[key] / slowest[False]:.2f}x",
            f"{cpu_seconds[key] / seconds[key]:.2f} of {os.cpu_count()}",
        )
        for key, name in {False: "Alone", True: "Beside 10 MB arguments"}.items()
    )
    print_table(("A tenant's quick calls", "Calls", "Median", "99th percentile", "Ratio", "Cores busy"), rows)
    print(
        f"The other tenant sent {sent.value:,} payloads, {sent.value / seconds[True]:.1f} a second, to the "
        "same worker. It had one call under way at a time, which takes one slot and at most about one core.\n"
    )


def conversation(scale: float) -> None:
    """Each turn is a job that continues the last. Half of it is the prompt, and half the answer."""
    quarter, rows = max(1, round(250 * scale)), []
    with running_stack(workers=0) as stack:
        client, agent, job = stack.client(), Agent(ScriptedModel("{{prompt}}")), None

        def redis_bytes() -> int:
            return int(stack.redis.connection.info("memory")["used_memory"])

        client.submit(agent, "Warm up.").result()
        empty, start = redis_bytes(), time.perf_counter()
        for turns in range(1, 4 * quarter + 1):
            job = client.submit(agent, unique_text(TURN_BYTES // 2), after=job)
            *_, last = job.events()  # `result()` would also fetch the whole conversation.
            assert last.result.ok, last.result.error
            if turns in (quarter, 2 * quarter, 4 * quarter):
                in_redis, in_store = redis_bytes() - empty, store_bytes(stack)
                each, seconds = (in_redis + in_store) / turns / 1024, time.perf_counter() - start
                rows.append((f"{turns:,}", mb(in_redis), mb(in_store), f"{each:.1f} kB", f"{seconds:.1f} s"))
        assert job and len(str(job.result().messages)) > 4 * quarter * TURN_BYTES
    print_table(("Turns of 10 kB", "In Redis", "In the store", "Both, for each turn", "Time so far"), rows)


ROWS: dict[str, Callable[[float], None]] = {
    row.__name__: row for row in (results, connections, neighbour, conversation)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"Of {', '.join(ROWS)}. By default, all.")
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the jobs, calls and turns.")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"There is no row {min(unknown)!r}. Choose from: {', '.join(ROWS)}.")
    for name in options.rows or ROWS:
        ROWS[name](options.scale)
