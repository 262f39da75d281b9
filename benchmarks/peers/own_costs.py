"""The targets for which no peer does the same work: toolcell against its first release, or against itself."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import against, history
from benchmarks.report import print_table, verdict
from tests.support.providers import MODELS

RELEASED = Path(__file__).parents[2] / ".cache/released"
DEPTH = 200


def rows(rounds: int) -> Iterator[tuple[str, float, str, float, float]]:
    """A work and its milliseconds, what it is against and that one's, and the ratio to reach."""
    targets = {against.LARGE: 4, against.REDIS: 3}
    for work, (now, then) in against.compare(RELEASED, list(targets), rounds).items():
        yield (
            work.removesuffix(", ms"),
            statistics.median(now),
            "822ac4c",
            statistics.median(then),
            targets[work],
        )
    steps = history.measure(MODELS[:2], [DEPTH])
    gemini, openai = (1000 * steps[name, DEPTH][0] for name in ("google", "openai"))
    yield f"A step with {DEPTH} steps of history, on Gemini", gemini, "OpenAI", openai, 0.67


def print_own_costs(rounds: int) -> None:
    print_table(
        ("Work", "toolcell", "Against", "Ratio", "Target"),
        (
            (work, f"{ours:.3g} ms", f"{name}: {theirs:.3g} ms", *verdict(theirs / ours, target))
            for work, ours, name, theirs, target in rows(rounds)
        ),
    )
