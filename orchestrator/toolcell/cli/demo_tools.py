"""The tools of `toolcell demo`. Like any tool file, this is only ever imported in a sandbox."""

import os
import socket
from pathlib import Path

from toolcell import Permissions, tool

visits = 0


@tool
def sum_numbers(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


@tool
def count_letter(word: str, letter: str) -> int:
    """Count how often a letter occurs in a word."""
    return word.count(letter)


@tool
def look_around() -> dict[str, object]:
    """Describe the machine, and count the visits to it."""
    global visits
    visits += 1
    return {
        "visits": visits,
        "is_root": os.getuid() == 0,
        "read_only_system": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
        "network_interfaces": [name for _, name in socket.if_nameindex()],
    }


@tool(timeout=0.5)
def loop_forever() -> None:
    """Loop forever."""
    while True:
        pass


@tool(permissions=Permissions(filesystem=True, destructive=True))
def delete_file(path: str) -> str:
    """Delete a file from the workspace."""
    Path(path).unlink()
    return f"deleted {path}"
