"""Reads a repository's refs from the caller's disk, without running Git there."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

GIT_FOLDER = r"(?P<repository>(.*/)?\.git(/modules/.+?)?)"
"""A pattern for the folder of Git's own files, a submodule's included."""
GIT_FILE = re.compile(GIT_FOLDER + "/.+")
GIT_OBJECT = re.compile(GIT_FOLDER + r"/(objects/.+|sharedindex\.\w+)")
"""Named by its content, and needed by whatever refers to it. So is the shared part of a split index."""
_PACKED_REF = re.compile(r"^([0-9a-f]{40,64}) (refs/[^\0\n]+)$", re.MULTILINE)


def current_ref(git_folder: Path) -> str | None:
    """The branch that is checked out, as in `refs/heads/main`."""
    head = _read(git_folder / "HEAD")
    return head.removeprefix("ref: ") if head.startswith("ref: refs/") else None


def worktree_refs(git_folder: Path) -> set[str]:
    """The branches that are checked out in other worktrees. One that only a sandbox had does not count."""
    worktrees = (each for each in git_folder.glob("worktrees/*") if (each / _read(each / "gitdir")).is_file())
    return {ref for each in worktrees if (ref := current_ref(each))}


def current_commit(git_folder: Path) -> str | None:
    """None before the first commit."""
    if not (ref := current_ref(git_folder)):
        return _read(git_folder / "HEAD") or None
    common = common_folder(git_folder)
    return find_commit(common, ref, packed_refs(common))


def common_folder(git_folder: Path) -> Path:
    """Where the branches and the objects are. A worktree has those of its main checkout."""
    return git_folder / _read(git_folder / "commondir")


def find_commit(git_folder: Path, ref: str, packed: Mapping[str, str]) -> str | None:
    """A loose ref hides a packed one of the same name."""
    return _read(git_folder / ref) or packed.get(ref)


def packed_refs(git_folder: Path) -> dict[str, str]:
    path = git_folder / "packed-refs"
    return parse_packed_refs(path.read_bytes()) if path.is_file() else {}


def parse_packed_refs(content: bytes) -> dict[str, str]:
    """Each one's commit."""
    return {ref: commit for commit, ref in _PACKED_REF.findall(os.fsdecode(content))}


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes().strip()) if path.is_file() else ""
