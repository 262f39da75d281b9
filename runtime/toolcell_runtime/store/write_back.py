"""Carries a workspace's changes back to the files and folders that it was copied from."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from toolcell_proto.errors import UsageError
from toolcell_runtime.store.folders import is_credential
from toolcell_runtime.store.git_controls import controls_git
from toolcell_runtime.store.manifest import FOLDER, Entry, Manifest
from toolcell_runtime.store.objects import FileStore
from toolcell_runtime.store.originals import is_as_copied, is_refreshed_index
from toolcell_runtime.store.paths import name_some, parents
from toolcell_runtime.store.writing import BESIDE, write_files

logger = logging.getLogger(__name__)


def write_back(store: FileStore, before: Manifest, after: Manifest, roots: Mapping[str, Path]) -> list[Path]:
    """Write and delete what differs between two versions, and return those paths.

    `roots` are the originals, by their paths in the workspace. Nothing outside them is touched, and neither
    is a file that has changed on the disk since `before`, or a repository's hooks and config.
    """
    changed: dict[str, set[str]] = {root: set() for root in roots}
    strays, withheld = set[str](), set[str]()
    for path in changed_paths(before, after):
        holders = [root for root in roots if PurePosixPath(path).is_relative_to(root)]
        if holders:
            root = max(holders, key=len)
            original = roots[root] / PurePosixPath(path).relative_to(root)
            is_withheld = controls_git(original, after.entries.get(path) or before.entries[path])
            (withheld if is_withheld else changed[root]).add(path)
        elif after.entries.get(path, FOLDER).kind != "folder":
            strays.add(path)
    if strays:
        logger.warning("Not written back, as outside what the server was given: %s.", name_some(strays))
    if withheld:
        logger.warning("Not written back, as Git would run what they name: %s.", name_some(withheld))
    written = []
    for root, original in roots.items():
        is_folder = original.is_dir()
        folder, start = (original, "") if is_folder else (original.parent, original.name)
        names = {
            str(start / PurePosixPath(path).relative_to(root)): path
            for path in changed[root]
            # A single file never becomes a link, which could point to one of its neighbours.
            if (path != root if is_folder else after.entries.get(path, FOLDER).kind != "link")
        }
        pairs = {name: (before.entries.get(path), after.entries.get(path)) for name, path in names.items()}
        try:
            for name, (old, new) in pairs.items():
                if old and is_refreshed_index(store, before, names[name], folder / name):
                    pairs[name] = old._replace(modified_ns=(folder / name).stat().st_mtime_ns), new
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
        if old and not (new and new.kind == old.kind) and is_as_copied(path, old) and not is_behind_link:
            if old.kind == "folder":
                with suppress(OSError):  # It holds files that the workspace never had.
                    path.rmdir()
            elif not is_credential(folder, name):
                path.unlink()
                removed.append(path)
        is_in_the_way = (path.is_symlink() or path.exists()) and not is_as_copied(path, old)
        if is_in_the_way and not (new and (new.kind == "folder" or is_as_copied(path, new))):
            kept.add(str(path))
            name += BESIDE
        if new:
            entries[name] = new
    if kept:
        logger.warning(
            "Kept your %s, which changed meanwhile. The server's version, if any, is beside it as *%s.",
            *(name_some(kept), BESIDE),
        )
    folders = {parent: FOLDER for name in entries for parent in parents(name)}
    saved = write_files(store, Manifest(folders | entries, after.locations), folder) if entries else []
    return [*{*removed, *(folder / name for name in saved)}]
