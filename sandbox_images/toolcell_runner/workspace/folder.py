"""The folder that a call sees as its workspace, kept between calls so that only changes travel.

- It is open only during a call. At all other times it belongs to the supervisor alone, so the next
  child, which runs the tool file ahead of its call, cannot see the last job's files.
- It is read and written only while closed and after the call's processes are dead, so nothing can
  replace a path with a link between a check and its use.
- What a call leaves is normalised to what the store can hold, so that a workspace
  looks the same in every sandbox.
"""

# Paths are bytes here, since a name need not be text.
# ruff: noqa: PTH101, PTH103, PTH108, PTH115, PTH123, PTH208, PTH211

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from toolcell_proto.wire.layout import SCRATCH, TOOL_UID
from toolcell_proto.wire.records import DATA_BYTES, Op, Record, RecordWriter, read_records
from toolcell_runner.cleaning import empty_folder, remove_tree
from toolcell_runner.workspace.inotify import ChangeWatcher
from toolcell_runner.workspace.links import find_unsafe_links

_PATH_MAX = 4096
_CLOSED, _OPEN = 0o700, 0o755
_PERMISSIONS = 0o777
_FS_IOC_SETFLAGS = 0x40086602

_Fingerprint = tuple[int, ...]


class Workspace:
    def __init__(self, root: str, send: Callable[[bytes], None]) -> None:
        self._root = os.fsencode(root) + b"/"
        self._out = RecordWriter(send)
        self._watcher: ChangeWatcher | None = None
        """None for a tool that may only read: the files then stay the supervisor's own."""
        self._fingerprints: dict[bytes, _Fingerprint] = {}
        """For each entry that the worker knows to be here, what `lstat` last said of it."""
        self._file = Record(Op.FILE)
        self._descriptor = -1
        self._missing_bytes = 0

    def open(self) -> None:
        if self._watcher:
            self._watcher.take()  # Discard the events of the supervisor's own writes.
            os.lchown(self._root, TOOL_UID, TOOL_UID)  # git, cp -a and tar expect to own their folder.
        else:
            _let_git_read()
        os.chmod(self._root, _OPEN)

    def close(self) -> None:
        os.chmod(self._root, _CLOSED)
        if self._watcher:
            reset_root(self._root)

    def receive(self, payload: bytes) -> None:
        for record in read_records(payload):
            match record.op:
                case Op.DATA:
                    self._write(record.data)
                case Op.FILE:
                    self._create(record)
                case Op.FOLDER:
                    os.makedirs(self._root + record.path, exist_ok=True)
                    self._register(record.path, stat.S_IFDIR | record.mode)
                case Op.LINK:
                    os.symlink(bytes(record.data), self._root + record.path)
                    self._register(record.path, stat.S_IFLNK)
                case Op.REMOVE:
                    self._remove(record.path, self._fingerprints.pop(record.path)[0])
                case Op.CLEAR:
                    self._clear(writable=bool(record.mode))
                case Op.COLLECT | Op.UNDO:
                    self._report(keep=record.op is Op.COLLECT)
                    self._out.flush(Op.END)
                case Op.END:
                    self._out.flush(Op.END)

    def _clear(self, writable: bool) -> None:
        empty_folder(self._root)
        os.utime(self._root)
        self._fingerprints.clear()
        if writable and not self._watcher:
            self._watcher = ChangeWatcher()
            self._watcher.watch(self._root, b"")

    def _create(self, file: Record) -> None:
        self._descriptor = os.open(self._root + file.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._file, self._missing_bytes = file, file.size
        self._write(b"")

    def _write(self, data: bytes | memoryview) -> None:
        self._missing_bytes -= len(data)
        while data:
            data = data[os.write(self._descriptor, data) :]
        if not self._missing_bytes:
            os.utime(self._descriptor, ns=(self._file.modified_ns, self._file.modified_ns))
            os.close(self._descriptor)
            self._register(self._file.path, stat.S_IFREG | self._file.mode)

    def _register(self, path: bytes, mode: int) -> None:
        """Give an entry its proper owner and mode, and remember it as it then is."""
        place = self._root + path
        if not stat.S_ISLNK(mode):
            # A reader does not own the files, so it needs the bits for others, and none to write.
            for_reader = 0o755 if mode & stat.S_IXUSR or stat.S_ISDIR(mode) else 0o644
            os.chmod(place, mode & _PERMISSIONS if self._watcher else for_reader)
        if self._watcher:
            os.lchown(place, TOOL_UID, TOOL_UID)
            if stat.S_ISDIR(mode):
                self._watcher.watch(place, path + b"/")
        self._fingerprints[path] = _fingerprint(os.lstat(place))

    def _remove(self, path: bytes, mode: int) -> None:
        (remove_tree if stat.S_ISDIR(mode) else os.unlink)(self._root + path)

    def _report(self, keep: bool) -> None:
        """Tell the worker what the call changed. Unless it is to be kept, remove it first."""
        touched = self._watcher.take() if self._watcher else set()
        if touched == set():
            return
        before, self._fingerprints = self._fingerprints, {}
        prefixes, new_links = [b""], set()
        while prefixes:
            prefix = prefixes.pop()
            for path in [prefix + name for name in os.listdir(self._root + prefix)]:
                if len(self._root + path) >= _PATH_MAX - 1:
                    self._out.write(Record(Op.FOLDER, path))  # The worker will refuse the path.
                    continue
                status, earlier = os.lstat(self._root + path), before.get(path)
                earlier_mode = earlier[0] if earlier else 0
                if touched is not None and path not in touched and _fingerprint(status) == earlier:
                    self._fingerprints[path] = earlier
                elif stat.S_ISDIR(earlier_mode) and (
                    status.st_mode == earlier_mode or (not keep and stat.S_ISDIR(status.st_mode))
                ):
                    self._keep(path, earlier_mode)
                elif not keep:
                    self._remove(path, status.st_mode)
                elif stat.S_ISLNK(status.st_mode):
                    new_links.add(path)
                    self._register(path, status.st_mode)
                elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                    self._send(path, status)
                    before.pop(path, None)
                else:
                    self._drop(path, status.st_mode)
                if stat.S_ISDIR(status.st_mode) and path in self._fingerprints:
                    prefixes.append(path + b"/")
        if new_links:
            self._send_links(new_links)
        for path in before.keys() - self._fingerprints.keys():
            self._out.write(Record(Op.REMOVE, path))

    def _send_links(self, new_links: set[bytes]) -> None:
        # The old ones are judged again, since a new link can change where they lead.
        links = [path for path, fingerprint in self._fingerprints.items() if stat.S_ISLNK(fingerprint[0])]
        for path in find_unsafe_links({path: os.readlink(self._root + path) for path in links}):
            self._drop(path, self._fingerprints.pop(path)[0])
        for path in new_links & self._fingerprints.keys():
            self._out.write(Record(Op.LINK, path, os.readlink(self._root + path)))

    def _drop(self, path: bytes, mode: int) -> None:
        self._remove(path, mode)
        self._out.write(Record(Op.DROPPED, path, mode=mode))

    def _send(self, path: bytes, status: os.stat_result) -> None:
        place = self._root + path
        if stat.S_ISDIR(status.st_mode):
            self._out.write(Record(Op.FOLDER, path, mode=status.st_mode))
        else:
            self._out.write(Record(Op.FILE, path, b"", status.st_size, status.st_mtime_ns, status.st_mode))
            with open(place, "rb", buffering=0) as file:
                while data := file.read(min(status.st_size, DATA_BYTES)):
                    self._out.write_data(data)
            if status.st_nlink > 1:  # The next fill makes each hard link a separate file.
                os.unlink(place)
                self._out.write(Record(Op.FORGET, path))
                return
        self._keep(path, status.st_mode)

    def _keep(self, path: bytes, mode: int) -> None:
        _remove_attributes(self._root + path)
        self._register(path, mode)


def reset_root(root: bytes) -> None:
    """The folder is reused for other workspaces, so undo all that a tool could have set on it."""
    os.lchown(root, 0, 0)
    _remove_attributes(root)
    _remove_flags(root)
    os.utime(root)


def _remove_attributes(place: bytes) -> None:
    """Access control lists are among them."""
    try:
        for name in os.listxattr(place):
            if not name.startswith("security."):
                os.removexattr(place, name)
    except OSError as error:
        if error.errno != errno.ENOTSUP:  # Not every tmpfs has extended attributes.
            raise


def _remove_flags(folder: bytes) -> None:
    """Those that chattr sets, which tmpfs has from Linux 6.0."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        fcntl.ioctl(descriptor, _FS_IOC_SETFLAGS, bytes(8))
    os.close(descriptor)


def _let_git_read() -> None:
    """git refuses another user's repository, unless the configuration in the tool's home allows it."""
    with suppress(OSError), open(f"{SCRATCH}/.gitconfig", "xb", buffering=0) as file:
        file.write(b"[safe]\n\tdirectory = *\n")
        os.fchown(file.fileno(), TOOL_UID, TOOL_UID)


def _fingerprint(status: os.stat_result) -> _Fingerprint:
    return (
        status.st_mode,
        status.st_ino,
        status.st_nlink,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )
