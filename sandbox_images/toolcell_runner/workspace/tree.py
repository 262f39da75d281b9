"""A folder whose entries may change at any moment, and what the worker has been told of them.

The supervisor is root, so no path is ever handed to the kernel whole: a tool could swap a part of it
for a link. Each folder is opened from its parent, and no link is followed.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from toolcell_proto.wire.records import Limits
from toolcell_runner.workspace.inotify import MOVED_OR_DELETED, OVERFLOW, WRITTEN, ChangeWatcher

READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A pipe in a file's place must not block.

_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EAGAIN)
"""From opening a folder that is gone, or is now a file, a link, a socket or a locked file."""
_TICK_NS = 20_000_000  # File times move in steps of up to 10 ms.


class Fingerprint(NamedTuple):
    mode: int
    inode: int
    target: bytes = b""
    size: int = 0
    link_count: int = 1
    modified_ns: int = 0
    is_recent: bool = False
    """Written so lately that another write might leave the times as they are."""
    changed_ns: int = 0

    @classmethod
    def of(cls, status: os.stat_result) -> "Fingerprint":
        if not stat.S_ISREG(status.st_mode):
            return cls(status.st_mode, status.st_ino)
        is_recent = 0 <= time.time_ns() - status.st_mtime_ns < _TICK_NS
        times = status.st_mtime_ns, is_recent, status.st_ctime_ns
        return cls(status.st_mode, status.st_ino, b"", status.st_size, status.st_nlink, *times)


class Scan(NamedTuple):
    found: dict[bytes, Fingerprint]
    dropped: set[bytes]
    """What the store cannot hold."""


class Tree:
    def __init__(self, root: str) -> None:
        self.known: dict[bytes, Fingerprint] = {}
        """The entries that the worker believes to be here."""
        self.dropped: set[bytes] = set()
        self.touched: set[bytes] = set()
        self.temporary_name = f".toolcell-{os.urandom(8).hex()}".encode()
        """What the supervisor calls an entry until it is whole."""
        self._root = os.open(root, READ_FLAGS)
        self._watcher = ChangeWatcher()
        self.watch(self._root, b"")
        self.needs_full_scan = bool(os.listdir(self._root))  # noqa: PTH208

    def close(self) -> None:
        self._watcher.close()
        os.close(self._root)

    def has_changes(self) -> bool:
        return bool(self.touched or self.needs_full_scan) or self.has_news()

    def has_news(self) -> bool:
        """Whether anything may have happened since the events were last read."""
        return self._watcher.has_gaps or self._watcher.waiting_bytes() > 0

    def watch(self, folder: int, path: bytes) -> None:
        self._watcher.watch(b"/proc/self/fd/%d" % folder, path + b"/" if path else b"")

    @contextmanager
    def open_folder(self, path: bytes) -> Iterator[int]:
        folder = os.open(".", READ_FLAGS, dir_fd=self._root)
        try:
            for name in path.split(b"/") if path else ():
                parent, folder = folder, open_subfolder(folder, name)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def read_events(self, own_path: bytes | None = None) -> None:
        """The caller checks `own_path` itself, which it has just put in place or removed."""
        for path, mask in self._watcher.events():
            if not path.endswith(self.temporary_name) and (path != own_path or mask & WRITTEN):
                self.touched.add(path)
                # A move can bring a whole tree, and a name that is gone may have been a hard link.
                self.needs_full_scan |= bool(mask & (MOVED_OR_DELETED | OVERFLOW))

    def scan(self, limits: Limits) -> Scan:
        """Every entry as it is now. If it can, it looks only at those that were touched."""
        self.read_events()
        if not self.needs_full_scan and not self._watcher.has_gaps:
            names: dict[bytes, list[bytes]] = {}
            for folder, _, name in (path.rpartition(b"/") for path in self.touched):
                names.setdefault(folder, []).append(name)
            scan = self._walk(names, limits)
            entries = self.known | scan.found
            if self.touched <= scan.found.keys() and all(
                self._is_local(path, entries) for path in scan.found
            ):
                return Scan(entries, self.dropped | scan.dropped)
        self.needs_full_scan = True
        return self._walk({b"": []}, limits)

    def _is_local(self, path: bytes, entries: dict[bytes, Fingerprint]) -> bool:
        """Whether the change affects only this path: it is not a hard link, and no folder has gone."""
        is_same_kind = is_folder(entries, path) or not is_folder(self.known, path)
        return entries[path].link_count == 1 and is_same_kind and is_folder(entries, path.rpartition(b"/")[0])

    def _walk(self, pending: dict[bytes, list[bytes]], limits: Limits) -> Scan:
        """`pending` has folders, each with the names to look at, or none for all. Stops past the limit."""
        found, dropped = scan = Scan({}, set())
        while pending:
            parent, names = pending.popitem()
            prefix, is_too_deep = parent + b"/" if parent else b"", parent.count(b"/") + 2 > limits.depth
            with _unless_vanished(), self.open_folder(parent) as folder:
                if not names:
                    self.watch(folder, parent)  # First, so that what the listing misses is an event.
                    names = [os.fsencode(name) for name in os.listdir(folder)]  # noqa: PTH208
                for name in names:
                    if len(found) + len(dropped) > limits.entries:
                        return scan
                    if not (entry := look(folder, name)):
                        continue
                    path, kind = prefix + name, stat.S_IFMT(entry.mode)
                    is_storable = kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                    if not is_storable or is_too_deep or len(path) > limits.path_bytes:
                        dropped.add(path)
                        continue
                    found[path] = entry
                    if kind == stat.S_IFDIR and (self.needs_full_scan or entry != self.known.get(path)):
                        pending[path] = []
        return scan


def is_folder(entries: dict[bytes, Fingerprint], path: bytes) -> bool:
    return not path or (path in entries and stat.S_ISDIR(entries[path].mode))


def open_subfolder(folder: int, name: bytes) -> int:
    # Not with O_DIRECTORY, which makes gVisor follow a link in spite of O_NOFOLLOW.
    opened = os.open(name, READ_FLAGS, dir_fd=folder)
    if not stat.S_ISDIR(os.fstat(opened).st_mode):
        os.close(opened)
        raise OSError(errno.ENOTDIR, "It is no longer a folder.")
    return opened


def look(folder: int, name: bytes) -> Fingerprint | None:
    try:
        entry = Fingerprint.of(os.lstat(name, dir_fd=folder))
        return entry._replace(target=os.readlink(name, dir_fd=folder)) if stat.S_ISLNK(entry.mode) else entry
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EINVAL):  # The second: it is no longer a link.
            raise
        return None


@contextmanager
def _unless_vanished() -> Iterator[None]:
    """Any other error is raised, since an entry that could not be seen must not count as deleted."""
    try:
        yield
    except OSError as error:
        if error.errno not in _VANISHED:
            raise
