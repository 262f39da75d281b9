"""The files of a job, or of a series of direct calls. Each method sees the latest version."""

import errno
import os
import posixpath
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import NamedTuple

from toolcell.client.services import Services
from toolcell.client.wrappers import BlockingWrapper, blocking, iterating
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_runtime.home import expand_home
from toolcell_runtime.ledger.idempotency import digest
from toolcell_runtime.ledger.mailbox import Watch
from toolcell_runtime.store import Files, FileStore, download, merge, upload
from toolcell_runtime.store.chunks import read_chunks
from toolcell_runtime.store.manifest import FOLDER, Entry, Manifest, load_manifest, overlay, save_manifest
from toolcell_runtime.store.paths import as_text, check_path, parents
from toolcell_runtime.store.uploads import Content, as_file

_MAX_LINKS = 40  # In one path, as in Linux.

_Names = list[str]  # In the classes below, `list` is a method.
# The server makes a workspace object for each request, so the object's own cache does not help it.
_load_recent_manifest = lru_cache(maxsize=4)(load_manifest)


class FileInfo(NamedTuple):
    path: str
    """Always valid text: a byte of the name that is not UTF-8 is spelt out, as in `\\xff`."""
    size: int
    link_target: str | None = None


class AsyncWorkspace:
    def __init__(self, services: Services, id: str) -> None:
        self.id = id
        self._services = services
        self._last: tuple[str | None, Manifest] | None = None

    def __repr__(self) -> str:
        return f"<Workspace {self.id}>"

    async def list(self) -> _Names:
        """The path of every file and link, in order."""
        return [file.path for file in await self.entries()]

    async def entries(self) -> Sequence[FileInfo]:
        """The same files as `list`, with their sizes."""
        return [
            FileInfo(as_text(path), entry.size, as_text(entry.target) or None)
            for path, entry in (await self._manifest()).entries.items()
            if entry.kind != "folder"
        ]

    async def read(self, path: str | os.PathLike[str]) -> bytes:
        """A file's content. For a large one, `stream` and `download` need little memory."""
        return b"".join([piece async for piece in self.stream(path)])

    async def stream(self, path: str | os.PathLike[str]) -> AsyncGenerator[bytes, None]:
        """A file's content in pieces. A missing file raises NotFoundError before the first."""
        manifest = await self._manifest()
        entry = manifest.find_file(str(PurePosixPath(path)))
        chunks = read_chunks(self._services.store, manifest.locations, entry.digests)
        while chunk := await self._services.offload(lambda: next(chunks, None)):
            yield bytes(chunk)

    async def download(self, folder: str | os.PathLike[str]) -> _Names:
        """Write everything into the folder, and return the paths there.

        Files of the same name are replaced, except those that you have changed since you uploaded them.
        """
        manifest, services = await self._manifest(), self._services
        records = services.settings.home / "downloads"
        saved = await services.offload(download, services.store, manifest, expand_home(folder), records)
        return [as_text(path) for path in saved]

    async def write(self, path: str | os.PathLike[str], data: Content) -> None:
        """Create or replace a file, with any folders that it needs. It waits for the calls that write."""
        check_not_folder(path)
        services, path, content = self._services, as_relative(path), as_file(data)
        await self.version()
        stored = await store_files(services, {path: content})
        await _change(services, self.id, partial(_with_file, services.store, path, stored))

    async def remove(self, path: str | os.PathLike[str]) -> None:
        """Remove a file, a link, or a folder with all that is in it."""
        services, path = self._services, as_relative(path)
        await self.version()
        await _change(services, self.id, partial(_without, services.store, path))

    async def delete(self) -> None:
        """Delete the workspace with all its files. That of a finished job is left empty."""
        await self._services.ledger.delete_workspace(self.id)

    async def version(self) -> str | None:
        """The digest of the latest manifest, which changes with any file."""
        return await self._services.ledger.workspace_head(self.id)

    async def _manifest(self) -> Manifest:
        head, last = await self.version(), self._last
        if last is None or last[0] != head:  # Cached, or reading many files would take quadratic time.
            manifest = await self._services.offload(_load_recent_manifest, self._services.store, head)
            last = self._last = head, manifest
        return last[1]


class Workspace(BlockingWrapper[AsyncWorkspace]):
    list = blocking(AsyncWorkspace.list)
    entries = blocking(AsyncWorkspace.entries)
    read = blocking(AsyncWorkspace.read)
    stream = iterating(AsyncWorkspace.stream)
    download = blocking(AsyncWorkspace.download)
    write = blocking(AsyncWorkspace.write)
    remove = blocking(AsyncWorkspace.remove)
    delete = blocking(AsyncWorkspace.delete)

    @property
    def id(self) -> str:
        return self.inner.id


FilesOrWorkspace = Files | AsyncWorkspace | Workspace


async def create_workspace(services: Services, files: FilesOrWorkspace, key: str | None) -> str:
    manifest = await store_files(services, files)
    id = services.new_id(key, "workspace", await content_digest(services, manifest) if key else "")
    await services.ledger.create_workspace(id, manifest)
    return id


async def add_files(services: Services, id: str, files: Files) -> None:
    await services.ledger.workspace_head(id)
    if added := await store_files(services, files):
        await _change(services, id, lambda head: merge(services.store, head, added) if head else added)


async def _change(services: Services, id: str, change: Callable[[str | None], str]) -> None:
    """Wait for the workspace's earlier writers. `change` then makes the next manifest from theirs."""
    ledger, upload_id = services.ledger, services.new_id()

    async def while_waiting() -> None:
        await services.start_roles("worker")  # Some role must be there to notice a dead writer.
        await ledger.begin_upload(upload_id, id)

    try:
        while True:
            if (head := await ledger.begin_upload(upload_id, id)) is None:
                await ledger.wait_for(Watch("upload", ledger.tenant, upload_id), while_waiting)
            elif await ledger.finish_upload(upload_id, await services.offload(change, head or None)):
                return
    except BaseException:
        await ledger.cancel_work(upload_id)
        raise


async def store_files(services: Services, files: FilesOrWorkspace) -> str | None:
    """Returns the digest of their manifest."""
    if isinstance(files, AsyncWorkspace | Workspace):
        await (files.inner if isinstance(files, Workspace) else files).version()  # A session commits first.
        return await services.ledger.workspace_head(files.id)  # As this tenant, whoever made the object.
    if not files:
        return None
    await services.ledger.check_bytes_held()
    return await services.offload(upload, services.store, files)


async def overlay_files(services: Services, top: str | None, base: str | None) -> str | None:
    return await services.offload(merge, services.store, base, top) if top and base else top or base


async def content_digest(services: Services, manifest: str | None) -> str:
    """Equal for equal files, whenever they were written or uploaded."""
    entries = (await services.offload(load_manifest, services.store, manifest)).entries
    return digest({path: (entry.kind, entry.digests, entry.target) for path, entry in entries.items()})


def as_relative(path: str | os.PathLike[str]) -> str:
    check_path(text := str(PurePosixPath(path)))
    return text


def check_not_folder(path: str | os.PathLike[str]) -> None:
    """Normalising such a path would make it a file's."""
    if (text := os.fspath(path)).endswith(("/", "/.")):
        cause = OSError(errno.EISDIR, os.strerror(errno.EISDIR), text)
        raise UsageError(f"{text[:200]!r} names a folder. Add the file's name.") from cause


def _with_file(store: FileStore, path: str, stored: str | None, head: str | None) -> str:
    """As a write in a sandbox would, it follows links, keeps a file's mode and never replaces a folder."""
    old, new = load_manifest(store, head), load_manifest(store, stored)
    entry, target = new.entries[path], _follow_links(old.entries, path)
    if old.entries.get(target, entry).kind == "folder":
        raise UsageError(f"{path!r} is a folder. Remove it first, or write to another path.")
    for parent in parents(target):
        if old.entries.get(parent, FOLDER).kind == "file":
            raise UsageError(f"{parent!r} is a file, so it cannot be the folder of {path!r}.")
    entries = overlay(old.entries, {target: entry._replace(mode=old.entries.get(target, entry).mode)})
    return save_manifest(store, old._replace(entries=entries, locations={**new.locations, **old.locations}))


def _follow_links(entries: Mapping[str, Entry], path: str) -> str:
    for _ in range(_MAX_LINKS):
        link = next(
            (each for each in (path, *parents(path)) if entries.get(each, FOLDER).kind == "link"), None
        )
        if link is None:
            check_path(path)
            return path
        target = posixpath.join(posixpath.dirname(link), entries[link].target)
        path = posixpath.normpath(target + path.removeprefix(link))
    raise UsageError(f"{path!r} is in a loop of links.")


def _without(store: FileStore, path: str, head: str | None) -> str:
    old = load_manifest(store, head)
    prefix = f"{as_text(path)}/"
    kept = {each: entry for each, entry in old.entries.items() if not f"{as_text(each)}/".startswith(prefix)}
    if len(kept) == len(old.entries):
        raise NotFoundError(f"The workspace has no file {path!r}.")
    return save_manifest(store, old._replace(entries=kept))
