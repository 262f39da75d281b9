"""Reading a sandbox's account of what a call wrote. None of it is trusted, and all of it is bounded."""

from collections.abc import Iterable, Iterator, Mapping
from math import ceil

from toolcell_proto.calls import FileChange
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_proto.store.chunks import ChunkWriter
from toolcell_proto.store.manifest import FOLDER, Entry, check_count
from toolcell_proto.store.paths import as_text, check_path, confine_link, from_bytes
from toolcell_proto.tools import ToolSpec
from toolcell_runner.frames import FrameError
from toolcell_runner.layout import WORKSPACE
from toolcell_runner.workspace.records import Op, Record

_PAGE_BYTES = 4096
_INLINE_TARGET_BYTES = 128  # tmpfs gives a link with a longer target a page of its own.


def apply_report(
    before: Mapping[str, Entry], records: Iterator[Record], writer: ChunkWriter, tool: ToolSpec
) -> tuple[dict[str, Entry], set[str]]:
    """The entries as the call left them, and those of them that the sandbox has not kept."""
    entries = dict(before)
    written: set[str] = set()
    forgotten: set[str] = set()
    paths_bytes = content_bytes = 0
    for record in records:
        path = from_bytes(record.path)
        if record.op is Op.REMOVE and path in entries and path not in written:
            del entries[path]
        elif record.op is Op.FORGET and path in written and path not in forgotten:
            forgotten.add(path)
        elif record.op in (Op.FILE, Op.FOLDER, Op.LINK) and path not in written:
            check_path(path)
            written.add(path)
            paths_bytes += len(record.path) + len(record.data)
            check_count(len(written), paths_bytes)
            content_bytes += record.size
            _check_size(content_bytes, tool)  # By the size that is claimed: a sparse file takes no disk.
            entries[path] = _read_entry(record, records, writer)
        else:
            raise FrameError("a workspace record that is out of place")
    if any(entries.get(path.rpartition("/")[0]) != FOLDER for path in entries if "/" in path):
        raise FrameError("a workspace entry whose parent is not a folder")
    return entries, forgotten


def read_removed(held: Mapping[str, Entry], records: Iterable[Record]) -> set[str]:
    removed: set[str] = set()
    for record in records:
        path = from_bytes(record.path)
        if record.op is not Op.REMOVE or path not in held or path in removed:
            raise FrameError("a workspace record that is out of place")
        removed.add(path)
    return removed


def confine_links(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without links that lead outside, by which one tool could make the next read its own secrets."""
    confined = dict(entries)
    for path, entry in entries.items():
        if entry.kind == "link":
            if target := confine_link(path, entry.target, WORKSPACE):
                confined[path] = Entry("link", target=target)
            else:
                del confined[path]
    return confined


def check_fit(entries: Mapping[str, Entry], tool: ToolSpec) -> int:
    """Return the disk that the entries take, if the tool has that much."""
    pages = sum(
        ceil(entry.size / _PAGE_BYTES) + (len(entry.target) >= _INLINE_TARGET_BYTES)
        for entry in entries.values()
    )
    _check_size(pages * _PAGE_BYTES, tool)
    return pages * _PAGE_BYTES


def list_changes(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> tuple[FileChange, ...]:
    """Of files and links. A new timestamp alone is no change."""
    changes = []
    for path in sorted(path for path in {*before, *after} if before.get(path) is not after.get(path)):
        old, new = before.get(path, FOLDER), after.get(path, FOLDER)
        if old._replace(modified_ns=0) != new._replace(modified_ns=0):
            change = "added" if old == FOLDER else "deleted" if new == FOLDER else "modified"
            changes.append(FileChange(path=as_text(path), change=change, size=new.size))
    return tuple(changes)


def _read_entry(record: Record, records: Iterator[Record], writer: ChunkWriter) -> Entry:
    if record.op is Op.FOLDER:
        return FOLDER
    if record.op is Op.LINK:
        return Entry("link", target=from_bytes(bytes(record.data)))
    size, digests = writer.add(_content(record.size, records))
    return Entry("file", size, digests, record.flag, record.modified_ns)


def _content(missing_bytes: int, records: Iterator[Record]) -> Iterator[bytes | memoryview]:
    while missing_bytes:
        record = next(records, None)
        if record is None or record.op is not Op.DATA or not 0 < len(record.data) <= missing_bytes:
            raise FrameError("a file whose content is not of the size that was announced")
        missing_bytes -= len(record.data)
        yield record.data


def _check_size(size_bytes: int, tool: ToolSpec) -> None:
    if size_bytes > tool.disk_bytes:
        raise UsageError(
            f"The workspace would take {ceil(size_bytes / MB):,} MB, and {tool.name} has a disk of "
            f"{tool.disk_bytes / MB:,.0f} MB. Keep fewer files, or raise `disk=` on the tool."
        )
