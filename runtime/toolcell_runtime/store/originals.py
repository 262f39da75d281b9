"""Whether a file on the caller's disk is still as it was when it was copied to or from a workspace."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.store.chunks import CHUNK_BYTES
from toolcell_runtime.store.git_index import stages_the_same
from toolcell_runtime.store.manifest import Entry, Manifest
from toolcell_runtime.store.objects import FileStore, sha256


def is_as_copied(path: Path, entry: Entry | None) -> bool:
    """Whether the disk still has what the entry describes."""
    if entry is None or path.is_symlink() != (entry.kind == "link"):
        return False
    if entry.kind == "file":  # Copying keeps a file's time, so most files need not be read.
        return path.is_file() and (path.stat().st_mtime_ns == entry.modified_ns or _holds(path, entry))
    if entry.kind == "link":  # An upload may respell a link's target.
        return os.path.normpath(path.parent / path.readlink()) == os.path.normpath(path.parent / entry.target)
    return path.is_dir()


def is_refreshed_index(store: FileStore, before: Manifest, path: str, original: Path) -> bool:
    """Whether this is a Git index that was rewritten with nothing new staged, as `git status` does.

    It must not count as the user's change: the old index would show the workspace's commit as undone.
    """
    is_index = original.name == "index" and ".git" in original.parts and original.is_file()
    if is_index and path in before.entries and before.entries[path].kind == "file":
        with suppress(UnavailableError):  # The store keeps an earlier version's content only for a while.
            for _, chunks in before.contents(store, [path]):
                return stages_the_same(original, b"".join(chunks))
    return False


def _holds(path: Path, entry: Entry) -> bool:
    if path.stat().st_size != entry.size:
        return False
    with path.open("rb") as file:
        return tuple(map(sha256, iter(partial(file.read, CHUNK_BYTES), b""))) == entry.digests
