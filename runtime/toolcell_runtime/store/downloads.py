"""Brings a workspace to a folder. Where its files came from there, the user's later changes are kept.

A manifest's `origin` says what each folder held when it was uploaded. A download into such a folder leaves a
record on this machine, so that the next one does not take what it wrote for the user's changes.

A repository gets that care even with no origin here, since the folder may be a moved checkout or a clone.
"""

import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from toolcell_proto.errors import UsageError
from toolcell_runtime.store.download_records import back_up, read_record, write_record
from toolcell_runtime.store.folders import path_digest
from toolcell_runtime.store.git_index import find_index
from toolcell_runtime.store.git_refs import current_ref, packed_refs
from toolcell_runtime.store.manifest import Entry, Manifest, load_manifest
from toolcell_runtime.store.objects import FileStore, sha256
from toolcell_runtime.store.originals import has_content, is_as_copied, is_refreshed_index
from toolcell_runtime.store.paths import name_some, parents
from toolcell_runtime.store.writing import BESIDE, set_aside, write_files

logger = logging.getLogger(__name__)

_GIT_FOLDER = r"(?P<repository>(.*/)?\.git(/modules/.+?)?)"
_GIT_INDEX = re.compile(_GIT_FOLDER + "/index")
_GIT_OBJECT = re.compile(_GIT_FOLDER + "/objects/.+")
# Of these, a second version would be of no use. The stash's log is an exception: it lists the stashes.
_GIT_NOTES = re.compile(_GIT_FOLDER + "/(index|COMMIT_EDITMSG|ORIG_HEAD|FETCH_HEAD|logs/(?!refs/stash).+)")
# Git reads a meaning into the mere presence of these: a ref, or a merge or a rebase that is under way.
_GIT_STATE = re.compile(
    _GIT_FOLDER + r"/((?P<ref>refs/.+)|(rebase-merge|rebase-apply|sequencer)(/.+)?|[A-Z]+_[A-Z_]+)"
)


def download(store: FileStore, manifest: Manifest, folder: Path, records: Path | None = None) -> list[str]:
    """Returns the paths of the files and links that are now there. The records are kept in `records`."""
    place, origin = path_digest(folder), load_manifest(store, manifest.origin)
    entries = {key.partition("/")[2]: entry for key, entry in origin.entries.items() if key.startswith(place)}
    if not (entries or _repositories(manifest)):
        return write_files(store, manifest, folder)
    uploaded = Manifest(entries, origin.locations)
    upload_key = json.dumps(entries.get("", entries))  # Adding files to a whole folder keeps its record.
    record = records and records / f"{place}-{sha256(upload_key.encode())}"
    last = (record and read_record(record)) or uploaded
    if entries and last is not uploaded and _has_diverged(store, manifest, last, folder):
        last, record = uploaded, None  # What the other version wrote then counts as the user's work.
    try:
        merge = _Merge(store, folder.resolve(), uploaded, last, _spare_environments(manifest, last, folder))
        return _apply(merge, record, records)
    except OSError as error:
        raise UsageError(f"Cannot change {error.filename or folder}: {error.strerror}.") from None


def _apply(merge: "_Merge", record: Path | None, records: Path | None) -> list[str]:
    try:
        saved = merge.apply(records)
    except BaseException:
        if record and (written := merge.written_so_far()):
            write_record(record, written)
            logger.warning("The download stopped partway. Run it again to finish it.")
        raise
    if record and merge.has_news:
        write_record(record, merge.shared)
    return saved


def _repositories(manifest: Manifest) -> set[str]:
    """The folders that hold a `.git`. The workspace itself is ""."""
    return {path.rpartition("/")[0] for path in manifest.entries if f"/{path}".endswith("/.git")}


def _has_diverged(store: FileStore, latest: Manifest, last: Manifest, folder: Path) -> bool:
    """Whether the last download had commits that this version never saw, as a fork or an earlier job may not.

    Git only appends to its log of HEAD, so a version that continues another begins with that one's log.
    """
    for path, earlier in last.entries.items():
        if f"/{path}".endswith("/.git/logs/HEAD") and os.path.lexists(folder / path):
            entry = latest.entries.get(path)
            if not (entry and entry.kind == "file"):
                return True
            for _, chunks in latest.contents(store, [path]):
                if not has_content(io.BytesIO(b"".join(chunks)[: earlier.size]), earlier):
                    return True
    return False


def _spare_environments(latest: Manifest, last: Manifest, folder: Path) -> Manifest:
    """The user's virtual environment was not uploaded, and would break if a sandbox's were mixed into it."""
    markers = (path for path in latest.entries.keys() - last.entries.keys() if path.endswith("/pyvenv.cfg"))
    if taken := {path.rpartition("/")[0] for path in markers if (folder / path).exists()}:
        message = "Kept your virtual environment %s. The workspace's is beside it as *%s."
        logger.warning(message, name_some(taken), BESIDE)
    return latest._replace(entries=set_aside(latest.entries, taken))


class _Merge:
    def __init__(
        self, store: FileStore, folder: Path, uploaded: Manifest, last: Manifest, latest: Manifest
    ) -> None:
        self._store, self._folder = store, folder
        self._uploaded, self._last, self._latest = uploaded, last, latest
        self._protected = uploaded.entries.keys() | _repositories(latest)
        whole = {"": last.entries[""]} if "" in last.entries else {}
        entries = {path: entry for path, entry in latest.entries.items() if self._is_protected(path)}
        self.shared = Manifest(whole | entries, latest.locations)
        """The part of the workspace that stands for what was uploaded from the folder."""
        self.has_news = self.shared.entries != last.entries
        self._packed_refs = cache(lambda repository: packed_refs(folder / repository))
        self._in_use = {path for index in last.entries for path in self._checkout_in_use(index)}

    def apply(self, records: Path | None) -> list[str]:
        entries, left_alone, conflicts = dict(self._latest.entries), [], set()
        for path, entry in self.shared.entries.items():
            if not path or self._may_write(path, entry):
                continue
            is_old = entry in (self._last.entries.get(path), self._uploaded.entries.get(path))
            if entry.kind == "folder" or is_old or _GIT_NOTES.fullmatch(path):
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
        wanted = self._latest._replace(entries=set_aside(entries, conflicts, self._is_taken))
        if records and (uncommitted := set(self._uncommitted_among(wanted.entries))):
            back_up(self._folder, uncommitted, records)
        saved = write_files(self._store, wanted, self._folder)
        self._packed_refs.cache_clear()
        self._handle_deletions()
        return sorted({*saved, *left_alone})

    def written_so_far(self) -> Manifest | None:
        """The record for a download that has stopped, if it changed anything."""
        last, on_disk = self._last, self._folder
        news = {
            path: entry
            for path, entry in self.shared.entries.items()
            if entry.kind == "file"
            and entry != last.entries.get(path)
            and is_as_copied(on_disk / path, entry)
        }
        return (
            Manifest({**last.entries, **news}, {**last.locations, **self._latest.locations}) if news else None
        )

    def _is_protected(self, path: str) -> bool:
        """Whether it was uploaded from the folder, or lies in a folder that was, or in a repository."""
        return any(each in self._protected for each in (path, *parents(path), ""))

    def _uncommitted_among(self, wanted: Mapping[str, Entry]) -> Iterator[str]:
        """The uploaded files that these would replace, and of which their repository has no commit."""
        replaced = [
            path
            for path, original in self._uploaded.entries.items()
            if original.kind == "file" and wanted.get(path, original).digests != original.digests
            if ".git/" not in path and self._holds(self._uploaded, path)
        ]
        for repository in _repositories(self._uploaded):
            root = self._folder / repository
            if inside := [path for path in replaced if (self._folder / path).is_relative_to(root)]:
                index = find_index(root, self._folder)
                changed = index.uncommitted() if index else None
                yield from (path for path in inside if changed is None or self._folder / path in changed)

    def _checkout_in_use(self, index: str) -> list[str]:
        """A repository's index, HEAD and current branch, if the user has changed any of them.

        They stay together. With some from each side, the next commit would undo one side's work.
        """
        match = _GIT_INDEX.fullmatch(index)
        if not match or not (self._folder / match["repository"] / "HEAD").is_file():
            return []
        repository = match["repository"]
        paths = [index, f"{repository}/HEAD"]
        if ref := current_ref(self._folder / repository):
            paths.append(f"{repository}/{ref}")
            if not self._exists(paths[-1]):
                paths.append(f"{repository}/packed-refs")
        return paths if any(self._exists(path) and not self._is_unchanged(path) for path in paths) else []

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
            return not (would_hide or path in self._last.entries)
        original = self._uploaded.entries.get(path)
        is_original = original and (entry == original or entry.kind == original.kind == "folder")
        if not is_original or _GIT_OBJECT.fullmatch(path):  # The workspace's commits may need an object.
            return True
        candidates = (".git", *(f"{parent}/.git" for parent in parents(path)))
        nearest = max((each for each in candidates if each in self._uploaded.entries), key=len, default=None)
        return not (nearest and self._exists(nearest))

    def _is_taken(self, path: str, beside: str) -> bool:
        """Whether the name beside the path holds anything but a version that a download put there."""
        versions = (self._last.entries.get(path), self._latest.entries[path])
        return self._exists(beside) and not any(is_as_copied(self._folder / beside, v) for v in versions)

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
        for path in sorted(before.keys() - self.shared.entries.keys(), reverse=True):
            on_disk = self._folder / path
            if not os.path.lexists(on_disk) or on_disk.parent.resolve() != on_disk.parent:
                continue
            state = _GIT_STATE.fullmatch(path)
            if state and f"{state['repository']}/HEAD" in self._latest.entries:
                self._retire(path, state["repository"], state["ref"])
            elif before[path].kind != "folder" and ".git/" not in path:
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
        elif ref and last.digests != (sha256(f"{commit}\n".encode()),):
            logger.warning("Kept your %s. In the workspace, it is at commit %s.", name_some([path]), commit)
            with suppress(FileExistsError), Path(f"{on_disk}{BESIDE}").open("x") as beside:
                print(commit, file=beside)
