"""The files that a repository on the caller's disk tracks, as Git holds them.

Git would take a tracked file that an upload leaves out for deleted. So the uploaded index marks it
skip-worktree, and a download takes the mark off again.
"""

import os
import re
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from toolcell_runtime.store.git_refs import common_folder, current_commit

_SHA256 = re.compile(rb'^\s*objectformat\s*=\s*"?sha256', re.IGNORECASE | re.MULTILINE)
_SHA256_CONFIG = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"


class Staged(NamedTuple):
    name: str
    version: str
    """Its mode, object and stage."""
    tag: str
    """H for a plain file, S for skip-worktree and M for a conflict. Lower case means assume-unchanged."""

    @property
    def is_skipped(self) -> bool:
        return self.tag in "Ss"

    @property
    def has_conflict(self) -> bool:
        return self.tag in "Mm"

    def unskipped(self) -> "Staged":
        return self._replace(tag={"S": "H", "s": "h"}.get(self.tag, self.tag))


class GitIndex:
    """Paths are absolute. If Git is missing or cannot read the repository, nothing counts as tracked."""

    def __init__(self, folder: Path, git_folder: Path, file: Path | None = None) -> None:
        self._folder = folder
        self._git_folder = git_folder
        self.file = (file or git_folder / "index").absolute()

    def tracks(self, path: Path) -> bool:
        """Whether it tracks the file, or anything in the folder."""
        name = os.fsencode(path.relative_to(self._folder))
        return b"\0%s\0" % name in self._names or b"\0%s/" % name in self._names

    def read(self, path: Path) -> bytes | None:
        return self._git("cat-file", "blob", f":0:{path.relative_to(self._folder)}")

    def entries(self) -> list[Staged] | None:
        """What is staged, without the times and sizes that Git caches beside it."""
        if (listing := self._git("ls-files", "--stage", "-v", "-z")) is None:
            return None
        lines = (line.partition("\t") for line in os.fsdecode(listing).split("\0") if line)
        return [Staged(name, details[2:], details[0]) for details, _, name in lines]

    def marked(self, names: Iterable[str], *, skip: bool) -> bytes | None:
        """A copy of the index, with skip-worktree set or cleared for these entries. None if Git fails."""
        with tempfile.TemporaryDirectory() as scratch:
            copy = GitIndex(self._folder, self._git_folder, Path(scratch, "index"))
            shutil.copyfile(self.file, copy.file)
            option = "--skip-worktree" if skip else "--no-skip-worktree"
            listing = b"".join(os.fsencode(name) + b"\0" for name in names)
            # A split copy could depend on a new shared index, which is not kept.
            output = copy._git("update-index", "--no-split-index", option, "-z", "--stdin", stdin=listing)
            return None if output is None else copy.file.read_bytes()

    def uncommitted(self) -> set[Path] | None:
        """The files that `git status` lists or has been told to overlook. None if it fails."""
        listing = self._git(
            *("--no-optional-locks", f"--work-tree={self._folder}", "status", "--porcelain", "-z"),
            *("--untracked-files=all", "--no-renames", "--ignore-submodules"),
            head=current_commit(self._git_folder),
        )
        if listing is None:
            return None
        names = [os.fsdecode(line[3:]) for line in listing.split(b"\0") if line]
        names += [entry.name for entry in self.entries() or () if entry.tag != "H"]
        return {self._folder / name for name in names}

    @cached_property
    def _names(self) -> bytes:
        return b"\0" + (self._git("ls-files", "-z") or b"")

    def _uses_sha256(self) -> bool:
        config = common_folder(self._git_folder) / "config"
        return config.is_file() and bool(_SHA256.search(config.read_bytes()))

    def _git(self, *arguments: str, head: str | None = None, stdin: bytes = b"") -> bytes | None:
        # A repository's config can name programs for Git to run, and a tool may have written it.
        # So Git works in an empty repository, which borrows only the index and the objects.
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "refs").mkdir()
            Path(empty, "HEAD").write_bytes(os.fsencode(head or "ref: refs/heads/main") + b"\n")
            if self._uses_sha256():
                Path(empty, "config").write_text(_SHA256_CONFIG)
            for shared in self._git_folder.absolute().glob("sharedindex.*"):  # The rest of a split index.
                Path(empty, shared.name).symlink_to(shared)
            env = {
                "PATH": os.environ.get("PATH", os.defpath),
                "GIT_DIR": empty,
                "GIT_INDEX_FILE": str(self.file),
                "GIT_OBJECT_DIRECTORY": str(common_folder(self._git_folder).absolute() / "objects"),
            }
            try:
                return subprocess.check_output(
                    ["git", *arguments], cwd=empty, env=env, input=stdin, stderr=subprocess.DEVNULL
                )
            except (OSError, subprocess.CalledProcessError):
                return None


def stages_the_same(index: Path, other: bytes) -> bool:
    """Whether an index holds the same files as a workspace's with this content, which may have more marks."""
    with tempfile.TemporaryDirectory() as name:
        (copy := Path(name, "index")).write_bytes(other)
        theirs, ours = (GitIndex(index.parent, index.parent, file).entries() for file in (copy, index))
    if theirs is None or ours is None or len(theirs) != len(ours):
        return False
    return all(own in (entry, entry.unskipped()) for own, entry in zip(ours, theirs, strict=True))


def clear_new_marks(draft: Path, index: Path) -> None:
    """Before `draft` replaces the user's index, stop it from skipping any file that theirs does not skip."""
    git_folder = index.parent
    theirs = GitIndex(git_folder, git_folder, draft)
    if skipped := {entry.name for entry in theirs.entries() or () if entry.is_skipped}:
        ours = GitIndex(git_folder, git_folder).entries() or ()
        names = skipped & {entry.name for entry in ours if not entry.is_skipped}
        if names and (content := theirs.marked(names, skip=False)):
            draft.chmod(draft.stat().st_mode | stat.S_IWUSR)
            draft.write_bytes(content)


def read_pointer(file: Path) -> Path:
    """Where a `.git` that is a file says that Git's own files are."""
    return Path(os.fsdecode(file.read_bytes().removeprefix(b"gitdir:").strip()))


def find_git_folder(folder: Path) -> Path:
    """Where Git's own files are, for a repository that starts at `folder`."""
    git = folder / ".git"
    return folder / read_pointer(git) if git.is_file() else git  # A submodule's or a worktree's is a file.


def find_index(folder: Path, root: Path) -> GitIndex | None:
    """The index of a repository that starts at `folder`, if Git's own files are under `root` too."""
    git_folder = find_git_folder(folder)
    if (git_folder / "index").is_file() and git_folder.resolve().is_relative_to(root):
        return GitIndex(folder, git_folder)
    return None
