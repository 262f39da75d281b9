"""Decides, for each file, between the workspace's version and the one on the user's disk.

It compares them with two earlier versions: what was `uploaded` from the folder, and what the `last` download
wrote there.
"""

import logging
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from toolcell_runtime.store.download_records import back_up
from toolcell_runtime.store.git_history import (
    find_uncommitted,
    is_ref_to,
    name_lost_refs,
    read_stashes,
    show_packed_branches,
)
from toolcell_runtime.store.git_refs import (
    GIT_FOLDER,
    GIT_OBJECT,
    current_ref,
    find_commit,
    packed_refs,
    parse_packed_refs,
    worktree_refs,
)
from toolcell_runtime.store.manifest import Entry, Manifest
from toolcell_runtime.store.objects import FileStore
from toolcell_runtime.store.originals import is_as_copied, is_refreshed_index
from toolcell_runtime.store.paths import name_some, parents
from toolcell_runtime.store.writing import BESIDE, free_name_beside, set_aside, write_files

logger = logging.getLogger(__name__)

_GIT_INDEX = re.compile(GIT_FOLDER + "/index")
_BRANCH = re.compile(GIT_FOLDER + "/refs/heads/(?P<name>.+)")
_PACKED_REFS = re.compile(GIT_FOLDER + "/packed-refs")
# Of these, a second version would be of no use. The stash's log is an exception: it lists the stashes.
_GIT_NOTES = re.compile(GIT_FOLDER + "/(index|COMMIT_EDITMSG|ORIG_HEAD|FETCH_HEAD|logs/(?!refs/stash).+)")
# Git rebuilds these, and works without them.
_GIT_CACHES = re.compile(GIT_FOLDER + "/(info/refs|objects/info/(packs|commit-graph))")
# Git reads a meaning into the mere presence of these: a ref, or a merge or a rebase that is under way.
_GIT_STATE = re.compile(
    GIT_FOLDER + r"/((?P<ref>refs/.+)|(rebase-merge|rebase-apply|sequencer)(/.+)?|[A-Z]+_[A-Z_]+)"
)


def repositories(manifest: Manifest) -> set[str]:
    """The folders that hold a `.git`. The workspace itself is ""."""
    return {path.rpartition("/")[0] for path in manifest.entries if f"/{path}".endswith("/.git")}


class ThreeWayMerge:
    def __init__(
        self, store: FileStore, folder: Path, uploaded: Manifest, last: Manifest, latest: Manifest
    ) -> None:
        self._store, self._folder = store, folder
        self._uploaded, self._last, self._latest = uploaded, last, latest
        self._git_roots = repositories(latest)
        self._protected = {path: entry for path, entry in latest.entries.items() if self._is_protected(path)}
        self._recorded = self._plan_record()
        self.written = Manifest(self._recorded, {**last.locations, **latest.locations})
        """What the next download may take for this one's doing."""
        self._packed_refs = cache(lambda repository: packed_refs(folder / repository))
        self._in_use = {
            path for index in {*last.entries, *self._protected} for path in self._checkout_in_use(index)
        }

    def apply(self, records: Path | None) -> list[str]:
        entries, left_alone, conflicts = dict(self._latest.entries), [], set()
        for path, entry in self._protected.items():
            if self._may_write(path, entry):
                continue
            is_old = entry in (self._last.entries.get(path), self._uploaded.entries.get(path))
            if entry.kind == "folder" or is_old or _GIT_NOTES.fullmatch(path) or _GIT_CACHES.fullmatch(path):
                del entries[path]
                if entry.kind != "folder" and os.path.lexists(self._folder / path):
                    left_alone.append(path)
            else:
                conflicts.add(path)
        self._name_conflicts(conflicts, entries)
        entries |= {parent: self._latest.entries[parent] for path in entries for parent in parents(path)}
        wanted = self._latest._replace(entries=set_aside(entries, conflicts, self._is_taken))
        if records and (
            uncommitted := set(find_uncommitted(self._folder, self._originals_in(wanted.entries)))
        ):
            back_up(self._folder, uncommitted, records)
        return sorted({*self._write(wanted), *left_alone})

    def written_so_far(self) -> Manifest | None:
        """The record for a download that has stopped, if it changed anything."""
        news = {
            path: entry
            for path, entry in self.written.entries.items()
            if entry.kind == "file"
            and entry != self._last.entries.get(path)
            and self._holds(self.written, path)
        }
        return self.written._replace(entries={**self._last.entries, **news}) if news else None

    def _name_conflicts(self, conflicts: set[str], entries: Mapping[str, Entry]) -> None:
        branches = {path: match for path in sorted(conflicts) if (match := _BRANCH.fullmatch(path))}
        if files := conflicts - branches.keys():
            logger.warning(
                "Kept your %s, which changed meanwhile. The workspace's version is beside it as *%s.",
                *(name_some(files), BESIDE),
            )
        for path, match in branches.items():
            if self._exists(path) or self._packed_commit(path):
                message = "Kept your branch %s. The workspace's is %s."
            else:
                message = "The workspace's branch %s is saved as %s."
            beside = free_name_beside(path, entries, self._is_taken)[match.start("name") :]
            logger.warning(message, name_some([match["name"]]), name_some([beside]))

    def _write(self, wanted: Manifest) -> list[str]:
        stashes = read_stashes(self._folder, wanted.entries)
        repacked = {
            path: self._packed_refs(match["repository"])
            for path, entry in self._protected.items()
            if (match := _PACKED_REFS.fullmatch(path)) and entry.kind == "file"
            if entry != self._last.entries.get(path)
        }
        saved = write_files(self._store, wanted, self._folder)
        self._packed_refs.cache_clear()
        self._handle_deletions()
        for path, before in repacked.items():
            known = (self._uploaded, self._last)
            created = show_packed_branches(self._store, self._latest, path, self._folder, known, before)
            self._recorded.update(created)  # Or the next download would take them for the user's.
            name_lost_refs((self._folder / path).parent, before)
        for commit in sorted(stashes - read_stashes(self._folder, wanted.entries)):
            logger.warning(
                "The workspace no longer has a stash. `git stash store %s` brings it back.", commit
            )
        return saved

    def _came_from_here(self, path: str) -> bool:
        """Whether it was uploaded from the folder, or lies in a folder that was."""
        return _lies_in(path, self._uploaded.entries)

    def _is_protected(self, path: str) -> bool:
        return self._came_from_here(path) or path in self._last.entries or _lies_in(path, self._git_roots)

    def _plan_record(self) -> dict[str, Entry]:
        """Of the files with no origin here, it has only those that a download wrote, for any workspace."""
        entries = {
            path: entry
            for path, entry in self._last.entries.items()
            if not path or (not self._came_from_here(path) and self._exists(path))
        }
        for path, entry in self._protected.items():
            if self._came_from_here(path) or not self._exists(path) or self._holds(self._last, path):
                entries[path] = entry
        return entries

    def _originals_in(self, wanted: Mapping[str, Entry]) -> list[str]:
        """The uploaded files that these would replace."""
        return [
            path
            for path, original in self._uploaded.entries.items()
            if original.kind == "file" and (entry := wanted.get(path)) and entry.kind != "folder"
            if entry.digests != original.digests and ".git/" not in path and self._holds(self._uploaded, path)
        ]

    def _checkout_in_use(self, index: str) -> list[str]:
        """A repository's index, HEAD and current branch, if the user has changed any of them.

        They stay together. With some from each side, the next commit would undo one side's work.
        The branches of the user's other worktrees always stay, since their files would not follow.
        """
        match = _GIT_INDEX.fullmatch(index)
        if not match or not (self._folder / match["repository"] / "HEAD").is_file():
            return []
        if not (index in self._last.entries or self._exists(index)):  # Nothing was ever staged here.
            return []
        repository = match["repository"]
        paths = [index, f"{repository}/HEAD"]
        packed = []
        if ref := current_ref(self._folder / repository):
            paths.append(branch := f"{repository}/{ref}")
            if not self._exists(branch):
                packed = [f"{repository}/packed-refs"]
        watched = paths if self._was_only_packed(paths[-1]) else paths + packed
        is_changed = any(self._exists(path) and not self._is_unchanged(path) for path in watched)
        elsewhere = worktree_refs(self._folder / repository)
        held = [f"{repository}/{each}" for each in elsewhere]
        if self._would_repack(repository, elsewhere):
            return [*held, *paths, f"{repository}/packed-refs"]
        theirs = os.fsdecode(self._read_latest(f"{repository}/HEAD")).strip().removeprefix("ref: ")
        cannot_follow = theirs in elsewhere or self._stays_behind(repository, theirs)
        return held + paths + packed if is_changed or cannot_follow else held

    def _stays_behind(self, repository: str, ref: str) -> bool:
        """Whether the workspace has this branch only in packed refs that cannot replace the user's."""
        path = f"{repository}/packed-refs"
        if not ref.startswith("refs/") or f"{repository}/{ref}" in self._latest.entries:
            return False
        is_users = self._exists(path) and not (self._is_unchanged(path) or self._holds(self._latest, path))
        if not is_users or self._has_news(path):
            return is_users
        ours = find_commit(self._folder / repository, ref, self._packed_refs(repository))
        return ours != parse_packed_refs(self._read_latest(path)).get(ref, ours)

    def _has_news(self, path: str) -> bool:
        return self._latest.entries.get(path) not in (None, self._last.entries.get(path))

    def _would_repack(self, repository: str, refs: Collection[str]) -> bool:
        """Whether the workspace's packed refs would move or delete one of these."""
        path = f"{repository}/packed-refs"
        ours = {ref: commit for ref in refs if (commit := self._packed_commit(f"{repository}/{ref}"))}
        if not (ours and self._has_news(path)):
            return False
        return not ours.items() <= parse_packed_refs(self._read_latest(path)).items()

    def _read_latest(self, path: str) -> bytes:
        contents = self._latest.contents(self._store, self._latest.entries.keys() & {path})
        return b"".join(chunk for _, chunks in contents for chunk in chunks)

    def _was_only_packed(self, path: str) -> bool:
        """Whether the user has packed a ref without moving it, and the workspace's can take over from it."""
        commit = self._packed_commit(path) if path in self._latest.entries else None
        return any(is_ref_to(each.entries.get(path), commit) for each in (self._last, self._uploaded))

    def _may_write(self, path: str, entry: Entry) -> bool:
        if path in self._in_use:
            return self._holds(self._latest, path) and entry != self._last.entries.get(path)
        if not self._exists(path):
            return self._may_create(path, entry)
        if entry.kind == "folder":
            return True
        if entry == self._last.entries.get(path):  # Written again only if the user undid the last download.
            return entry != self._uploaded.entries.get(path) and self._holds(self._uploaded, path)
        return is_as_copied(self._folder / path, entry) or self._is_unchanged(path)

    def _may_create(self, path: str, entry: Entry) -> bool:
        """Outside a repository, a download restores what is missing. In one, a removal is a change too."""
        if (state := _GIT_STATE.fullmatch(path)) and self._exists(f"{state['repository']}/HEAD"):
            is_packed = state["ref"] in self._packed_refs(state["repository"])
            would_hide = is_packed and not self._is_unchanged(f"{state['repository']}/packed-refs")
            return self._was_only_packed(path) or not (would_hide or path in self._last.entries)
        original = self._uploaded.entries.get(path)
        is_original = original and (entry == original or entry.kind == original.kind == "folder")
        if not is_original or GIT_OBJECT.fullmatch(path):  # The workspace's commits may need an object.
            return True
        candidates = (".git", *(f"{parent}/.git" for parent in parents(path)))
        nearest = max((each for each in candidates if each in self._uploaded.entries), key=len, default=None)
        return not (nearest and self._exists(nearest))

    def _is_taken(self, path: str, beside: str) -> bool:
        """Whether the name beside the path holds anything but a version that a download put there."""
        versions = [self._latest.entries[path]]
        if beside not in self._in_use:  # A branch that is checked out must not move.
            versions.append(self._last.entries.get(path, versions[0]))
        if commit := self._packed_commit(beside):
            return not any(is_ref_to(each, commit) for each in versions)
        return self._exists(beside) and not any(is_as_copied(self._folder / beside, v) for v in versions)

    def _packed_commit(self, path: str) -> str | None:
        """Where a ref points, if the disk has it only among the packed refs."""
        state = _GIT_STATE.fullmatch(path)
        if not (state and state["ref"]) or self._exists(path):
            return None
        return self._packed_refs(state["repository"]).get(state["ref"])

    def _exists(self, path: str) -> bool:
        return os.path.lexists(f"{self._folder}/{path}")

    def _holds(self, version: Manifest, path: str) -> bool:
        on_disk = self._folder / path
        is_same = is_as_copied(on_disk, version.entries.get(path))
        return is_same or is_refreshed_index(self._store, version, path, on_disk)

    def _is_unchanged(self, path: str) -> bool:
        return self._holds(self._last, path) or self._holds(self._uploaded, path)

    def _handle_deletions(self) -> None:
        """The user's files stay. Git's state goes, or the repository would hide the workspace's commits."""
        stale, before = set(), self._last.entries
        for path in sorted(before.keys() - self._protected.keys() - {""}, reverse=True):
            on_disk = self._folder / path
            if not os.path.lexists(on_disk) or on_disk.parent.resolve() != on_disk.parent:
                continue
            state = _GIT_STATE.fullmatch(path)
            if state and f"{state['repository']}/HEAD" in self._latest.entries:
                self._retire(path, state["repository"], state["ref"])
            elif before[path].kind != "folder" and ".git/" not in path and self._came_from_here(path):
                stale.add(path)
        if stale:
            logger.warning("Kept your %s, which the workspace no longer has.", name_some(stale))

    def _retire(self, path: str, repository: str, ref: str | None) -> None:
        """Deletes a ref that the workspace has packed, or the state of a merge or a rebase that is over."""
        on_disk, last = self._folder / path, self._last.entries[path]
        commit = self._packed_refs(repository).get(ref or "")
        if ref and not (commit and self._holds(self._latest, f"{repository}/packed-refs")):
            return  # It was deleted, or the packed refs here are the user's.
        if self._is_unchanged(path) and path not in self._in_use:
            with suppress(OSError):  # A folder may hold files that the workspace never had.
                on_disk.rmdir() if last.kind == "folder" else on_disk.unlink()
                self._recorded.pop(path, None)  # Or the next download would think that the user removed it.


def _lies_in(path: str, places: Collection[str]) -> bool:
    return any(each in places for each in (path, *parents(path), ""))
