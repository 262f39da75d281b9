"""The folder that a call sees as its workspace, kept between calls so that only changes travel.

- It is open only during a call. At all other times it belongs to the supervisor alone, so the next
  child, which runs the tool file ahead of its call, cannot see the last job's files.
- It is read and written only while shut and after the call's processes are dead, so nothing can
  swap a link into a path between a check and its use.
- What a call leaves is brought to the state that a fresh fill would give, so that a workspace
  looks the same in every sandbox.
"""

# Paths are bytes here, since a name need not be text.
# ruff: noqa: PTH101, PTH102, PTH108, PTH115, PTH123, PTH208, PTH211

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from toolcell_runner.cleaning import empty_folder, remove_tree
from toolcell_runner.layout import TOOL_UID
from toolcell_runner.workspace.activity import Activity
from toolcell_runner.workspace.records import DATA_BYTES, Op, Record, RecordWriter, read_records

_PATH_MAX = 4096
_SHUT, _READABLE, _WRITABLE = 0o700, 0o755, 0o1777

_Stamp = tuple[int, ...]


class Workspace:
    def __init__(self, root: str, send: Callable[[bytes], None]) -> None:
        self._root = os.fsencode(root) + b"/"
        self._out = RecordWriter(send)
        self._activity: Activity | None = None
        """None for a tool that may only read: the files then stay the supervisor's own."""
        self._stamps: dict[bytes, _Stamp] = {}
        """Of each entry that the worker knows to be here."""
        self._file = Record(Op.FILE)
        self._descriptor = -1
        self._missing_bytes = 0

    def open(self) -> None:
        if self._activity:
            self._activity.take()  # Our own writes.
        os.chmod(self._root, _WRITABLE if self._activity else _READABLE)

    def close(self) -> None:
        os.chmod(self._root, _SHUT)

    def receive(self, payload: bytes) -> None:
        for record in read_records(payload):
            match record.op:
                case Op.DATA:
                    self._write(record.data)
                case Op.FILE:
                    self._create(record)
                case Op.FOLDER:
                    os.mkdir(self._root + record.path)
                    self._adopt(record.path, stat.S_IFDIR)
                case Op.LINK:
                    os.symlink(bytes(record.data), self._root + record.path)
                    self._adopt(record.path, stat.S_IFLNK)
                case Op.REMOVE:
                    self._remove(record.path, self._stamps.pop(record.path)[0])
                case Op.CLEAR:
                    self._clear(writable=record.flag)
                case Op.COLLECT | Op.UNDO:
                    self._report(keep=record.op is Op.COLLECT)
                    self._out.flush(Op.END)
                case Op.END:
                    self._out.flush(Op.END)

    def _clear(self, writable: bool) -> None:
        empty_folder(self._root)
        os.utime(self._root)
        self._stamps.clear()
        if writable and not self._activity:
            self._activity = Activity()
            self._activity.watch(self._root, b"")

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
            self._adopt(self._file.path, stat.S_IFREG | (stat.S_IXUSR if self._file.flag else 0))

    def _adopt(self, path: bytes, mode: int) -> None:
        """Give an entry its proper owner and mode, and remember it as it then is."""
        place = self._root + path
        if not stat.S_ISLNK(mode):
            os.chmod(place, 0o755 if mode & stat.S_IXUSR or stat.S_ISDIR(mode) else 0o644)
        if self._activity:
            os.lchown(place, TOOL_UID, TOOL_UID)
            if stat.S_ISDIR(mode):
                self._activity.watch(place, path + b"/")
        self._stamps[path] = _stamp(os.lstat(place))

    def _remove(self, path: bytes, mode: int) -> None:
        (remove_tree if stat.S_ISDIR(mode) else os.unlink)(self._root + path)

    def _report(self, keep: bool) -> None:
        """Tell the worker what the call changed. Unless it is to be kept, remove it first."""
        touched = self._activity.take() if self._activity else set()
        if touched == set():
            return
        before, self._stamps = self._stamps, {}
        prefixes = [b""]
        while prefixes:
            prefix = prefixes.pop()
            for path in [prefix + name for name in os.listdir(self._root + prefix)]:
                if len(self._root + path) >= _PATH_MAX - 1:
                    self._out.write(Record(Op.FOLDER, path))  # For the worker to refuse by name.
                    continue
                status, earlier = os.lstat(self._root + path), before.get(path)
                was_folder = earlier is not None and stat.S_ISDIR(earlier[0])
                if touched is not None and path not in touched and _stamp(status) == earlier:
                    self._stamps[path] = earlier
                elif was_folder and stat.S_ISDIR(status.st_mode):
                    self._keep(path, status)
                elif keep and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    self._send(path, status)
                    before.pop(path, None)
                else:
                    self._remove(path, status.st_mode)
                if stat.S_ISDIR(status.st_mode) and path in self._stamps:
                    prefixes.append(path + b"/")
        for path in before.keys() - self._stamps.keys():
            self._out.write(Record(Op.REMOVE, path))

    def _send(self, path: bytes, status: os.stat_result) -> None:
        place = self._root + path
        if stat.S_ISDIR(status.st_mode):
            self._out.write(Record(Op.FOLDER, path))
        elif stat.S_ISLNK(status.st_mode):
            self._out.write(Record(Op.LINK, path, os.readlink(place)))
        else:
            executable = bool(status.st_mode & stat.S_IXUSR)
            self._out.write(Record(Op.FILE, path, b"", status.st_size, status.st_mtime_ns, executable))
            with open(place, "rb", buffering=0) as file:
                while data := file.read(min(status.st_size, DATA_BYTES)):
                    self._out.write_data(data)
            if status.st_nlink > 1:  # Hard links become files of their own, by the next fill.
                os.unlink(place)
                self._out.write(Record(Op.FORGET, path))
                return
        self._keep(path, status)

    def _keep(self, path: bytes, status: os.stat_result) -> None:
        place = self._root + path
        with suppress(OSError):  # Not every tmpfs has extended attributes.
            for name in os.listxattr(place, follow_symlinks=False):
                if not name.startswith("security."):
                    os.removexattr(place, name, follow_symlinks=False)
        self._adopt(path, status.st_mode)


def _stamp(status: os.stat_result) -> _Stamp:
    return (
        status.st_mode,
        status.st_ino,
        status.st_nlink,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )
