"""Puts the caller's files into the store."""

import io
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO

from toolcell_proto.errors import UsageError
from toolcell_runtime.home import expand_home
from toolcell_runtime.store.chunks import CHUNK_BYTES, ChunkWriter
from toolcell_runtime.store.folders import (
    Checkout,
    Omissions,
    Source,
    Substitute,
    copy_mode,
    mark_left_out,
    path_digest,
    read_path,
)
from toolcell_runtime.store.manifest import (
    FOLDER,
    Entry,
    Manifest,
    check_count,
    encode_manifest,
    is_folder,
    load_manifest,
    merge_origins,
    overlay,
    save_manifest,
)
from toolcell_runtime.store.objects import FileStore
from toolcell_runtime.store.paths import check_path, parents

_PathLike = str | os.PathLike[str]
Content = str | bytes | IO[bytes]
Files = _PathLike | Iterable[_PathLike] | Mapping[str, Content | os.PathLike[str]]
"""Paths of files and folders, or a mapping from names to bytes, text, `Path`s or open files."""
_Places = list[tuple[str, str]]
"""The `path_digest` of a folder on the disk, and a path that is the same there and in the workspace."""

logger = logging.getLogger(__name__)


def upload(store: FileStore, files: Files, base: str | None = None) -> str | None:
    """Store the files, on top of the manifest `base`, and return the digest of the result."""
    try:
        places: _Places = []
        sources = _list_sources(files, places)
        if not (sources or places):
            return base
        earlier = load_manifest(store, base)
        with ChunkWriter(store, earlier.locations) as writer:
            entries = {path: _store(writer, source) for path, source in sources.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or 'a file'}: {error.strerror or error}.") from None
    # The time tells two uploads of one folder apart, so that neither's download undoes the other's.
    stamped = FOLDER._replace(modified_ns=time.time_ns())
    files_only = {path: entry for path, entry in entries.items() if not is_folder(entry)}
    originals = {f"{place}/{path}": files_only.get(path, stamped) for place, path in places}
    origin = store.add(encode_manifest(Manifest(originals, writer.locations))) if originals else None
    origin = merge_origins(store, earlier.origin, origin)
    return save_manifest(store, Manifest(overlay(earlier.entries, entries), writer.locations, origin))


def as_file(data: Content, subject: str = "The content") -> IO[bytes]:
    if isinstance(data, str | bytes | bytearray):
        try:
            return io.BytesIO(data.encode() if isinstance(data, str) else data)
        except UnicodeEncodeError as error:
            raise UsageError(f"{subject} is not valid Unicode at character {error.start + 1}.") from None
    if not hasattr(data, "read") or isinstance(data, io.TextIOBase):
        raise UsageError(f"{subject} must be bytes, text or an open binary file, not {type(data).__name__}.")
    return data


def _list_sources(files: Files, places: _Places) -> dict[str, Source]:
    """All that is to be stored, by its path in the workspace. A mistake is refused before any is read."""
    sources: dict[str, Source] = {}
    paths_bytes, omissions = 0, Omissions()
    checkouts: list[Checkout] = []
    for path, source in _sources(files, omissions, checkouts, places):
        check_path(path)
        if _stands_for(source, sources.get(path)):
            continue
        if _stands_for(sources.get(path), source):
            del sources[path]
        if path in sources and not (is_folder(source) and is_folder(sources[path])):
            raise UsageError(
                f"Two files would both be {path!r} in the workspace. Rename one, or pass their folders."
            )
        sources[path] = source
        paths_bytes += len(path)
        check_count(len(sources), paths_bytes)
    for path in sources:
        if clash := next(
            (parent for parent in parents(path) if not is_folder(sources.get(parent, FOLDER))), None
        ):
            raise UsageError(f"{clash!r} cannot be both a file and the folder of {path!r}.")
    for checkout in checkouts:
        mark_left_out(checkout, sources, omissions)
    named = {path for path, source in sources.items() if not isinstance(source, Substitute)}
    for left_out in vars(omissions).values():
        left_out -= named  # The caller also named these one by one.
    for notice in omissions.notices():
        logger.warning(notice)
    return sources


def _stands_for(source: Source | None, other: Source | None) -> bool:
    """Whether `source` is the substitute for a file that the caller has also named, which then wins."""
    return isinstance(source, Substitute) and isinstance(other, Path) and other.samefile(source.original)


def _sources(
    files: Files, omissions: Omissions, checkouts: list[Checkout], places: _Places
) -> Iterator[tuple[str, Source]]:
    def read(name: str, path: Path) -> Iterator[tuple[str, Source]]:
        place = _place_of(name, path)
        if place and not name:
            places.append((place, ""))
        for inner, source in read_path(name, path, omissions, checkouts):
            if place:
                places.append((place, inner))
            yield inner, source

    if not isinstance(files, Mapping):
        is_many = isinstance(files, Iterable) and not isinstance(files, str | bytes | io.IOBase)
        for given in files if is_many else [files]:  # type: ignore[union-attr]
            if not isinstance(given, str | os.PathLike):
                raise UsageError(
                    'Files are given by their paths, or by name, as in files={"a.csv": content}.'
                )
            path = Path(given)
            # As with `cp -r`, a folder keeps its name, and "." stands for what is in it.
            name = path.resolve().name if path.name == ".." else path.name
            yield from read(name, expand_home(path))
        return
    for name, value in files.items():
        if isinstance(value, os.PathLike):
            yield from read(name, expand_home(value))
        else:
            yield name, as_file(value, f"The content of {name!r}")


def _place_of(name: str, path: Path) -> str | None:
    """The digest of the folder in which a download would put `name` back at `path`, if there is one."""
    names = Path(name).parts
    for spelling in (path.absolute(), path.resolve()):
        if not names or spelling.parts[-len(names) :] == names:
            return path_digest(Path(*spelling.parts[: len(spelling.parts) - len(names)]))
    return None


def _store(writer: ChunkWriter, source: Source) -> Entry:
    if isinstance(source, Entry):
        return source
    if not isinstance(source, Path | Substitute):
        size, digests = writer.add(iter(partial(source.read, CHUNK_BYTES), b""))
        return Entry("file", size, digests, 0o644, time.time_ns())
    path = source if isinstance(source, Path) else source.original
    status = path.stat()
    with path.open("rb", buffering=0) if isinstance(source, Path) else io.BytesIO(source.content) as file:
        entry = _store(writer, file)
    return entry._replace(mode=copy_mode(status), modified_ns=status.st_mtime_ns)
