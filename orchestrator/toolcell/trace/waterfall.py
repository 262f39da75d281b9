"""Drawing a trace in a terminal."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from toolcell.timeline.entries import Entry, State
from toolcell.trace.spans import JOB_ATTEMPT, RUNNING
from toolcell_proto.spans import Span, SpanName
from toolcell_runtime.terminal import escape_controls

_WAITS = (SpanName.QUEUE_WAIT, SpanName.APPROVAL_WAIT, SpanName.ANSWER_WAIT, SpanName.RETRY_WAIT)
_COLOURS = {SpanName.AGENT.value: "blue", SpanName.CHAT.value: "magenta", SpanName.TOOL.value: "cyan"}
_DURATION_WIDTH = 9


def waterfall(spans: Sequence[Span], width: int, entries: Iterable[Entry] = ()) -> Iterator[Text]:
    """A line for each span: its place in the tree, its duration and a bar. The first span is the root.

    A call's state is given in the words of its entry in the job's timeline.
    """
    calls = {entry.id: entry for entry in entries}
    rows = [
        (span, _label(branches, span, calls.get(str(span.attributes.get("gen_ai.tool.call.id")))))
        for branches, span in _walk(spans)
    ]
    label_width = min(max(label.cell_len for _, label in rows), width * 3 // 5)
    bar_width = max(width - label_width - _DURATION_WIDTH - 3, 10)
    # A retried job goes on after its root has ended.
    start_ns, end_ns = spans[0].start_ns, max(span.end_ns for span in spans)
    for span, label in rows:
        label.truncate(label_width, overflow="ellipsis", pad=True)
        duration = _duration(span.end_ns - span.start_ns).rjust(_DURATION_WIDTH)
        yield Text.assemble(label, " ", duration, "  ", _bar(span, start_ns, end_ns, bar_width))


def _walk(spans: Sequence[Span]) -> Iterator[tuple[str, Span]]:
    children: defaultdict[str | None, list[Span]] = defaultdict(list)
    for span in sorted(spans[1:], key=lambda span: (span.start_ns, span.end_ns)):
        children[span.parent_id].append(span)
    stack = [("", "", spans[0])]
    while stack:
        branches, indent, span = stack.pop()
        yield branches, span
        # Popped, so that the walk ends even if a tool's own spans form a loop.
        for from_last, child in enumerate(reversed(children.pop(span.id, []))):
            branch, below = ("├ ", "│ ") if from_last else ("└ ", "  ")
            stack.append((indent + branch, indent + below, child))


def _label(branches: str, span: Span, call: Entry | None) -> Text:
    label = Text.assemble((branches, "dim"), (_one_line(span.name), "dim" if span.name in _WAITS else ""))
    if attempt := span.attributes.get(JOB_ATTEMPT):
        label.append(_one_line(f", attempt {attempt}"))
    if call and call.state is not State.SUCCEEDED:
        label.append(*((f" ({call.label})", "yellow") if call.is_open else (f" ✗ {call.label}", "red")))
    elif span.error:
        label.append(f" ✗ {_one_line(span.error)}", "red")
    elif RUNNING in span.attributes:
        label.append(" (running)", "yellow")
    return label


def _bar(span: Span, start_ns: int, end_ns: int, width: int) -> Text:
    """The span's part of a row that runs from `start_ns` to `end_ns`."""
    cell_ns = max(end_ns - start_ns, 1) / width
    first = min(max(math.floor((span.start_ns - start_ns) / cell_ns), 0), width - 1)
    cells = min(round((span.end_ns - span.start_ns) / cell_ns), width - first)
    waits = span.name in _WAITS
    colour = (
        "red" if span.error else "yellow" if waits else _COLOURS.get(span.name.partition(" ")[0], "green")
    )
    return Text.assemble(" " * first, (("░" if waits else "█") * cells or "▏", colour))


def _duration(nanoseconds: int) -> str:
    seconds = nanoseconds / 1e9
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 120:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _one_line(text: str) -> str:
    return " ".join(escape_controls(text).split())
