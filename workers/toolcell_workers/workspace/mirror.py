"""What one sandbox holds of a workspace, so that only differences travel."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from toolcell_proto.calls import Call, FileChange
from toolcell_proto.wire.records import Op, Record, RecordWriter, data_records, read_records
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.chunks import ChunkWriter
from toolcell_runtime.store.manifest import EMPTY, Entry, Manifest, is_folder, load_manifest, save_manifest
from toolcell_runtime.store.paths import as_bytes
from toolcell_workers.secrets import Secrets
from toolcell_workers.workspace.redaction import FileRedactor, Found
from toolcell_workers.workspace.report import (
    apply_report,
    check_fit,
    confine_links,
    list_changes,
    read_removed,
)

_OUTDATED = Entry("file", size=-1)  # Equal to no stored file, so the next fill replaces it.


class Collected(NamedTuple):
    files: tuple[FileChange, ...] = ()
    notices: tuple[str, ...] = ()
    digest: str | None = None
    """Of the new manifest, if there is one."""


class WorkspaceMirror:
    """After an exception, what the sandbox holds is unknown, and it must be destroyed."""

    def __init__(self, store: FileStore, send: Callable[[bytes], None], receive: Callable[[], bytes]) -> None:
        self.size_bytes = 0
        self._store = store
        self._receive = receive
        self._out = RecordWriter(send)
        self.workspace_id: str | None = None
        self._digest: str | None = None
        self._manifest = EMPTY
        self._held: Mapping[str, Entry] = EMPTY.entries
        """What the sandbox has. It is the manifest's own `entries` when the two are the same."""
        self._uncollected = False
        """The last call may have written files that were not collected, and that must be undone."""
        self._found: Found = {}

    @property
    def may_hold_files(self) -> bool:
        return bool(self._held) or self._uncollected

    def fill(self, call: Call, digest: str | None) -> None:
        """Make the sandbox hold exactly the files of the manifest with this digest."""
        writable = call.tool.permissions.filesystem is True
        if call.workspace_id is None or call.workspace_id != self.workspace_id:
            # Even equal files are sent again: they carry traces, such as when they were last read.
            self._out.write(Record(Op.CLEAR, mode=int(writable)))
            self.workspace_id, self._held, self.size_bytes = call.workspace_id, EMPTY.entries, 0
        elif self._uncollected:
            self._out.flush(Op.UNDO)
            removed = read_removed(self._held, read_reply(self._receive))
            self._held = {path: entry for path, entry in self._held.items() if path not in removed}
        self._uncollected = writable

        if digest != self._digest:
            self._digest, self._manifest = digest, load_manifest(self._store, digest)
        if self._held is not self._manifest.entries:
            self.size_bytes = check_fit(self._manifest.entries, call.tool)
            self._send_difference()
            self._held = self._manifest.entries
        self._out.flush()

    def collect(self, call: Call, secrets: Secrets) -> Collected:
        """Store what a successful call wrote."""
        if call.workspace_id is None:
            return Collected()
        self._out.flush(Op.COLLECT)
        self._uncollected = False
        before = self._manifest
        records = read_reply(self._receive)
        if (first := next(records, None)) is None:
            return Collected()
        redactor = FileRedactor(secrets.in_data, self._store, before, self._found) if secrets.values else None
        with ChunkWriter(self._store, before.locations) as writer:
            report = apply_report(before.entries, chain([first], records), writer, call.tool, redactor)
            entries = confine_links(report)
            if redactor:
                entries = redactor.redact_names(entries)
            self.size_bytes = check_fit(entries, call.tool)
        if entries != before.entries:
            self._manifest = Manifest.of(entries, writer.locations)._replace(origin=before.origin)
            self._digest = save_manifest(self._store, self._manifest)
        self._held = self._manifest.entries
        redacted = redactor.redacted if redactor else set()
        if report.forgotten or redacted or report.entries != entries:
            held = report.entries | dict.fromkeys(redacted, _OUTDATED)
            self._held = {path: entry for path, entry in held.items() if path not in report.forgotten}
        notices = report.notices() + (redactor.notices() if redactor else ())
        return Collected(
            list_changes(before.entries, entries), notices, None if self._manifest is before else self._digest
        )

    def _send_difference(self) -> None:
        is_different = False
        for record in difference(self._store, self._held, self._manifest):
            self._out.write(record)
            is_different = True
        if is_different:
            self._out.flush(Op.END)
            next(read_reply(self._receive), None)  # The tool's time starts only when its files are there.


def difference(
    store: FileStore, held: Mapping[str, Entry], wanted: Manifest, *, in_place: bool = False
) -> Iterator[Record]:
    """The records that turn one tree into the other. `in_place` replaces a file without first removing it."""
    for path in sorted((path for path in held if wanted.entries.get(path) != held[path]), reverse=True):
        old, new = held[path], wanted.entries.get(path)
        if new is None or new.kind != old.kind or not (in_place or is_folder(old)):
            yield Record(Op.REMOVE, as_bytes(path))
    missing = sorted(path for path, entry in wanted.entries.items() if held.get(path) != entry)
    # `contents` gives folders first, in sorted order, so each comes before all that is in it.
    for path, chunks in wanted.contents(store, missing):
        entry = wanted.entries[path]
        op = {"file": Op.FILE, "folder": Op.FOLDER, "link": Op.LINK}[entry.kind]
        yield Record(op, as_bytes(path), as_bytes(entry.target), entry.size, entry.modified_ns, entry.mode)
        for chunk in chunks:
            yield from data_records(chunk)


def read_reply(receive: Callable[[], bytes]) -> Iterator[Record]:
    while True:
        for record in read_records(receive()):
            if record.op is Op.END:
                return
            yield record
