"""Reading a sandbox's account of what a call wrote. None of it is trusted, and all of it is bounded."""

import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import ceil

from toolcell_proto.calls import FileChange
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.frames import FrameError
from toolcell_proto.wire.layout import WORKSPACE, is_in_image
from toolcell_proto.wire.records import Op, Record
from toolcell_runtime.store.chunks import ChunkWriter
from toolcell_runtime.store.manifest import FOLDER, Entry, check_count, is_folder
from toolcell_runtime.store.paths import (
    MAX_PATH_BYTES,
    absolute_target,
    as_bytes,
    as_text,
    check_path,
    confine_link,
    from_bytes,
    name_some,
)
from toolcell_workers.workspace.redaction import FileRedactor

_PAGE_BYTES = 4096
_INLINE_TARGET_BYTES = 128  # tmpfs gives a link with a longer target a page of its own.


@dataclass
class Report:
    entries: dict[str, Entry]
    """As the call left them."""
    written: set[str] = field(default_factory=set)
    forgotten: set[str] = field(default_factory=set)
    """Entries that the sandbox has not kept."""
    dropped_links: set[str] = field(default_factory=set)
    dropped_specials: set[str] = field(default_factory=set)

    def notices(self) -> tuple[str, ...]:
        reasons = {
            "Links that lead outside the workspace and the image were not kept": self.dropped_links,
            "Pipes and sockets were not kept": self.dropped_specials,
            "Hard links were kept as separate files": self.forgotten,
        }
        return tuple(f"{reason}: {name_some(paths)}." for reason, paths in reasons.items() if paths)


def apply_report(
    before: Mapping[str, Entry],
    records: Iterator[Record],
    writer: ChunkWriter,
    tool: ToolSpec,
    redactor: FileRedactor | None = None,
) -> Report:
    report = Report(entries := dict(before))
    written, removed = report.written, set()
    paths_bytes = content_bytes = 0
    for record in records:
        path = from_bytes(record.path)
        if record.op is Op.REMOVE and path in entries:
            del entries[path]
            removed.add(path)
        elif record.op is Op.FORGET and path in written and path not in report.forgotten:
            report.forgotten.add(path)
        elif record.op in (Op.FILE, Op.FOLDER, Op.LINK, Op.DROPPED) and path not in written:
            check_path(path)
            written.add(path)
            paths_bytes += len(record.path) + len(record.data)
            check_count(len(written), paths_bytes)
            content_bytes += record.size
            check_size(content_bytes, tool)  # By the size that is claimed: a sparse file takes no disk.
            if record.op is Op.DROPPED:
                (report.dropped_links if stat.S_ISLNK(record.mode) else report.dropped_specials).add(path)
            elif record.op is Op.FILE:
                content = _content(record.size, records)
                if redactor:
                    content = redactor.redact_content(path, content)
                entries[path] = Entry("file", *writer.add(content), record.mode & 0o777, record.modified_ns)
            elif record.op is Op.LINK:
                entries[path] = Entry("link", target=from_bytes(bytes(record.data)))
            else:
                entries[path] = FOLDER._replace(mode=record.mode & 0o777)
        else:
            raise FrameError("a workspace record that is out of place")
    # Unless a folder has gone, only a new entry can lack its parent.
    has_lost_folder = any(
        is_folder(before.get(p)) and not is_folder(entries.get(p)) for p in removed | written
    )
    suspects = entries.keys() if has_lost_folder else written & entries.keys()
    if not all(is_folder(entries.get(path.rpartition("/")[0])) for path in suspects if "/" in path):
        raise FrameError("a workspace entry whose parent is not a folder")
    return report


def read_removed(held: Mapping[str, Entry], records: Iterable[Record]) -> set[str]:
    removed: set[str] = set()
    for record in records:
        path = from_bytes(record.path)
        if record.op is not Op.REMOVE or path not in held or path in removed:
            raise FrameError("a workspace record that is out of place")
        removed.add(path)
    return removed


def confine_links(report: Report) -> dict[str, Entry]:
    """The entries, with only such links as name a place in the workspace or in the image."""
    confined = dict(report.entries)
    for path, entry in report.entries.items():
        if entry.kind == "link":
            if target := confine_link(path, entry.target, WORKSPACE) or _image_target(path, entry.target):
                confined[path] = Entry("link", target=target)
            else:
                del confined[path]
                report.dropped_links.add(path)
    return confined


def check_fit(entries: Mapping[str, Entry], tool: ToolSpec) -> int:
    """Return the disk that the entries take, if the tool has that much."""
    pages = sum(
        ceil(entry.size / _PAGE_BYTES) + (len(entry.target) >= _INLINE_TARGET_BYTES)
        for entry in entries.values()
    )
    check_size(pages * _PAGE_BYTES, tool)
    return pages * _PAGE_BYTES


def list_changes(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> tuple[FileChange, ...]:
    """Of files and links. A new timestamp alone is no change."""
    changes = []
    for path in sorted(path for path in {*before, *after} if before.get(path) is not after.get(path)):
        old, new = (
            FOLDER if is_folder(side.get(path)) else side.get(path, FOLDER) for side in (before, after)
        )
        if old._replace(modified_ns=0) != new._replace(modified_ns=0):
            change = "added" if old == FOLDER else "deleted" if new == FOLDER else "modified"
            changes.append(FileChange(path=as_text(path), change=change, size=new.size))
    return tuple(changes)


def _image_target(path: str, target: str) -> str | None:
    reached = absolute_target(path, target, WORKSPACE)
    is_valid = "\0" not in reached and len(as_bytes(reached)) <= MAX_PATH_BYTES
    return reached if is_valid and is_in_image(reached) else None


def _content(missing_bytes: int, records: Iterator[Record]) -> Iterator[bytes | memoryview]:
    while missing_bytes:
        record = next(records, None)
        if record is None or record.op is not Op.DATA or not 0 < len(record.data) <= missing_bytes:
            raise FrameError("a file whose content is not of the size that was announced")
        missing_bytes -= len(record.data)
        yield record.data


def check_size(size_bytes: int, tool: ToolSpec) -> None:
    if size_bytes > tool.disk_bytes:
        raise UsageError(
            f"The workspace would take {ceil(size_bytes / MB):,} MB, and {tool.name} has a disk of "
            f"{tool.disk_bytes / MB:,.0f} MB. Keep fewer files, or raise `disk=`."
        )
