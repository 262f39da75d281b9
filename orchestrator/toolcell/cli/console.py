"""Input and output. Results go to stdout and commentary to stderr, both with control characters escaped."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

import typer

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.terminal import escape_controls

if TYPE_CHECKING:
    from rich.status import Status

    from toolcell_proto.calls import CallError, CallResult
    from toolcell_proto.jobs import JobResult


class _Progress:
    """What is being waited for: a spinner at a terminal, and elsewhere a line whenever it changes."""

    def __init__(self) -> None:
        self._spinner: Status | None = None
        self.message = ""
        self.open_line: Literal["stdout", "stderr"] | None = None
        """The stream whose last line has not been ended."""

    def show(self, message: str) -> None:
        if self.open_line:
            return
        if sys.stderr.isatty():
            self._spin(message or "working")
        elif message and message != self.message:
            typer.echo(escape_controls(message), err=True)
        self.message = message

    def clear(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None

    def _spin(self, message: str) -> None:
        from rich.console import Console
        from rich.text import Text

        text = Text(escape_controls(message), style="dim")
        if self._spinner:
            self._spinner.update(text)
        else:
            self._spinner = Console(stderr=True).status(text)
            self._spinner.start()


progress = _Progress()


def read_if_dash(argument: str, max_bytes: int) -> str:
    """The argument, or for `-` the standard input."""
    if argument != "-":
        return argument
    data = sys.stdin.buffer.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise UsageError(f"The input is over {max_bytes // MB} MB. Pass large data with --file.")
    if b"\0" not in data:  # UTF-16 with no byte order mark can pass for UTF-8 that is full of NULs.
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    raise UsageError("The standard input is not UTF-8 text. Save it as UTF-8.")


def confirm(question: str, *, yes: bool) -> None:
    """Stops the command unless the user agrees, with --yes or at a terminal."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise UsageError("There is no terminal to ask at. To agree to what is listed above, pass --yes.")
    typer.confirm(question, abort=True, err=True)


def write(text: str, stream: Literal["stdout", "stderr"] = "stdout") -> None:
    """Part of a result, with no newline added."""
    if text:
        progress.clear()
        typer.echo(escape_controls(text), nl=False, err=stream == "stderr")
        progress.open_line = None if text.endswith("\n") else stream


def end_line() -> None:
    progress.clear()
    if progress.open_line:
        write("\n", progress.open_line)


def show(text: str = "") -> None:
    end_line()
    write(text + "\n")


def note(text: str, color: str | None = None, *, dim: bool = False) -> None:
    end_line()
    # Not err=True, which would bypass the stream that a progress bar puts in place of sys.stderr.
    typer.secho(escape_controls(text), file=sys.stderr, fg=color, dim=dim or None)


def result_text(result: "CallResult") -> str:
    """What a model would read, without what `note_notices` sends to stderr."""
    restarted = result.server_restarted and not result.lost
    return result.model_copy(update={"notices": (), "lost": None, "server_restarted": restarted}).for_model()


def result_record(result: "CallResult | JobResult") -> dict[str, Any]:
    """A result as --json prints it."""
    return {"ok": result.ok, **result.model_dump(mode="json")}


def note_notices(result: "CallResult") -> None:
    if result.lost:
        note(f"Lost: {result.lost.message}", color="yellow")
    for notice in result.notices:
        note(f"Notice: {notice}", color="yellow")


def dollars(cost: float | None) -> str:
    """Empty if it is not known."""
    return "" if cost is None else f"${cost:.4f}" if cost >= 0.0001 or not cost else "under $0.0001"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def age(since: datetime) -> str:
    seconds = max(0, (datetime.now(UTC) - since).total_seconds())
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"


@contextmanager
def saving_files(id: str) -> Iterator[None]:
    """If the download fails, the user needs the id to try again."""
    try:
        yield
    except BaseException:
        note_how_to_get_files(id)
        raise


def note_how_to_get_files(id: str) -> None:
    note(f"To get its files: toolcell files {id} --out DIR", dim=True)


def note_saved(count: int, folder: object) -> None:
    place = "the current folder" if str(folder) == "." else folder
    note(f"Saved {counted(count, 'file')} in {place}.", dim=True)


def note_error(error: "CallError") -> None:
    note(f"{error.code or error.kind}: {error.message}", color="red")
    if error.details is not None:
        note(error.details if isinstance(error.details, str) else as_json(error.details))


def show_json(value: Any) -> None:
    show(as_json(value, ascii_only=True))


def show_either(json: bool, value: Any, text: str) -> None:
    """A command's result: the value with --json, and otherwise the text."""
    show(as_json(value, ascii_only=True) if json else text)


def as_json(value: Any, *, ascii_only: bool = False) -> str:
    """JSON on one line. The value may hold pydantic models at any depth."""
    return json.dumps(value, ensure_ascii=ascii_only, default=lambda message: message.model_dump(mode="json"))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(headings), *([one_line(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def one_line(text: str, limit: int = 100, *, keep_spaces: bool = False) -> str:
    """With `keep_spaces`, only the spaces around a line break are collapsed."""
    parts = text[: 4 * limit].split("\n" if keep_spaces else None)
    line = escape_controls(" ".join(filter(None, map(str.strip, parts))))
    return line if len(line) <= limit and len(text) <= 4 * limit else f"{line[: limit - 1]}…"
