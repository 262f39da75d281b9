"""Timing and tables, for every benchmark."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], count: int, pause_seconds: float = 0) -> float:
    samples = []
    for _ in range(count):
        time.sleep(pause_seconds)
        samples.append(seconds_for(work))
    return statistics.median(samples)


def percentile_95(samples: Sequence[float]) -> float:
    return sorted(samples)[round(0.95 * (len(samples) - 1))]


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms" if seconds < 0.1 else f"{seconds * 1000:,.0f} ms"


def verdict(advantage: float, target: float) -> tuple[str, str]:
    return f"{advantage:.2f}x", f"{target:g}x, {'met' if advantage >= target else 'missed'}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the docs hold it."""
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print(flush=True)
