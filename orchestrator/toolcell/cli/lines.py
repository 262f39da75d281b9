"""What the commands that take a JSON Lines file share: reading it, and a progress bar."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from toolcell.cli import console
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_PROMPT_BYTES, MB

_MAX_LINE_LENGTH = 2 * MAX_PROMPT_BYTES
_NOT_FINITE = re.compile(r"[:,\[] ?-?(NaN|Infinity)[,\]}]")  # As Python's json writes them.
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # An undecodable byte, or a NUL of UTF-16.


def numbered_lines(path: Path | None) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, of a file or else of stdin. One that is too long is cut, and is last."""
    try:
        with open(path or 0, encoding="utf-8-sig", errors="surrogateescape", closefd=bool(path)) as file:
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), start=1):
                if len(text) == _MAX_LINE_LENGTH:
                    yield number, text
                    return
                if text.strip():
                    yield number, text.strip()
    except OSError as error:
        raise UsageError(f"Cannot read {path or 'the standard input'}: {error.strerror}.") from None


def parse_line(text: str) -> Any:
    if len(text) == _MAX_LINE_LENGTH:
        raise UsageError(f"The line is over {_MAX_LINE_LENGTH // MB} MB. Pass large data as files.")
    if _NOT_UTF8.search(text):
        raise UsageError("This is not UTF-8 text. Save the file as UTF-8.")
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        fault = str(error).replace("at line 1 ", "at ")
        remedy = " Write null in place of NaN or Infinity." if _NOT_FINITE.search(text) else ""
        raise UsageError(f"This is not one whole JSON value ({fault}).{remedy}") from None


def progress_bar() -> Progress:
    console.end_line()
    stderr = Console(stderr=True)
    text = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text)
    return Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=False
    )


def show_wait(bar: Progress, reason: str) -> None:
    """Beside the bar, since a spinner would draw over it."""
    if bar.disable:
        console.progress.show(reason)
    else:
        bar.update(bar.task_ids[0], description=console.one_line(reason, 200))
