"""A Python prompt at a terminal. Code is only parsed here, to see whether it is complete."""

import ast
import codeop
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolcell.cli import console

_HISTORY_LINES = 1000
_EXIT = re.compile(r"\s*(exit|quit)(\(\))?\s*")
_MAGIC = re.compile(r"(\s*)(?:[\w., ]+=\s*)?[!%].*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def interact(run: Callable[[str], object], history: Path) -> None:
    """Run each cell that is typed, until Ctrl-D or `exit`. Ctrl-C drops a cell, or cancels it."""
    with _line_editing(history):
        while True:
            try:
                code = _read_cell()
                if _EXIT.fullmatch(code):
                    return
                if _SURROGATE.search(code):
                    raise UnicodeError
                if code.strip():
                    run(code)
            except UnicodeError:
                console.note("That is not UTF-8 text. Set your terminal to UTF-8.", color="red")
            except KeyboardInterrupt:
                console.progress.open_line = "stderr"  # The terminal has echoed ^C.
                console.note("Cancelled.")
            except EOFError:
                console.note("")
                return


def is_complete(source: str) -> bool:
    """As at Python's prompt, a block ends with an empty line. An error is complete: the kernel reports it."""
    lines = source.split("\n")
    if source.startswith("%%"):
        return not lines[-1].strip()
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                return _parses("\n".join(lines))
        except SyntaxError as error:
            number = min(error.lineno or 1, len(lines)) - 1
            if not (magic := _MAGIC.fullmatch(lines[number])):
                return True
            lines[number] = f"{magic[1]}pass"
            while magic[0].endswith("\\"):
                if number + 1 == len(lines):
                    return False
                if not lines.pop(number + 1).endswith("\\"):
                    break
        except (ValueError, OverflowError, RecursionError, MemoryError):
            return True


def _parses(source: str) -> bool:
    """Whether it has no open bracket, string or block. Raises SyntaxError if no more text could mend it."""
    compiler = codeop.CommandCompiler()
    compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    if compiler(source, symbol="exec") is None:
        return False
    statements = ast.parse(source).body
    is_block = bool(statements) and any(hasattr(statements[-1], field) for field in ("body", "cases"))
    return not is_block or not source.rpartition("\n")[2].strip()


def _read_cell() -> str:
    console.end_line()
    source = input(">>> ")
    while not is_complete(source):
        source += "\n" + input("... ")
    return source


@contextmanager
def _line_editing(history: Path) -> Iterator[None]:
    try:
        import readline
    except ImportError:  # Python may be built without it.
        yield
        return
    readline.parse_and_bind("set enable-bracketed-paste on")  # A pasted block may then hold empty lines.
    readline.set_history_length(_HISTORY_LINES)
    with suppress(OSError):
        readline.read_history_file(history)
    try:
        yield
    finally:
        with suppress(OSError):
            readline.write_history_file(history)
