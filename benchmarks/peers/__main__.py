"""toolcell beside other ways to run code in Docker: the same work, interleaved, with every answer checked."""

import argparse
import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.machine import running_stack, write_tools
from benchmarks.peers.contenders import PEERS, DockerRun, SweRex, peer_image_and_network
from benchmarks.peers.local import LOCAL_PEERS
from benchmarks.peers.new_script import first_results_of_scripts
from benchmarks.peers.own_costs import print_own_costs
from benchmarks.peers.work import PANDAS, PYDANTIC, TRIVIAL, Work
from benchmarks.report import ms, percentile_95, print_table, seconds_for, verdict
from tests.support.stack import Stack
from toolcell import code_tools

WORKS = (TRIVIAL, PYDANTIC, PANDAS)
DOCKER_PEERS = [kind.name for kind in PEERS]
CALLERS = 4
GAP_SECONDS = 0.02
TURN_SECONDS = 0.6

numbers = itertools.count()


class Toolcell:
    name = "toolcell"

    def __init__(self, stack: Stack) -> None:
        self._stack, self._client = stack, stack.client()
        self._tools = {work: self.load(work) for work in WORKS}
        self._code = self._client.load_bundle(*code_tools().pack())
        self._session = self._client.session()

    def load(self, work: Work, edit: str = "", **options: Any) -> Any:
        return self._client.load(write_tools(self._stack, work.tool_file() + edit), **options)

    def add(self, work: Work, a: int, b: int) -> Any:
        return self._tools[work].call("add", {"a": a, "b": b}).output

    def shell(self, command: str) -> Any:
        return self._code.call("run_shell", {"command": command}).output["stdout"]

    def shell_in_session(self, command: str) -> Any:
        return self._session.run_shell(command).stdout

    def map_for(self, seconds: float) -> float:
        """Returns calls a second."""
        start, count = time.monotonic(), 0
        more = itertools.takewhile(lambda _: time.monotonic() < start + seconds, itertools.count())
        for count, result in enumerate(self._tools[TRIVIAL].map("add", ({"a": a, "b": 1} for a in more)), 1):
            assert result.output == count
        return count / (time.monotonic() - start)


class Row(NamedTuple):
    work: str
    target: float
    samples: Mapping[str, Sequence[float]]
    """Seconds for a call; or, with `is_rate`, calls a second."""
    is_rate: bool = False

    def advantage(self, peer: str) -> float:
        ratio = statistics.median(self.samples[peer]) / statistics.median(self.samples[Toolcell.name])
        return 1 / ratio if self.is_rate else ratio

    def cell(self, name: str) -> str:
        if not (samples := self.samples.get(name)):
            return ""
        median = statistics.median(samples)
        return f"{median:,.1f}/s" if self.is_rate else f"{ms(median)} ({ms(percentile_95(samples))})"

    def cells(self, names: Sequence[str]) -> list[str]:
        advantage = min(self.advantage(name) for name in DOCKER_PEERS if name in self.samples)
        return [self.work, *map(self.cell, names), *verdict(advantage, self.target)]


def add(contender: Any, work: Work) -> None:
    number = next(numbers)
    assert contender.add(work, number, 27) == number + 27, contender.name


def echo(shell: Callable[[str], str]) -> None:
    number = next(numbers)
    assert shell(f"echo {number}") == f"{number}\n", shell


def latencies(calls: Mapping[str, Callable[[], None]], rounds: int, gap: float) -> dict[str, list[float]]:
    samples = defaultdict(list)
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            end = time.monotonic() + TURN_SECONDS
            while time.monotonic() < end:
                time.sleep(gap)
                samples[name].append(seconds_for(call))
    return samples


def rate(callers: Sequence[Any], work: Work, seconds: float) -> float:
    def call_until(caller: Any, end: float) -> int:
        return sum(1 for _ in iter(lambda: time.monotonic() < end and add(caller, work), False))

    start = time.monotonic()
    with ThreadPoolExecutor(len(callers)) as threads:
        count = sum(threads.map(call_until, callers, itertools.repeat(start + seconds)))
    return count / (time.monotonic() - start)


def rates(teams: Sequence[Sequence[Any]], work: Work, rounds: int) -> dict[str, list[float]]:
    samples = defaultdict(list)
    for team in teams:
        rate(team, work, 2)
    for _ in range(rounds):
        for team in teams:
            samples[team[0].name].append(rate(team, work, 0.8))
    return samples


def first_results(ours: Toolcell, rounds: int) -> dict[str, list[float]]:
    def start_ours() -> None:
        assert ours.load(TRIVIAL, f"# Edit {next(numbers)}").call("add", {"a": 15, "b": 27}).output == 42

    samples = defaultdict(list)
    for _ in range(rounds):
        time.sleep(1)
        samples[ours.name].append(seconds_for(start_ours))
        time.sleep(1)
        start = time.perf_counter()
        with closing(SweRex()) as peer:
            add(peer, TRIVIAL)
            samples[peer.name].append(time.perf_counter() - start)
    return samples


def measure(ours: Toolcell, teams: Sequence[Sequence[Any]], rounds: int) -> Iterator[Row]:
    singles = [team[0] for team in teams]
    for work, target in zip(WORKS, (4, 20, 20), strict=True):
        calls = {each.name: lambda each=each, work=work: add(each, work) for each in singles}
        yield Row(f"Warm call, {work.name}", target, latencies(calls, rounds, GAP_SECONDS))
    for work, target in zip(WORKS, (3, 10, 10), strict=True):
        yield Row(f"Calls a second, {work.name}", target, rates(teams, work, rounds), is_rate=True)
    [swe_rex] = [team for team in teams if team[0].name == SweRex.name]
    mapped, theirs = zip(
        *((ours.map_for(0.8), rate(swe_rex, TRIVIAL, 0.8)) for _ in range(rounds)), strict=True
    )
    yield Row("Calls a second, `tools.map`", 4, {ours.name: mapped, SweRex.name: theirs}, is_rate=True)
    calls = {each.name: partial(echo, each.shell) for each in singles}
    echoes = latencies(calls | {"session": partial(echo, ours.shell_in_session)}, rounds, GAP_SECONDS)
    yield Row("Shell `echo`, clean", 0.5, echoes)
    yield Row("Shell `echo`, in a session", 1, echoes | {ours.name: echoes["session"]})
    yield Row("A new script's first result", 1.25, first_results_of_scripts(rounds))
    yield Row("An edited toolset's first result", 2, first_results(ours, rounds))

    contained = ours.load(TRIVIAL, isolation="container")

    def call_contained() -> None:
        assert contained.call("add", {"a": 15, "b": 27}).output == 42

    # The peer waits a second too, by which time our next container has started and is out of its way.
    calls = {ours.name: call_contained, DockerRun.name: lambda: add(DockerRun(), TRIVIAL)}
    yield Row("A container a call, 1 s apart", 10, latencies(calls, rounds, gap=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--save", type=Path, help="write the medians here, for benchmarks.chart")
    options = parser.parse_args()

    kinds = (*PEERS, *LOCAL_PEERS)
    with peer_image_and_network(), running_stack(orchestrators=0) as stack, ExitStack() as started:
        ours = Toolcell(stack)
        # Each of a peer's callers has a container of its own, which is its fastest arrangement.
        peers = [[started.enter_context(closing(kind())) for _ in range(CALLERS)] for kind in kinds]
        rows = list(measure(ours, [[ours] * CALLERS, *peers], options.rounds))

    names = [Toolcell.name, *(kind.name for kind in kinds)]
    print("Medians, with 95th percentiles in brackets. The ratio is to the best Docker peer.\n")
    print_table(["Work", *names, "Ratio", "Target"], (row.cells(names) for row in rows))
    print_own_costs(options.rounds)
    if options.save:
        medians = {row.work: {name: statistics.median(v) for name, v in row.samples.items()} for row in rows}
        options.save.write_text(json.dumps(medians))


main()
