"""Finds the commits and the uncommitted work that copying a repository's files would hide or lose."""

import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path

from toolcell_runtime.store.git_index import GitIndex, find_git_folder
from toolcell_runtime.store.git_refs import (
    GIT_FOLDER,
    current_ref,
    find_commit,
    packed_refs,
    parse_packed_refs,
    worktree_refs,
)
from toolcell_runtime.store.manifest import Entry, Manifest
from toolcell_runtime.store.objects import FileStore, sha256
from toolcell_runtime.store.paths import as_text, name_some
from toolcell_runtime.store.writing import names_beside
from toolcell_runtime.terminal import escape_controls

logger = logging.getLogger(__name__)

_HEAD_LOG = re.compile(GIT_FOLDER + "/logs/HEAD")
_STASH_LOG = re.compile(GIT_FOLDER + "/logs/refs/stash")
_BRANCH_OR_TAG = re.compile(r"refs/(?P<kind>heads|tags)/(?P<name>[^-].*)")
_LOGGED_COMMIT = re.compile(rb"^\w+ ([0-9a-f]{40,64}) ", re.MULTILINE)


def read_head_logs(store: FileStore, latest: Manifest, uploaded: Manifest) -> dict[str, list[str]]:
    """A digest of each line of each repository's log of HEAD. A log that is as it was uploaded has none."""
    logs = [
        path for path, entry in latest.entries.items() if entry.kind == "file" and _HEAD_LOG.fullmatch(path)
    ]
    changed = (path for path in logs if latest.entries[path] != uploaded.entries.get(path))
    lines = {path: b"".join(chunks).splitlines() for path, chunks in latest.contents(store, changed)}
    return {path: [*map(sha256, lines.get(path, ()))] for path in logs}


def has_diverged(logs: Mapping[str, list[str]], last_moves: Mapping[str, str], folder: Path) -> bool:
    """Whether the last download brought a commit that this version never saw, as may be so for a fork."""
    return any(
        path in logs and move not in logs[path] and os.path.lexists(folder / path)
        for path, move in last_moves.items()
    )


def find_uncommitted(folder: Path, paths: Iterable[str]) -> Iterator[str]:
    """Those of the files that are in a repository, and that Git cannot vouch for."""

    @cache
    def root_of(place: Path) -> Path | None:
        if os.path.lexists(place / ".git"):
            return place
        return root_of(place.parent) if place.parent != place else None

    by_root: defaultdict[Path, list[str]] = defaultdict(list)
    for path in paths:
        if root := root_of((folder / path).parent):
            by_root[root].append(path)
    for root, inside in by_root.items():
        changed = GitIndex(root, find_git_folder(root)).uncommitted()
        yield from (path for path in inside if changed is None or folder / path in changed)


def read_stashes(folder: Path, paths: Iterable[str]) -> set[str]:
    """The commits that are listed in those of the paths that are a stash's log."""
    logs = (folder / path for path in paths if _STASH_LOG.fullmatch(path))
    return {
        commit.decode()
        for log in logs
        if log.is_file()
        for commit in _LOGGED_COMMIT.findall(log.read_bytes())
    }


def is_ref_to(entry: Entry | None, commit: str | None) -> bool:
    """Whether the entry is a loose ref that points to the commit."""
    return bool(entry and commit and entry.digests == (sha256(f"{commit}\n".encode()),))


def name_lost_refs(git_folder: Path, before: Mapping[str, str]) -> None:
    """Warn of each branch or tag that was in the packed refs `before`, and is now gone."""
    here = packed_refs(git_folder)
    for ref, commit in before.items():
        if (match := _BRANCH_OR_TAG.fullmatch(ref)) and not find_commit(git_folder, ref, here):
            kind, name = (
                "branch" if match["kind"] == "heads" else "tag",
                escape_controls(as_text(match["name"])),
            )
            message = "The workspace no longer has a %s. `git %s %s %s` brings it back."
            logger.warning(message, kind, kind, shlex.quote(name), commit)


def show_packed_branches(
    store: FileStore,
    latest: Manifest,
    path: str,
    folder: Path,
    known: Iterable[Manifest],
    before: Mapping[str, str],
) -> dict[str, Entry]:
    """Give a name to each branch in the workspace's packed refs, at `path`, that the user's refs hide.

    It passes over a branch that has not moved since a `known` version, or since the packed refs `before`.
    Returns the loose refs that it wrote for branches that are new here.
    """
    repository = path.rpartition("/")[0]
    git_folder = folder / repository
    if not git_folder.is_dir():  # A worktree's is a file, so the workspace's whole folder was set aside.
        return {}
    here, created = packed_refs(git_folder), {}
    checked_out = {current_ref(git_folder), *worktree_refs(git_folder)}  # Perhaps with no commit yet.
    [content] = (b"".join(chunks) for _, chunks in latest.contents(store, [path]))
    for ref, commit in parse_packed_refs(content).items():
        loose = f"{repository}/{ref}"
        if not ref.startswith("refs/heads/") or ".." in ref or loose in latest.entries:
            continue
        is_old = any(is_ref_to(each.entries.get(loose), commit) for each in known)
        if is_old or commit in (before.get(ref), find_commit(git_folder, ref, here)):
            continue
        names = names_beside(ref) if ref in checked_out else chain([ref], names_beside(ref))
        name = next(each for each in names if find_commit(git_folder, each, here) in (None, commit))
        shown, shown_beside = (name_some([each.removeprefix("refs/heads/")]) for each in (ref, name))
        if not _create_ref(git_folder / name, commit):
            logger.warning(
                "The workspace's branch %s cannot have that name here. It is at commit %s.", shown, commit
            )
        elif name == ref:  # The store lacks its content, so only its time shows that it is unchanged.
            created[loose] = Entry("file", modified_ns=(git_folder / ref).stat().st_mtime_ns)
        else:
            logger.warning(
                "Kept your branch %s. The workspace's is %s, at commit %s.", shown, shown_beside, commit
            )
    return created


def _create_ref(path: Path, commit: str) -> bool:
    """False if a link is in the way, or another branch, as `fix` is for `fix/a`."""
    if path.resolve() != path:
        return False
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{commit}\n")
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            return False
    return True
