"""Applies the worker's records to a folder that is in use. An entry appears whole, or not at all."""

import errno
import os
import stat
from contextlib import ExitStack, suppress

from toolcell_proto.wire.layout import TOOL_UID
from toolcell_proto.wire.records import Op, Record
from toolcell_runner.workspace.tree import Fingerprint, Tree, is_folder, look, open_subfolder


class TreeWriter:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._failures: list[Record] = []
        self._entry: Record | None = None
        """The one being written. Its folder, and a file's descriptor, stay open until it is whole."""
        self._cleanup = ExitStack()
        self._folder = self._file = -1
        self._missing_bytes = 0

    def write(self, record: Record) -> None:
        try:
            if record.op is Op.REMOVE:
                self._remove(record.path)
            elif record.op is not Op.DATA:
                self._begin(record)
            elif self._entry:
                self._append(record.data)
        except OSError as error:
            self._abandon(error.errno or errno.EIO)

    def finish(self) -> list[Record]:
        """Returns a FAILED for each entry that was not written."""
        self._abandon(errno.ECANCELED)  # The worker stops within a file if the store fails.
        self._tree.read_events()
        failures, self._failures = self._failures, []
        return failures

    def _remove(self, path: bytes) -> None:
        """What cannot be removed, such as a folder with the tool's new files, is next reported as new."""
        parent, _, name = path.rpartition(b"/")
        remove = os.rmdir if stat.S_ISDIR(self._tree.known.pop(path).mode) else os.unlink
        with suppress(OSError), self._tree.open_folder(parent) as folder:
            remove(name, dir_fd=folder)
            self._tree.read_events(path)
            if not look(folder, name):
                return
        self._tree.needs_full_scan = True

    def _begin(self, entry: Record) -> None:
        self._entry, self._folder, temporary = entry, -1, self._tree.temporary_name
        parent, _, name = entry.path.rpartition(b"/")
        if not is_folder(self._tree.known, parent):
            raise OSError(errno.ENOTDIR, "Its folder could not be made.")
        folder = self._folder = self._cleanup.enter_context(self._tree.open_folder(parent))
        if entry.op is Op.FILE:
            self._file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            self._missing_bytes = entry.size
            self._append(b"")
        elif entry.op is Op.LINK:
            os.symlink(bytes(entry.data), temporary, dir_fd=folder)
            os.chown(temporary, TOOL_UID, TOOL_UID, dir_fd=folder, follow_symlinks=False)
            link = Fingerprint.of(os.lstat(temporary, dir_fd=folder))
            self._publish(entry, link._replace(target=bytes(entry.data)))
        else:
            present = look(folder, name)
            is_new = not present or not stat.S_ISDIR(present.mode)
            if is_new:
                os.mkdir(temporary, 0o700, dir_fd=folder)
            elif present != self._tree.known.get(entry.path):
                self._tree.needs_full_scan = True  # The tool made it, and may have filled it.
            made = open_subfolder(folder, temporary if is_new else name)
            self._cleanup.callback(os.close, made)
            self._tree.watch(made, entry.path)
            self._publish(entry, _hand_over(made, entry.mode), is_new)

    def _append(self, data: bytes | memoryview) -> None:
        self._missing_bytes -= len(data)
        while data:
            data = data[os.write(self._file, data) :]
        if self._entry and not self._missing_bytes:
            os.utime(self._file, ns=(self._entry.modified_ns, self._entry.modified_ns))
            written = _hand_over(self._file, self._entry.mode)
            self._close_file()  # Before the rename, or the close would look like a write of the tool's.
            self._publish(self._entry, written)

    def _publish(self, entry: Record, written: Fingerprint, is_new: bool = True) -> None:
        tree, name = self._tree, entry.path.rpartition(b"/")[2]
        if is_new:
            os.rename(tree.temporary_name, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        self._entry, tree.known[entry.path] = None, written
        tree.read_events(entry.path)
        present = look(self._folder, name)
        self._cleanup.close()
        is_intact = present is not None and present[:-2] == written[:-2]
        if present and is_intact:  # The rename has moved the time of change.
            tree.known[entry.path] = written._replace(changed_ns=present.changed_ns)
        # What was replaced may have been a pipe, or a hard link through which another file was written.
        tree.needs_full_scan |= not is_intact or entry.path in tree.dropped or entry.path in tree.touched

    def _abandon(self, cause: int) -> None:
        if self._entry:
            self._failures.append(Record(Op.FAILED, self._entry.path, mode=cause))
            self._close_file()
            remove = os.rmdir if self._entry.op is Op.FOLDER else os.unlink
            with suppress(OSError):
                remove(self._tree.temporary_name, dir_fd=self._folder)
        self._entry = None
        self._cleanup.close()

    def _close_file(self) -> None:
        if self._file >= 0:
            file, self._file = self._file, -1
            os.close(file)


def _hand_over(descriptor: int, mode: int) -> Fingerprint:
    os.fchmod(descriptor, mode & 0o777)
    os.fchown(descriptor, TOOL_UID, TOOL_UID)
    return Fingerprint.of(os.fstat(descriptor))
