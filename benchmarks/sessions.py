"""Sessions beside a bare local ipykernel, with much state, and in great number.

python -m benchmarks.sessions [IDLE_SESSIONS]
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from jupyter_client.manager import start_new_kernel

from benchmarks.machine import memory_mb, running_stack
from benchmarks.report import ms, print_table, seconds_for
from tests.integration.sandbox.cell import containers_of
from tests.support.sessions import is_awake, printed, wait_until_saved
from tests.support.stack import Stack, eventually
from toolcell import Client, Session
from toolcell_workers.engine.connection import connect_docker

FIRST_RESULT = "import pandas as pd; print(pd.DataFrame({'a': [15, 27]})['a'].sum())"
CELL = "print(15 + 27)"
FILL = """
import numpy as np, pandas as pd, pathlib
frames = [pd.DataFrame(np.random.rand(1_310_720, 10)) for _ in range(10)]
for number in range(10_000):
    (folder := pathlib.Path(str(number // 100))).mkdir(exist_ok=True)
    (folder / str(number)).write_text(f"{number:1024}")
"""
THINKING_SECONDS = 0.7  # Long enough for a save to have begun, which the cell must interrupt.

Run = Callable[[str], str]


def main(idle_sessions: int = 500) -> None:
    with running_stack(orchestrators=0) as stack:
        client = stack.client()
        beside_ipykernel(client)
        with_much_state(stack, client)
        many_idle(stack, client, idle_sessions)


@contextmanager
def ipykernel() -> Iterator[Run]:
    manager, kernel = start_new_kernel(extra_arguments=["--log-level=ERROR"])

    def run(code: str) -> str:
        messages: list[dict] = []
        kernel.execute_interactive(code, output_hook=messages.append)
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        yield run
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


@contextmanager
def session(client: Client) -> Iterator[Run]:
    with client.session(packages=["pandas"]) as opened:
        yield partial(run_cell, opened)


def run_cell(session: Session, code: str) -> str:
    return printed(session.run_python(code))


def expect_42(run: Run, code: str = CELL) -> None:
    assert run(code) == "42\n"


def interleaved(works: list[Callable[[], object]], rounds: int, pause_seconds: float) -> list[float]:
    """The median of each. They take turns, so that a slow moment of the machine hits all alike."""
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, its_samples in zip(works, samples, strict=True):
            time.sleep(pause_seconds)
            its_samples.append(seconds_for(work))
    return [statistics.median(each) for each in samples]


def beside_ipykernel(client: Client) -> None:
    def first_result(start: Callable[[], object]) -> float:
        time.sleep(2)
        began = time.perf_counter()
        with start() as run:
            expect_42(run, FIRST_RESULT)
            return time.perf_counter() - began

    starts = [partial(session, client), ipykernel]
    rounds = [[first_result(start) for start in starts] for _ in range(8)][1:]
    rows = [("A new one's first pandas result", *map(statistics.median, zip(*rounds, strict=True)))]
    with session(client) as ours, ipykernel() as theirs:
        cells = [partial(expect_42, ours), partial(expect_42, theirs)]
        time.sleep(2)
        rows.append(("A cell, 10 ms after the last", *interleaved(cells, 500, 0.01)))
        bursts = [lambda cell=cell: [cell() for _ in range(100)] for cell in cells]
        rows.append(("A cell, in a run of 100", *(each / 100 for each in interleaved(bursts, 15, 0.01))))
    print_table(
        ["", "Session", "ipykernel", "Session is faster by"],
        ([label, ms(ours), ms(theirs), f"{theirs / ours:.2f}x"] for label, ours, theirs in rows),
    )


def with_much_state(stack: Stack, client: Client) -> None:
    with client.session(packages=["pandas"]) as empty, client.session(packages=["pandas"]) as full:
        run_cell(full, FILL)
        first_save = seconds_for(partial(wait_until_saved, stack, full.id))
        rows = []
        for label, code, rounds, pause_seconds in [
            ("A cell", CELL, 300, 0.01),
            ("A cell that interrupts a save", CELL, 20, THINKING_SECONDS / 2),
            ("A cell that writes a file", f"open('out', 'a').write('.'); {CELL}", 30, 0.01),
        ]:
            cells = [partial(expect_42, partial(run_cell, each), code) for each in (empty, full)]
            small, large = interleaved(cells, rounds, pause_seconds)
            rows.append([label, ms(small), ms(large), f"{large / small:.2f}x"])
        print_table(["", "Empty", "1 GB of variables, 10,000 files", "Ratio"], rows)
        next_save = seconds_for(partial(wait_until_saved, stack, full.id))
        copies: list[Session] = []
        fork = seconds_for(lambda: copies.append(full.fork()))
        assert run_cell(copies[0], "print(len(frames))") == "10\n"
        copies[0].close()
    print(f"From its last cell, the large one is saved in {first_save:.1f} s, and later {next_save:.1f} s.")
    print(f"A fork of it takes {fork:.1f} s.\n")


def many_idle(stack: Stack, client: Client, count: int) -> None:
    def start(number: int) -> Session:
        opened = client.session()
        run_cell(opened, f"number = {number}")
        return opened

    worker, engine = stack.workers[0], connect_docker()
    before_mb, began = memory_mb(worker.pid), time.perf_counter()
    with ThreadPoolExecutor(4) as threads:
        sessions = list(threads.map(start, range(count)))
    seconds = time.perf_counter() - began
    eventually(lambda: not any(is_awake(stack, each.id) for each in sessions), 300, every=1)
    time.sleep(5)  # Docker is still removing the last containers.
    containers, grown_mb = len(containers_of(engine, worker.id)), memory_mb(worker.pid) - before_mb
    wakes = []
    for number, each in enumerate(sessions):
        wakes.append(
            seconds_for(partial(expect_42, partial(run_cell, each), f"print(number - {number} + 42)"))
        )
        each.close()
    print(f"{count} sessions were opened in {seconds:.0f} s, and left idle. None then had a sandbox.")
    print(f"The worker had grown by {grown_mb:.0f} MB, and its pool held {containers} warm containers.")
    print(f"Each woke with its own variable, in a median of {ms(statistics.median(wakes))}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
