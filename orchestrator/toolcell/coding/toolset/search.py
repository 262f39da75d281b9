"""Finding the lines that match a pattern in a folder's text files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from io import TextIOWrapper
from pathlib import Path

from toolcell import ToolContext, ToolFailure, tool

from .limits import LIMITS, READS
from .listing import is_generated
from .paths import inside, shown

_MAX_MATCHES = 200
_MAX_CHARACTERS = 32 * 1024
_SHOWN_CHARACTERS = 300  # Of a line.
_PIECE_CHARACTERS = 8 * 1024 * 1024  # A longer line is searched in pieces, to bound the memory.
_ALTERNATIVES = re.compile(r"\{([^{}]*)\}")


@tool(permissions=READS, **LIMITS)
def search_files(
    ctx: ToolContext,
    pattern: str,
    path: str = ".",
    glob: str = "*",
    literal: bool = False,
    ignore_case: bool = False,
) -> str:
    """Find lines in the workspace's text files, as path:line:text. Skips folders like .git and node_modules.

    Args:
        pattern: A Python regular expression, to find within a line.
        path: A folder or a file, relative to the workspace.
        glob: Only the files that match this, such as *.py or src/**/*.{ts,tsx}.
        literal: Take the pattern as plain text.
        ignore_case: Let upper and lower case match each other.
    """
    try:
        expression = re.compile(re.escape(pattern) if literal else pattern, re.I if ignore_case else 0)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        message = f"The pattern is not a regular expression: {error}. For plain text, set literal."
        raise ToolFailure("invalid_arguments", message) from None
    workspace = ctx.workspace.resolve()
    globs = _expand(glob.removeprefix(f"{workspace}/").removeprefix("./") or "*")
    found: list[str] = []
    files = characters = 0
    with inside(ctx, path) as place:
        for file in [place] if place.is_file() else _files_in(sorted(place.iterdir())):
            name = shown(file, workspace)
            if not any(fnmatchcase(f"/{name}", f"*/{each}") for each in globs):
                continue
            files += 1
            for number, text in _matches(file, expression):
                if len(found) == _MAX_MATCHES or characters > _MAX_CHARACTERS:
                    return "\n".join([*found, "[There are more. Narrow the pattern, the path or the glob.]"])
                found.append(f"{name}:{number}:{text}")
                characters += len(found[-1])
    return "\n".join(found) or f"[Nothing matches, in {files} {'file' if files == 1 else 'files'}.]"


def _expand(glob: str) -> list[str]:
    """As patterns for `fnmatch`, which has no braces, and whose `*` also matches a slash."""
    if not (braces := _ALTERNATIVES.search(glob)):
        return [glob.replace("**/", "*/"), glob.replace("**/", "")]
    before, after = glob[: braces.start()], glob[braces.end() :]
    return [each for choice in braces[1].split(",") for each in _expand(before + choice + after)]


def _files_in(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        with suppress(OSError):  # It may not be readable, or a background process may have removed it.
            if path.is_symlink():
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and not is_generated(path):
                yield from _files_in(sorted(path.iterdir()))


def _matches(path: Path, expression: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    with suppress(OSError), path.open("rb") as file:
        if b"\0" in file.peek():
            return
        text, number = TextIOWrapper(file, "utf-8-sig", "replace", newline="\n"), 1
        for piece in iter(partial(text.readline, _PIECE_CHARACTERS), ""):
            if match := expression.search(line := piece.rstrip("\r\n")):
                yield number, _excerpt(line, match.start())
            number += piece.endswith("\n")


def _excerpt(line: str, position: int) -> str:
    start = max(0, min(position - _SHOWN_CHARACTERS // 3, len(line) - _SHOWN_CHARACTERS))
    end = start + _SHOWN_CHARACTERS
    return f"{'[...]' if start else ''}{line[start:end]}{'[...]' if end < len(line) else ''}"
