"""A workspace as one tar file, which is written as it is sent."""

import tarfile
from collections.abc import Iterator

from toolcell_proto.limits import MB
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.manifest import Entry, Manifest


def write_tar(store: FileStore, manifest: Manifest) -> Iterator[bytes]:
    """In large pieces, since each costs its sender a switch of threads."""
    gathered = bytearray()
    for part in _parts(store, manifest):
        gathered += part
        if len(gathered) >= MB:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)


def _parts(store: FileStore, manifest: Manifest) -> Iterator[bytes | memoryview]:
    """It has no links: a tool made them, and not every program that unpacks one checks where it leads."""
    entries = manifest.entries
    yield from (_header(path, entry) for path, entry in sorted(entries.items()) if entry.kind == "folder")
    for path, chunks in manifest.contents(store, (path for path in entries if entries[path].kind == "file")):
        yield _header(path, entries[path])
        yield from chunks
        yield bytes(-entries[path].size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _header(path: str, entry: Entry) -> bytes:
    member = tarfile.TarInfo(path)
    member.size, member.mtime, member.mode = entry.size, entry.modified_ns // 10**9, entry.mode | 0o400
    if entry.kind == "folder":
        member.type, member.mode = tarfile.DIRTYPE, entry.mode | 0o700
    return member.tobuf(encoding="utf-8")
