"""Errors and warnings as Python prints them, without the kernel's frames, and with long runs cut short."""

import asyncio
import itertools
import os
import textwrap
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import IPython
from IPython.core.error import UsageError

_TOOLSET = Path(__file__).parent.parent
_RELAY = f"{_TOOLSET}/relay.py"  # Beneath it, a call of a tool only waits for the worker.
_HIDDEN = (
    f"{_TOOLSET}/kernel/",
    f"{_TOOLSET}/calls.py",
    f"{Path(IPython.__file__).parent}/",
    "<frozen importlib",
)
_LOOP = f"{Path(asyncio.__file__).parent}/"


def tell(message: object) -> None:
    """Print to stderr, whatever a cell has done to `sys.stderr`."""
    with suppress(Exception), os.fdopen(2, "wb", closefd=False) as stream:
        stream.write(f"{message}\n".encode(errors="backslashreplace"))


def print_error(error: BaseException) -> None:
    if isinstance(error, UsageError):
        tell(f"UsageError: {error}")
        return
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        each = pending.pop()
        each.stack = _Stack(_shorten(each.stack))
        pending += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    tell("".join(report.format()).rstrip())


def summarize(error: BaseException) -> str:
    return textwrap.shorten("".join(traceback.format_exception_only(error)), 300)


class WarningFormatter:
    """The kernel draws each figure again to show it, which repeats the warnings that the cell has had."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self._format = warnings.formatwarning

    def __call__(self, message: Any, category: Any, filename: str, lineno: int, line: Any = None) -> str:
        is_new = (text := f"{category.__name__}: {message}\n") not in self.seen
        self.seen.add(text)
        if filename.startswith(_HIDDEN):
            return text if is_new else ""
        return self._format(message, category, filename, lineno, line)


class _Stack(traceback.StackSummary):
    def format_frame_summary(self, frame_summary: FrameSummary, **options: bool) -> str:
        if not frame_summary.filename:
            return f"  [{frame_summary.name}]\n"
        return super().format_frame_summary(frame_summary, **options)


def _shorten(stack: list[FrameSummary]) -> list[FrameSummary]:
    own = itertools.takewhile(lambda frame: frame.filename != _RELAY, stack)
    shown = (frame for frame in own if not frame.filename.startswith(_HIDDEN))
    frames: list[FrameSummary] = []
    for is_library, run in itertools.groupby(
        itertools.dropwhile(lambda frame: frame.filename.startswith(_LOOP), shown),
        lambda frame: not frame.filename.startswith(("<cell ", "<timed ", "/workspace/")),
    ):
        frames += _cut(list(run), 1 if is_library else len(stack))
    return _cut(frames, 8)


def _cut(frames: list[FrameSummary], kept: int) -> list[FrameSummary]:
    """Keep so many at each end."""
    if (count := len(frames) - 2 * kept) < 2:
        return frames
    return [*frames[:kept], FrameSummary("", 0, f"{count} more frames", line=""), *frames[-kept:]]
