"""The targets for which no peer does the same work: toolcell against its first release, or against itself."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import against, history, scale_out
from benchmarks.report import ms, print_table, verdict
from tests.support.providers import MODELS

RELEASED = Path(__file__).parents[2] / ".cache/released"
DEPTH = 200


def rows(rounds: int) -> Iterator[tuple[str, float, str, float, float]]:
    """A work and its milliseconds, what it is against and that one's, and the ratio to reach."""
    samples = against.compare(RELEASED, [against.LARGE, against.REDIS], rounds)
    now, then = map(statistics.median, samples[against.LARGE])
    yield "10 MB of arguments and of result", now, "822ac4c", then, 4
    now, then = map(statistics.median, samples[against.REDIS])
    yield "Redis's CPU for a call, with 32 callers", now, "822ac4c", then, 3
    now = 1000 * scale_out.redis_cpu_per_call().under_load
    yield "Redis's CPU for a call, through `tools.map` with no sandbox", now, "822ac4c, as above", then, 3
    steps = history.measure(MODELS[:2], [DEPTH])
    gemini, openai = (1000 * steps[name, DEPTH][0] for name in ("google", "openai"))
    yield f"A step with {DEPTH} steps of history, on Gemini", gemini, "OpenAI", openai, 0.67


def show(milliseconds: float) -> str:
    return f"{milliseconds:.2f} ms" if milliseconds < 1 else ms(milliseconds / 1000)


def print_own_costs(rounds: int) -> None:
    print_table(
        ("Work", "toolcell", "Against", "Ratio", "Target"),
        (
            (work, show(ours), f"{name}: {show(theirs)}", *verdict(theirs / ours, target))
            for work, ours, name, theirs, target in rows(rounds)
        ),
    )
