"""Reading, writing, editing and listing the workspace's files."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from toolcell import Image, Permissions, ToolContext, ToolFailure, tool

from .limits import LIMITS

_MAX_TEXT_BYTES = 32 * 1024
_MAX_LINE_BYTES = 4 * 1024
_MAX_IMAGE_BYTES = 3_750_000  # Five megabytes in base64, the least that a provider takes.
_MAX_LISTED = 500
_READS, _WRITES = Permissions(filesystem="read"), Permissions(filesystem=True)

_MediaType = Literal["image/png", "image/jpeg", "image/gif", "image/webp"]


@tool(permissions=_READS, **LIMITS)
def read_file(ctx: ToolContext, path: str, first_line: int = 1, line_count: int = 500) -> str | Image:
    """Read part of a text file in the workspace, or look at a PNG, JPEG, GIF or WebP image.

    Args:
        path: Relative to the workspace.
        first_line: Counted from 1.
        line_count: The most lines to read.
    """
    with _inside(ctx, path) as place, place.open("rb") as file:
        start, size = file.peek(), place.stat().st_size
        if media_type := _image_type(start):
            if size > _MAX_IMAGE_BYTES:
                raise ToolFailure(
                    "too_large", f"{path} has {size} bytes. Scale it to under {_MAX_IMAGE_BYTES}."
                )
            return Image(data=file.read(), media_type=media_type)
        if b"\0" in start:
            raise ToolFailure("not_text", f"{path} is binary, of {size} bytes. Examine it with run_python.")
        shown, number = bytearray(), 0
        for number, line in enumerate(_lines(file), 1):
            if number >= first_line + line_count or len(shown) > _MAX_TEXT_BYTES:
                shown += f"[The file has {size} bytes, and goes on at line {number}.]".encode()
                break
            if number >= first_line:
                shown += line
        return shown.decode("utf-8-sig", "replace") or f"[The file has {number} lines.]"


@tool(permissions=_WRITES, **LIMITS)
def write_file(ctx: ToolContext, path: str, content: str) -> str:
    """Create or replace a text file in the workspace. It lasts between calls, and the user receives it.

    Args:
        path: Relative to the workspace. Missing folders are made.
        content: The whole file.
    """
    with _inside(ctx, path) as place:
        place.parent.mkdir(parents=True, exist_ok=True)
        return f"Wrote {place.write_bytes(content.encode())} bytes to {path}."


@tool(permissions=_WRITES, **LIMITS)
def edit_file(ctx: ToolContext, path: str, old: str, new: str, replace_all: bool = False) -> str:
    """Replace a passage in a text file in the workspace. The change lasts between calls.

    Args:
        path: Relative to the workspace.
        old: The exact text to replace, with enough around it to occur only once.
        new: What takes its place.
        replace_all: Replace it wherever it occurs.
    """
    with _inside(ctx, path) as place:
        content, before, after = place.read_bytes(), old.encode(), new.encode()
        if b"\r\n" in content and content.count(b"\r\n") == content.count(b"\n"):  # Models write only \n.
            before, after = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (before, after))
        count = content.count(before) if before else 0
        if not count:
            raise ToolFailure("no_match", f"That text is not in {path}. Read the file, and copy it exactly.")
        if count > 1 and not replace_all:
            raise ToolFailure(
                "ambiguous", f"That text is in {path} {count} times. Give more, or replace_all."
            )
        place.write_bytes(content.replace(before, after))
        return f"Edited {path} in {count} {'place' if count == 1 else 'places'}."


@tool(permissions=_READS, **LIMITS)
def list_files(ctx: ToolContext, path: str = ".") -> str:
    """List the files in the workspace, with their sizes. They are all that lasts between calls.

    Args:
        path: A folder, relative to the workspace.
    """
    lines: list[str] = []
    with _inside(ctx, path) as place:
        root, folders = ctx.workspace.resolve(), deque([place])
        while folders and len(lines) <= _MAX_LISTED:  # Level by level, so that a cut spares the top.
            for child in sorted(folders.popleft().iterdir())[: _MAX_LISTED + 1]:
                name = child.relative_to(root)
                if child.is_symlink():
                    lines.append(f"{name} -> {child.readlink()}")
                elif child.is_dir():
                    lines.append(f"{name}/")
                    folders.append(child)
                else:
                    lines.append(f"{name} ({child.stat().st_size} bytes)")
    cut = ["[There are more. List one folder, or use run_shell.]"] if len(lines) > _MAX_LISTED else []
    return "\n".join(sorted(lines[:_MAX_LISTED]) + cut) or "[There are no files.]"


@contextmanager
def _inside(ctx: ToolContext, path: str) -> Iterator[Path]:
    place = Path(os.path.realpath(ctx.workspace / path))
    if not place.is_relative_to(ctx.workspace.resolve()):
        raise ToolFailure("outside_workspace", f"{path} is outside the workspace, {ctx.workspace}.")
    try:
        yield place
    except FileNotFoundError:
        raise ToolFailure("not_found", f"There is no {path}. list_files shows what there is.") from None
    except OSError as error:
        raise ToolFailure("file_error", f"{path}: {error.strerror}.") from None


def _lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(_MAX_LINE_BYTES):
        rest, cut_bytes = line, 0
        while not rest.endswith(b"\n") and (rest := file.readline(_MAX_TEXT_BYTES)):
            cut_bytes += len(rest)
        yield line + f"[{cut_bytes} bytes cut here]\n".encode() if cut_bytes else line


def _image_type(start: bytes) -> _MediaType | None:
    if start.startswith(b"\x89PNG\r\n"):
        return "image/png"
    if start.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if start.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if start.startswith(b"RIFF") and start[8:12] == b"WEBP" else None
