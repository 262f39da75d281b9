"""Carries a workspace's changes back to the files and folders that it was copied from."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from toolcell_proto.errors import UsageError
from toolcell_runtime.store.folders import is_credential
from toolcell_runtime.store.manifest import FOLDER, Entry, Manifest
from toolcell_runtime.store.objects import FileStore
from toolcell_runtime.store.paths import name_some, parents
from toolcell_runtime.store.transfer import download

logger = logging.getLogger(__name__)

_BESIDE = ".from-workspace"


def write_back(store: FileStore, before: Manifest, after: Manifest, roots: Mapping[str, Path]) -> list[Path]:
    """Write and delete what differs between two versions, and return those paths.

    `roots` are the originals, by their paths in the workspace. Nothing outside them is touched, and neither
    is a file that has changed on the disk since `before`.
    """
    changed: dict[str, set[str]] = {root: set() for root in roots}
    strays = set()
    for path in changed_paths(before, after):
        holders = [root for root in roots if PurePosixPath(path).is_relative_to(root)]
        if holders:
            changed[max(holders, key=len)].add(path)
        elif after.entries.get(path, FOLDER).kind != "folder":
            strays.add(path)
    if strays:
        logger.warning("Not written back, as outside what the server was given: %s.", name_some(strays))
    written = []
    for root, original in roots.items():
        is_folder = original.is_dir()
        folder, start = (original, root) if is_folder else (original.parent, PurePosixPath(root).parent)
        names = {
            str(PurePosixPath(path).relative_to(start)): path
            for path in changed[root]
            # Links are held inside `folder`, which for a single file is more than the server was given.
            if (path != root if is_folder else after.entries.get(path, FOLDER).kind != "link")
        }
        pairs = {name: (before.entries.get(path), after.entries.get(path)) for name, path in names.items()}
        try:
            written += _apply(store, after, folder, pairs)
        except OSError as error:
            raise UsageError(f"Cannot change {error.filename or folder}: {error.strerror}.") from None
    return sorted(written)


def changed_paths(before: Manifest, after: Manifest) -> set[str]:
    old, new = before.entries, after.entries
    return {path for path in old.keys() | new.keys() if old.get(path) != new.get(path)}


def _apply(
    store: FileStore, after: Manifest, folder: Path, pairs: Mapping[str, tuple[Entry | None, Entry | None]]
) -> list[Path]:
    entries, removed, kept = {}, [], set()
    for name, (old, new) in sorted(pairs.items(), reverse=True):  # What a folder holds comes before it.
        path = folder / name
        is_behind_link = path.parent.resolve() != path.parent  # It could then be anywhere.
        if old and not (new and new.kind == old.kind) and _is_as_copied(path, old) and not is_behind_link:
            if old.kind == "folder":
                with suppress(OSError):  # It holds files that the workspace never had.
                    path.rmdir()
            elif not is_credential(folder, name):
                path.unlink()
                removed.append(path)
        is_in_the_way = (path.is_symlink() or path.exists()) and not _is_as_copied(path, old)
        if is_in_the_way and not (new and (new.kind == "folder" or _is_as_copied(path, new))):
            kept.add(str(path))
            name += _BESIDE
        if new:
            entries[name] = new
    if kept:
        logger.warning(
            "Kept your %s, which changed meanwhile. The server's version, if any, is beside it as *%s.",
            *(name_some(kept), _BESIDE),
        )
    folders = {parent: FOLDER for name in entries for parent in parents(name)}
    saved = download(store, Manifest(folders | entries, after.locations), folder) if entries else []
    return [*{*removed, *(folder / name for name in saved)}]


def _is_as_copied(path: Path, entry: Entry | None) -> bool:
    """Copying keeps a file's time, in both directions."""
    if entry is None or path.is_symlink() != (entry.kind == "link"):
        return False
    if entry.kind == "file":
        return path.is_file() and path.stat().st_mtime_ns == entry.modified_ns
    return path.is_dir() or path.is_symlink()
