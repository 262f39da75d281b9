"""Reads a repository's refs from the caller's disk, without running Git there."""

import os
import re
from pathlib import Path

_PACKED_REF = re.compile(r"^([0-9a-f]{40,64}) (refs/.+)$", re.MULTILINE)


def current_ref(git_folder: Path) -> str | None:
    """The branch that is checked out, as in `refs/heads/main`."""
    head = _read(git_folder / "HEAD")
    return head.removeprefix("ref: ").strip() if head.startswith("ref: refs/") else None


def current_commit(git_folder: Path) -> str | None:
    """None before the first commit."""
    ref = current_ref(git_folder)
    return _read(git_folder / (ref or "HEAD")).strip() or packed_refs(git_folder).get(ref or "")


def packed_refs(git_folder: Path) -> dict[str, str]:
    """Each one's commit. A loose ref of the same name hides it."""
    return {ref: commit for commit, ref in _PACKED_REF.findall(_read(git_folder / "packed-refs"))}


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes()) if path.is_file() else ""
