"""Brings a workspace to a folder. Where its files came from there, the user's later changes are kept.

A manifest's `origin` says what each folder held when it was uploaded. A download into such a folder leaves a
record on this machine, so that the next one does not take what it wrote for the user's changes.
"""

import json
import logging
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from toolcell_proto.errors import UsageError
from toolcell_runtime.store.folders import path_digest
from toolcell_runtime.store.manifest import Entry, Manifest, decode_manifest, encode_manifest, load_manifest
from toolcell_runtime.store.objects import FileStore, sha256
from toolcell_runtime.store.originals import is_as_copied, is_refreshed_index
from toolcell_runtime.store.paths import name_some, parents
from toolcell_runtime.store.writing import BESIDE, set_aside, write_files

logger = logging.getLogger(__name__)

_RECORD_SECONDS = 90 * 24 * 3600
# Git reads a meaning into the mere presence of these: a ref, or a merge or a rebase that is under way.
_GIT_STATE = re.compile(
    r"(?P<repository>(.*/)?\.git(/modules/.+?)?)/"
    r"((?P<ref>refs/.+)|(rebase-merge|rebase-apply|sequencer)(/.+)?|[A-Z]+_[A-Z_]+)"
)


def download(store: FileStore, manifest: Manifest, folder: Path, records: Path | None = None) -> list[str]:
    """Returns the paths of the files and links that are now there. The records are kept in `records`."""
    place, origin = path_digest(folder), load_manifest(store, manifest.origin)
    entries = {key.partition("/")[2]: entry for key, entry in origin.entries.items() if key.startswith(place)}
    if not entries:
        return write_files(store, manifest, folder)
    uploaded = Manifest(entries, origin.locations)
    record = records and records / f"{place}-{sha256(json.dumps(entries).encode())}"
    last = _read_record(record) or uploaded
    try:
        merge = _Merge(store, folder.resolve(), uploaded, last, manifest)
        saved = merge.apply()
    except OSError as error:
        raise UsageError(f"Cannot change {error.filename or folder}: {error.strerror}.") from None
    if record and merge.shared.entries != last.entries:
        _write_record(record, merge.shared)
    return saved


class _Merge:
    def __init__(
        self, store: FileStore, folder: Path, uploaded: Manifest, last: Manifest, latest: Manifest
    ) -> None:
        self._store, self._folder = store, folder
        self._uploaded, self._last, self._latest = uploaded, last, latest
        whole = {"": last.entries[""]} if "" in last.entries else {}
        entries = {path: entry for path, entry in latest.entries.items() if self._came_from_here(path)}
        self.shared = Manifest(whole | entries, latest.locations)
        """The part of the workspace that stands for what was uploaded from the folder."""

    def apply(self) -> list[str]:
        entries, left_alone, conflicts = dict(self._latest.entries), [], set()
        for path, entry in self.shared.entries.items():
            if not path or self._may_write(path, entry):
                continue
            if entry.kind == "folder" or entry == self._last.entries.get(path):
                del entries[path]
                if entry.kind != "folder" and os.path.lexists(self._folder / path):
                    left_alone.append(path)
            else:
                conflicts.add(path)
        if conflicts:
            logger.warning(
                "Kept your %s, which changed meanwhile. The workspace's version is beside it as *%s.",
                *(name_some(conflicts), BESIDE),
            )
        entries |= {parent: self._latest.entries[parent] for path in entries for parent in parents(path)}
        wanted = self._latest._replace(entries=set_aside(entries, conflicts))
        saved = write_files(self._store, wanted, self._folder)
        self._handle_deletions()
        return sorted({*saved, *left_alone})

    def _came_from_here(self, path: str) -> bool:
        """Whether it was uploaded from the folder, or lies in a folder that was."""
        return any(each in self._uploaded.entries for each in (path, *parents(path), ""))

    def _may_write(self, path: str, entry: Entry) -> bool:
        on_disk, last = self._folder / path, self._last.entries.get(path)
        if not os.path.lexists(on_disk):
            state = _GIT_STATE.fullmatch(path) if last else None
            return not (state and (self._folder / state["repository"] / "HEAD").exists())
        if entry.kind == "folder":
            return True
        if entry == last:  # It is written again only if the user has undone the last download.
            original = self._uploaded.entries.get(path)
            return entry != original and is_as_copied(on_disk, original)
        return is_as_copied(on_disk, entry) or self._is_unchanged(path)

    def _is_unchanged(self, path: str) -> bool:
        on_disk = self._folder / path
        return any(
            is_as_copied(on_disk, version.entries.get(path))
            or is_refreshed_index(self._store, version, path, on_disk)
            for version in (self._last, self._uploaded)
        )

    def _handle_deletions(self) -> None:
        """The user's files stay. Git's state goes, or the repository would hide the workspace's commits."""
        stale, before = set(), self._last.entries
        for path in sorted(before.keys() - self.shared.entries.keys(), reverse=True):
            on_disk = self._folder / path
            if not os.path.lexists(on_disk) or on_disk.parent.resolve() != on_disk.parent:
                continue
            if self._is_spent_git_state(path) and self._is_unchanged(path):
                with suppress(OSError):  # A folder may hold files that the workspace never had.
                    on_disk.rmdir() if before[path].kind == "folder" else on_disk.unlink()
            elif before[path].kind != "folder" and ".git/" not in path:
                stale.add(path)
        if stale:
            logger.warning("Kept your %s, which the workspace no longer has.", name_some(stale))

    def _is_spent_git_state(self, path: str) -> bool:
        state = _GIT_STATE.fullmatch(path)
        if not state or f"{state['repository']}/HEAD" not in self._latest.entries:
            return False
        if not state["ref"]:
            return True
        packed = f"{state['repository']}/packed-refs"  # A ref that has not moved there was deleted.
        if not is_as_copied(self._folder / packed, self._latest.entries.get(packed)):
            return False
        return os.fsencode(f" {state['ref']}\n") in (self._folder / packed).read_bytes()


def _read_record(record: Path | None) -> Manifest | None:
    with suppress(OSError, ValueError):  # Without one, a download only keeps more of the folder's files.
        return decode_manifest(record.read_bytes()) if record else None
    return None


def _write_record(record: Path, shared: Manifest) -> None:
    with suppress(OSError):
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.write_bytes(encode_manifest(shared))
        for each in record.parent.iterdir():
            if each.stat().st_mtime < time.time() - _RECORD_SECONDS:
                each.unlink()
