"""The files that a repository on the caller's disk tracks, as Git holds them."""

import os
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

from toolcell_runtime.store.git_refs import common_folder, current_commit


class GitIndex:
    """Paths are absolute. If Git is missing or cannot read the repository, nothing counts as tracked."""

    def __init__(self, folder: Path, git_folder: Path) -> None:
        self._folder = folder
        self._git_folder = git_folder

    def tracks(self, path: Path) -> bool:
        """Whether it tracks the file, or anything in the folder."""
        name = os.fsencode(path.relative_to(self._folder))
        return b"\0%s\0" % name in self._names or b"\0%s/" % name in self._names

    def read(self, path: Path) -> bytes | None:
        return self._git("cat-file", "blob", f":0:{path.relative_to(self._folder)}")

    def entries(self) -> bytes | None:
        """What is staged, without the times and sizes that Git caches beside it."""
        return self._git("ls-files", "--stage", "-v", "-z")

    def uncommitted(self) -> set[Path] | None:
        """The files that `git status` lists or has been told to overlook. None if it fails."""
        listing = self._git(
            *("--no-optional-locks", f"--work-tree={self._folder}", "status", "--porcelain", "-z"),
            *("--untracked-files=all", "--no-renames", "--ignore-submodules"),
            head=current_commit(self._git_folder),
        )
        if listing is None:
            return None
        names = [line[3:] for line in listing.split(b"\0")]
        names += [
            line[2:] for line in (self._git("ls-files", "-v", "-z") or b"").split(b"\0") if line[:1] != b"H"
        ]
        return {self._folder / os.fsdecode(name) for name in names if name}

    @cached_property
    def _names(self) -> bytes:
        return b"\0" + (self._git("ls-files", "-z") or b"")

    def _git(self, *arguments: str, head: str | None = None) -> bytes | None:
        # A repository's config can name programs for Git to run, and a tool may have written it.
        # So Git works in an empty repository, which borrows only the index and the objects.
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "refs").mkdir()
            Path(empty, "HEAD").write_bytes(os.fsencode(head or "ref: refs/heads/main") + b"\n")
            env = {
                "PATH": os.environ.get("PATH", os.defpath),
                "GIT_DIR": empty,
                "GIT_INDEX_FILE": str(self._git_folder / "index"),
                "GIT_OBJECT_DIRECTORY": str(common_folder(self._git_folder) / "objects"),
            }
            try:
                return subprocess.check_output(
                    ["git", *arguments], cwd=empty, env=env, stderr=subprocess.DEVNULL
                )
            except (OSError, subprocess.CalledProcessError):
                return None


def stages_the_same(index: Path, other: bytes) -> bool:
    """Whether an index holds the same files as one with this content."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("objects").mkdir()
        (folder / "index").write_bytes(other)
        entries = GitIndex(folder, folder).entries()
        return entries is not None and entries == GitIndex(folder, index.parent).entries()


def read_pointer(file: Path) -> Path:
    """Where a `.git` that is a file says that Git's own files are."""
    return Path(os.fsdecode(file.read_bytes().removeprefix(b"gitdir:").strip()))


def find_index(folder: Path, root: Path) -> GitIndex | None:
    """The index of a repository that starts at `folder`, if Git's own files are under `root` too."""
    git_folder = folder / ".git"
    if git_folder.is_file():  # A submodule's or a worktree's.
        git_folder = folder / read_pointer(git_folder)
    if (git_folder / "index").is_file() and git_folder.resolve().is_relative_to(root):
        return GitIndex(folder, git_folder)
    return None
