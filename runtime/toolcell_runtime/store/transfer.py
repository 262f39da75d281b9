"""Moving files between the caller's machine and the store."""

import filecmp
import io
import logging
import os
import posixpath
import stat
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import IO

from toolcell_proto.errors import UsageError
from toolcell_runtime.store.chunks import CHUNK_BYTES, ChunkWriter
from toolcell_runtime.store.folders import (
    Omissions,
    Source,
    Substitute,
    copy_mode,
    is_credential,
    path_digest,
    read_path,
)
from toolcell_runtime.store.git_controls import controls_git
from toolcell_runtime.store.manifest import (
    FOLDER,
    Entry,
    Manifest,
    check_count,
    is_folder,
    load_manifest,
    overlay,
    save_manifest,
)
from toolcell_runtime.store.objects import FileStore
from toolcell_runtime.store.paths import check_path, name_some, parents

_PathLike = str | os.PathLike[str]
Files = _PathLike | Iterable[_PathLike] | Mapping[str, bytes | str | os.PathLike[str] | IO[bytes]]
"""Paths of files and folders, or a mapping from names to bytes, text, `Path`s or open files."""

logger = logging.getLogger(__name__)

BESIDE = ".from-workspace"
_KEPT_CREDENTIAL = "Kept your %s, which is likely a credential. The workspace's version is saved as %s."
_KEPT_FROM_GIT = "Git would run what %s holds or names, so the workspace's version is saved as %s."


def upload(store: FileStore, files: Files, base: str | None = None) -> str | None:
    """Store the files, on top of the manifest `base`, and return the digest of the result."""
    try:
        sources = _list_sources(files)
        if not sources:
            return base
        earlier = load_manifest(store, base)
        with ChunkWriter(store, earlier.locations) as writer:
            entries = {path: _store(writer, source) for path, source in sources.items()}
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or 'a file'}: {error.strerror or error}.") from None
    return save_manifest(store, Manifest(overlay(earlier.entries, entries), writer.locations))


def download(store: FileStore, manifest: Manifest, folder: Path) -> list[str]:
    """Write the files into the folder, replacing those of the same name and following no link.

    Returns the paths of the files and links that were written.
    """
    paths: dict[str, list[str]] = {"folder": [], "file": [], "link": []}
    for path, entry in sorted(manifest.entries.items()):
        paths[entry.kind].append(path)
    try:
        saved = _SavedPaths(folder, _git_controls(manifest, folder))
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths["folder"]:
            if (folder / path).is_symlink():
                raise UsageError(
                    f"{folder / path} is a link, which could lead elsewhere. Use another folder."
                )
            (folder / path).mkdir(manifest.entries[path].mode | stat.S_IRWXU, exist_ok=True)
        for path, chunks in manifest.contents(store, paths["file"]):
            _write_file(saved, path, manifest.entries[path], chunks)
        # Last, so that nothing is written through one, even on a disk that takes "A" and "a" for one name.
        targets = {path: manifest.entries[path].target for path in paths["link"]}
        if left_out := _write_links(folder, targets, saved):
            logger.warning("Left out links that would lead outside %s: %s.", folder, name_some(left_out))
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename2 or error.filename or folder}: {error.strerror}."
        ) from None
    return sorted(saved.paths() - left_out)


def _git_controls(manifest: Manifest, folder: Path) -> set[str]:
    """The hooks and configs that would land within a repository that is there already."""
    return {
        path
        for path, entry in manifest.entries.items()
        if ".git" in path.lower()
        and controls_git(folder.absolute() / path, entry)
        and any(os.path.lexists(folder / parent / ".git") for parent in ("", *parents(path)))
    }


class _SavedPaths:
    """Keeps two files apart on a disk that ignores case or Unicode form, by numbering the later one."""

    def __init__(self, folder: Path, git_controls: set[str]) -> None:
        self.folder = folder
        self.git_controls = git_controls
        self._by_folded: defaultdict[str, list[str]] = defaultdict(list)

    def claim(self, path: str) -> str:
        stem, suffix = posixpath.splitext(path)
        names = chain([path], (f"{stem} ({number}){suffix}" for number in count(2)))
        free = next(name for name in names if not self._is_taken(name))
        if free != path:
            shown = name_some([path]), name_some([free])
            logger.warning("This disk takes %s for another file's name, so it is saved as %s.", *shown)
        self._by_folded[_fold(free)].append(free)
        return free

    def paths(self) -> set[str]:
        return set(chain.from_iterable(self._by_folded.values()))

    def _is_taken(self, path: str) -> bool:
        for other in self._by_folded[_fold(path)]:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.lstat(self.folder / path), os.lstat(self.folder / other)):
                    return True
        return False


def _fold(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()


def _list_sources(files: Files) -> dict[str, Source]:
    """All that is to be stored, by its path in the workspace. A mistake is refused before any is read."""
    sources: dict[str, Source] = {}
    paths_bytes, omissions = 0, Omissions()
    for path, source in _sources(files, omissions):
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
    named = {path for path, source in sources.items() if not isinstance(source, Substitute)}
    for left_out in (omissions.credentials, omissions.local_changes, omissions.git_logins):
        left_out -= named  # The caller also named these one by one.
    for notice in omissions.notices():
        logger.warning(notice)
    return sources


def _stands_for(source: Source | None, other: Source | None) -> bool:
    return isinstance(source, Substitute) and isinstance(other, Path) and other.samefile(source.original)


def _sources(files: Files, omissions: Omissions) -> Iterator[tuple[str, Source]]:
    if not isinstance(files, Mapping):
        is_many = isinstance(files, Iterable) and not isinstance(files, str | bytes | io.IOBase)
        for given in files if is_many else [files]:  # type: ignore[union-attr]
            if not isinstance(given, str | os.PathLike):
                raise UsageError(
                    'Files are given by their paths, or by name, as in files={"a.csv": content}.'
                )
            path = Path(given)
            # As with `cp -r`, a folder keeps its name, and "." stands for what is in it.
            yield from read_path(
                path.resolve().name if path.name == ".." else path.name, path.expanduser(), omissions
            )
        return
    for name, value in files.items():
        if isinstance(value, os.PathLike):
            yield from read_path(name, Path(value).expanduser(), omissions)
        elif isinstance(value, str | bytes | bytearray):
            yield name, io.BytesIO(value.encode() if isinstance(value, str) else value)
        elif hasattr(value, "read") and not isinstance(value, io.TextIOBase):
            yield name, value
        else:
            raise UsageError(f"The content of {name!r} must be bytes, text, a Path or an open binary file.")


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
    return entry._replace(
        mode=copy_mode(status), modified_ns=status.st_mtime_ns, uploaded_from=path_digest(path)
    )


def _write_links(folder: Path, targets: Mapping[str, str], saved: _SavedPaths) -> set[str]:
    """Returns those left out because they lead outside, perhaps by way of a link that was already there."""
    root = folder.resolve()

    def leads_outside(path: str, target: str) -> bool:
        return not Path(os.path.realpath((root / path).parent / target)).is_relative_to(root)

    left_out = {path for path, to in targets.items() if to.startswith("/") or leads_outside(path, to)}
    made = {}
    for path in sorted(targets.keys() - left_out):
        is_kept = (
            (folder / path).is_file() and not (folder / path).is_symlink() and is_credential(folder, path)
        )
        is_there = (folder / path).is_symlink() and str((folder / path).readlink()) == targets[path]
        if path in saved.git_controls and not is_there:
            logger.warning(_KEPT_FROM_GIT, name_some([path]), name_some([path + BESIDE]))
            is_kept = True
        name = saved.claim(path + BESIDE if is_kept else path)
        made[name] = targets[path]
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(targets[path])
    # Checked again, because each new link can change where the others lead.
    escaping = {name for name, target in made.items() if leads_outside(name, target)}
    for name in escaping:
        (folder / name).unlink()
    return left_out | escaping


def _write_file(saved: _SavedPaths, path: str, entry: Entry, chunks: Iterable[memoryview]) -> None:
    """Write and rename: a failure leaves the old file intact, and a link is replaced, not followed."""
    target = saved.folder / path
    temporary = target.with_name(f".toolcell-{os.urandom(8).hex()}")
    mode = entry.mode | stat.S_IRUSR
    try:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(chunks)
        if target.is_file() and entry.uploaded_from == path_digest(target):
            saved.claim(path)  # No tool changed it, but the user may have.
            return
        # A tool probably never saw a credential's original, so its version lacks what that holds.
        is_secret = target.is_file() and is_credential(saved.folder, path)
        if (is_secret or path in saved.git_controls) and not (
            target.is_file() and filecmp.cmp(target, temporary, shallow=False)
        ):
            notice = _KEPT_CREDENTIAL if is_secret else _KEPT_FROM_GIT
            logger.warning(notice, name_some([path]), name_some([path + BESIDE]))
            path += BESIDE
        os.utime(temporary, ns=(entry.modified_ns, entry.modified_ns))
        temporary.replace(saved.folder / saved.claim(path))
    finally:
        temporary.unlink(missing_ok=True)
