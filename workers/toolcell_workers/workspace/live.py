"""What a session's sandbox holds in a folder that its processes may change at any time."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain

from toolcell_proto.errors import ToolcellError, UsageError
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.frames import FrameError
from toolcell_proto.wire.records import Limits, Op, Record, RecordWriter
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.chunks import ChunkWriter, Location
from toolcell_runtime.store.garbage import lasting_locations
from toolcell_runtime.store.manifest import EMPTY, MAX_ENTRIES, MAX_PATHS_BYTES, Manifest, check_count
from toolcell_runtime.store.paths import MAX_DEPTH, MAX_PATH_BYTES, as_bytes, from_bytes, name_some
from toolcell_workers.workspace.mirror import difference, read_reply
from toolcell_workers.workspace.report import apply_report, check_fit, check_size

_MENTIONS = 4  # A report has four lists of paths: the removed, the written, the failed and the unsafe.


class LiveMirror:
    """After a ToolcellError it is still in step with the sandbox. After any other, discard the sandbox."""

    def __init__(
        self, store: FileStore, send: Callable[[bytes], None], receive: Callable[[], bytes], tool: ToolSpec
    ) -> None:
        self.manifest = EMPTY
        """What the sandbox holds. Links have their targets as the tool wrote them."""
        self.committed = EMPTY
        """The ledger's manifest, set by the caller. Other chunks are stored again before they expire."""
        self.dropped: set[str] = set()
        """Pipes, sockets, and paths that are too long or too deep for the store."""
        self.unsafe_links: set[str] = set()
        self.unread: set[str] = set()
        """Files that changed under the last collection. The manifest has them as they were before."""
        self._store = store
        self._out = RecordWriter(send)
        self._receive = receive
        self._tool = tool.model_copy(update={"name": "the session"})  # For messages about its limits.

    def collect(self, *, thorough: bool = False) -> None:
        """Store what has changed. `thorough` reads every file, to find writes through an open memory map."""
        before, lasting = self.manifest, lasting_locations(self.manifest, self.committed)
        aged = set()
        if lost := before.locations.keys() - lasting.keys():
            aged = {path for path, entry in before.entries.items() if not lost.isdisjoint(entry.digests)}
        for path in before.entries if thorough else aged:
            self._out.write(Record(Op.REREAD, as_bytes(path)))
        limits = Limits(self._tool.disk_bytes, MAX_ENTRIES, MAX_PATHS_BYTES, MAX_PATH_BYTES, MAX_DEPTH)
        self._out.write(Record(Op.COLLECT, data=json.dumps(limits).encode()))
        self._out.flush()

        reply = self._reply()
        named: dict[Op, set[str]] = {Op.FAILED: set(), Op.DROPPED: set(), Op.UNSAFE: set()}
        try:
            self.manifest = self._store_report(self._changes(reply, named), lasting, named[Op.FAILED])
        except ToolcellError:
            deque(reply, maxlen=0)
            self._out.flush(Op.UNDO)
            raise
        self.unread, self.dropped, self.unsafe_links = named.values()

    def apply(self, wanted: Manifest) -> None:
        """Make the sandbox hold these entries. After an error, `manifest` says how far it got."""
        check_fit(wanted.entries, self._tool)
        # Files are replaced in place, so a reader finds the old or the new. If the disk cannot hold
        # both, a second try removes the old first.
        if self._send(wanted, in_place=True) and (failures := self._send(wanted, in_place=False)):
            cause = os.strerror(next(iter(failures.values())))
            raise UsageError(f"Could not write {name_some(failures)} in the session: {cause}.")

    def _store_report(
        self, changes: Iterator[Record], lasting: Mapping[str, Location], unread: set[str]
    ) -> Manifest:
        before = self.manifest.entries
        first = next(changes, None)
        if first is None and self.manifest.locations.items() <= lasting.items():
            return self.manifest
        with ChunkWriter(self._store, lasting) as writer:
            report = apply_report(before, chain([first] if first else [], changes), writer, self._tool)
            entries = report.entries
            for path in report.written & entries.keys():
                is_unread = path in unread and entries[path].kind == "file"
                if path in before and (is_unread or entries[path] == before[path]):
                    entries[path] = before[path]
                elif is_unread:
                    del entries[path]
            check_count(len(entries), sum(map(len, entries)) + sum(len(e.target) for e in entries.values()))
            check_fit(entries, self._tool)
        try:
            return Manifest.of(entries, writer.locations)
        except KeyError:  # An aged chunk, of a file that could not be read again.
            raise UsageError(f"Files changed while they were read: {name_some(unread)}.") from None

    def _changes(self, reply: Iterator[Record], named: dict[Op, set[str]]) -> Iterator[Record]:
        for record in reply:
            if record.op is Op.EXCESS:
                check_size(record.size, self._tool)
                check_count(MAX_ENTRIES + 1, 0)
            elif record.op is Op.FAILED and not record.path:
                raise UsageError(f"Could not read the session's files: {os.strerror(record.mode)}.")
            elif record.op in named:
                named[record.op].add(from_bytes(record.path))
            else:
                yield record

    def _send(self, wanted: Manifest, *, in_place: bool) -> dict[str, int]:
        """Returns the errno of each entry that could not be written."""
        held, sent, failures = dict(self.manifest.entries), set(), {}
        store_error = None
        try:
            for record in difference(self._store, self.manifest.entries, wanted, in_place=in_place):
                self._out.write(record)
                if record.op is Op.REMOVE:
                    del held[from_bytes(record.path)]
                elif record.op is not Op.DATA:
                    sent.add(from_bytes(record.path))
        except ToolcellError as error:
            store_error = error
        self._out.flush(Op.END)
        for record in self._reply():
            if record.op is not Op.FAILED or (path := from_bytes(record.path)) not in sent:
                raise FrameError("a workspace record that is out of place")
            failures[path] = record.mode
        held |= {path: wanted.entries[path] for path in sent - failures.keys()}
        self.manifest = Manifest.of(held, {**self.manifest.locations, **wanted.locations})
        if store_error:
            raise store_error
        return failures

    def _reply(self) -> Iterator[Record]:
        count = paths_bytes = content_bytes = 0
        for record in read_reply(self._receive):
            if record.op is Op.DATA and record.data:
                content_bytes += len(record.data)
            else:
                count += 1
                paths_bytes += len(record.path) + len(record.data)
            is_too_many = count > _MENTIONS * MAX_ENTRIES or paths_bytes > _MENTIONS * MAX_PATHS_BYTES
            if is_too_many or content_bytes > 2 * self._tool.disk_bytes:
                raise FrameError("a workspace report that is past every limit")
            yield record
