"""The sync of a session's folder, in which the tool's processes run on and may change anything.

A report need not be a snapshot. Events are read before the entries are, so whatever changes during one
report is in the next.
"""

import errno
import json
import os
import stat
import threading
from collections.abc import Callable

from toolcell_proto.wire.records import DATA_BYTES, Limits, Op, Record, RecordWriter, read_records
from toolcell_runner.workspace.links import find_unsafe_links
from toolcell_runner.workspace.tree import READ_FLAGS, Fingerprint, Tree
from toolcell_runner.workspace.writer import TreeWriter


class LiveFolder:
    """A report runs in its own thread. It needs no lock, since the worker sends nothing until it ends."""

    def __init__(self, root: str, send: Callable[[bytes], None]) -> None:
        self._tree = Tree(root)
        self._writer = TreeWriter(self._tree)
        self._out = RecordWriter(send)
        self._is_collecting = False
        self._before_report: tuple[dict[bytes, Fingerprint], set[bytes]] = {}, set()
        """What was known and touched, in case the worker cannot store the report."""
        self._excess: Record | None = None
        self._links: dict[bytes, bytes] = {}
        self._unsafe_links: list[bytes] = []

    def close(self) -> None:
        self._tree.close()

    def has_changes(self) -> bool:
        return self._is_collecting or self._tree.has_changes()

    def receive(self, payload: bytes) -> None:
        for record in read_records(payload):
            match record.op:
                case Op.COLLECT:
                    self._is_collecting = True
                    self._start(Limits(*json.loads(bytes(record.data))))
                case Op.REREAD:
                    self._tree.touched.add(record.path)
                case Op.UNDO:
                    self._tree.known, touched = self._before_report
                    self._tree.touched |= touched
                    self._tree.needs_full_scan = True
                case Op.END:
                    self._excess = None
                    for failure in self._writer.finish():
                        self._out.write(failure)
                    self._out.flush(Op.END)
                case _:
                    self._writer.write(record)

    def _start(self, limits: Limits) -> None:
        try:
            threading.Thread(target=self._collect, args=(limits,), daemon=True).start()
        except RuntimeError:  # The tool has used up the sandbox's processes.
            self._collect(limits)

    def _collect(self, limits: Limits) -> None:
        self._before_report = self._tree.known, self._tree.touched
        try:
            if not self._excess or self._tree.has_news():
                self._excess = self._report(limits)
            if self._excess:
                self._out.write(self._excess)
        except OSError as error:
            self._out.write(Record(Op.FAILED, mode=error.errno or errno.EIO))
        self._is_collecting = False
        self._out.flush(Op.END)

    def _report(self, limits: Limits) -> Record | None:
        """Returns an EXCESS, having sent nothing, if the folder is past a limit."""
        tree = self._tree
        found, dropped = tree.scan(limits)
        links = {path: entry.target for path, entry in found.items() if entry.target}
        paths_bytes = sum(sum(map(len, paths)) for paths in (found, dropped, links.values()))
        if len(found) + len(dropped) > limits.entries or paths_bytes > limits.all_paths_bytes:
            return Record(Op.EXCESS)
        size_bytes = sum(entry.size for entry in found.values())
        if size_bytes > limits.size_bytes:
            return Record(Op.EXCESS, size=min(size_bytes, 2**63))

        before, touched = tree.known, tree.touched
        written = {found[path].inode for path in touched if path in found}  # Under any of a file's names.
        changed = [
            path
            for path, entry in found.items()
            if (path in touched or entry is not before.get(path))
            and (entry != before.get(path) or entry.is_recent or entry.inode in written)
        ]
        tree.known, tree.dropped, tree.touched, tree.needs_full_scan = found, dropped, set(), False
        for path in before.keys() - found.keys():
            self._out.write(Record(Op.REMOVE, path))
        spare_bytes = limits.size_bytes - size_bytes
        for path in changed:
            entry = found[path]
            if not stat.S_ISREG(entry.mode):
                self._out.write(
                    Record(Op.LINK if entry.target else Op.FOLDER, path, entry.target, mode=entry.mode)
                )
                continue
            try:
                found[path] = self._send_file(path, entry.size + spare_bytes)
                spare_bytes -= found[path].size - entry.size
            except OSError as error:
                self._out.write(Record(Op.FAILED, path, mode=error.errno or errno.EIO))
                tree.touched.add(path)
                del found[path]
                if path in before:
                    found[path] = before[path]
                    links |= {path: before[path].target} if before[path].target else {}

        if links != self._links:
            self._links, self._unsafe_links = links, find_unsafe_links(links)
        for op, paths in ((Op.UNSAFE, self._unsafe_links), (Op.DROPPED, dropped)):
            for path in paths:
                self._out.write(Record(op, path))
        return None

    def _send_file(self, path: bytes, most_bytes: int) -> Fingerprint:
        parent, _, name = path.rpartition(b"/")
        with self._tree.open_folder(parent) as folder:
            file = os.open(name, READ_FLAGS, dir_fd=folder)
        missing_bytes = 0
        try:
            entry = Fingerprint.of(os.fstat(file))
            if not stat.S_ISREG(entry.mode) or entry.size > most_bytes:
                raise OSError(errno.EAGAIN, "It has changed since the scan.")
            self._out.write(Record(Op.FILE, path, b"", entry.size, entry.modified_ns, entry.mode))
            missing_bytes = entry.size
            while missing_bytes:
                if not (data := os.read(file, min(missing_bytes, DATA_BYTES))):
                    raise OSError(errno.EAGAIN, "It has shrunk.")
                missing_bytes -= len(data)
                self._out.write_data(data)
            return entry
        finally:
            os.close(file)
            # The worker expects the announced size, so pad with zeros. The FAILED that follows discards them.
            for start in range(0, missing_bytes, DATA_BYTES):
                self._out.write_data(bytes(min(DATA_BYTES, missing_bytes - start)))
