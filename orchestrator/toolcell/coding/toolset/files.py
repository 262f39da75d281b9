"""Reading, writing, editing and listing the workspace's files."""

import codecs
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from toolcell import Image, ToolContext, ToolFailure, tool

from .limits import LIMITS, MAX_IMAGE_BYTES, READS, WRITES
from .listing import list_folder
from .paths import inside, near_name

_MAX_TEXT_BYTES = 32 * 1024
_MAX_LINE_BYTES = 4 * 1024
_LINE_END = re.compile(r"(?:\r\n|(?<!\r)\n)")

_MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp"]


@tool(permissions=READS, **LIMITS)
def read_file(ctx: ToolContext, path: str, first_line: int = 1, line_count: int = 500) -> str | Image:
    """Read part of a text file in the workspace, or look at a PNG, JPEG, GIF or WebP image.

    Args:
        path: Relative to the workspace.
        first_line: Counted from 1.
        line_count: The most lines to read.
    """
    if min(first_line, line_count) < 1:
        raise ToolFailure("invalid_arguments", "first_line and line_count must be 1 or more.")
    with inside(ctx, path) as place, place.open("rb") as file:
        start, size = file.peek(), place.stat().st_size
        if media_type := _image_type(start):
            if size > MAX_IMAGE_BYTES:
                raise ToolFailure(
                    "too_large", f"{path} has {size} bytes. Scale it to under {MAX_IMAGE_BYTES}."
                )
            return Image(data=file.read(), media_type=media_type)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ToolFailure("not_utf8", _not_utf8(path))
        if b"\0" in start:
            raise ToolFailure("not_text", f"{path} is binary, of {size} bytes. Examine it with run_python.")
        shown, number = bytearray(), 0
        for number, line in enumerate(_lines(file), 1):
            if number >= first_line + line_count or len(shown) > _MAX_TEXT_BYTES:
                shown += f"[The file has {size} bytes, and goes on at line {number}.]".encode()
                break
            if number >= first_line:
                shown += line
        try:
            return shown.decode("utf-8-sig") or f"[The file has {number} lines.]"
        except UnicodeDecodeError:
            text = shown.decode("utf-8-sig", "backslashreplace")
            return f"[{_not_utf8(path)} Below, \\xNN stands for a byte.]\n{text}"


@tool(permissions=WRITES, **LIMITS)
def write_file(ctx: ToolContext, path: str, content: str) -> str:
    """Create or replace a text file in the workspace. It lasts between calls, and the user receives it.

    Args:
        path: Relative to the workspace. Missing folders are made.
        content: The whole file.
    """
    with inside(ctx, path) as place:
        twin = near_name(ctx, place, likeness=1)
        place.parent.mkdir(parents=True, exist_ok=True)
        size = _overwrite(place, content.encode())
        wrote = f"Wrote {size} {'byte' if size == 1 else 'bytes'} to {path}."
        return f"{wrote} It is a new file, and {twin} is unchanged." if twin else wrote


@tool(permissions=WRITES, **LIMITS)
def edit_file(ctx: ToolContext, path: str, old: str, new: str, replace_all: bool = False) -> str:
    """Replace a passage in a text file in the workspace. The change lasts between calls.

    Args:
        path: Relative to the workspace.
        old: The exact text to replace, with enough around it to occur only once.
        new: What takes its place.
        replace_all: Replace it wherever it occurs.
    """
    with inside(ctx, path) as place:
        try:
            content = place.read_bytes().decode()
        except UnicodeDecodeError:
            raise ToolFailure("not_utf8", _not_utf8(path)) from None
        if "\0" in content:  # UTF-16 with no byte order mark, or binary.
            raise ToolFailure("not_utf8", _not_utf8(path))
        # Models write \n for any line end, so the file's own are kept, unless they are all that changes.
        old_lines, new_lines = _LINE_END.split(old), _LINE_END.split(new)
        is_literal = old_lines == new_lines
        passage = re.compile(
            re.escape(old) if is_literal else _LINE_END.pattern.join(map(re.escape, old_lines))
        )
        if not old or not (first := passage.search(content)):
            raise ToolFailure("no_match", f"That text is not in {path}. Read the file, and copy it exactly.")
        edited, count = passage.subn(
            lambda match: new if is_literal else _line_end_at(content, match.start()).join(new_lines), content
        )
        if not replace_all and passage.search(content, first.start() + 1):  # It may overlap the first.
            raise ToolFailure(
                "ambiguous", f"That text is in {path} {max(count, 2)} times. Give more, or replace_all."
            )
        _overwrite(place, edited.encode())
        return f"Edited {path} in {count} {'place' if count == 1 else 'places'}."


@tool(permissions=READS, **LIMITS)
def list_files(ctx: ToolContext, path: str = ".") -> str:
    """List the files in the workspace, with their sizes.

    Args:
        path: A folder, relative to the workspace.
    """
    with inside(ctx, path) as place:
        return list_folder(place, ctx.workspace.resolve())


def _overwrite(place: Path, data: bytes) -> int:
    """The room is reserved first, so that a full disk leaves the old content whole."""
    with os.fdopen(os.open(place, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, len(data))
        except OSError as error:
            if error.errno == errno.ENOSPC:  # It also fails for no data, and on some file systems.
                raise
        file.write(data)
        return file.truncate()


def _not_utf8(path: str) -> str:
    return f"{path} is not UTF-8. Use run_python to read, change or convert it in its own encoding."


def _line_end_at(content: str, position: int) -> str:
    """That of the line at this position, or of the one before if it is the last and has none."""
    end = content.find("\n", position)
    return "\r\n" if content.endswith("\r\n", 0, (end if end >= 0 else content.rfind("\n")) + 1) else "\n"


def _lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(_MAX_LINE_BYTES):
        rest, cut_bytes = line, 0
        while not rest.endswith(b"\n") and (rest := file.readline(_MAX_TEXT_BYTES)):
            cut_bytes += len(rest)
        if cut_bytes:
            _, whole = codecs.utf_8_decode(line, "replace", False)  # Never cut inside a character.
            line = line[:whole] + f"[{cut_bytes + len(line) - whole} bytes cut here]\n".encode()
        yield line


def _image_type(start: bytes) -> _MediaType | None:
    if start.startswith(b"\x89PNG\r\n"):
        return "image/png"
    if start.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if start.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if start.startswith(b"RIFF") and start[8:12] == b"WEBP" else None
