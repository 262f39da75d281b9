"""The messages of the workspace sync, from the worker (─▶) and the supervisor (◀─). They alternate.

    before a call    CLEAR for another workspace, or UNDO ─▶ ◀─ REMOVE..., END after a failed call
                     REMOVE, FOLDER, LINK, FILE, DATA..., END ─▶ ◀─ END
    after a success  COLLECT ─▶ ◀─ REMOVE, FOLDER, LINK, FILE, DATA, FORGET, DROPPED..., END

A session's folders, whose tool runs on meanwhile, are synced at any time:

    to write    REMOVE, FOLDER, LINK, FILE, DATA..., END ─▶ ◀─ FAILED..., END
    to read     REREAD..., COLLECT ─▶ ◀─ REMOVE, FOLDER, LINK, FILE, DATA, FAILED, UNSAFE, DROPPED..., END
                                   or ◀─ EXCESS, END
                UNDO ─▶ if the worker could not store that report

A payload is any number of whole records. No record names a digest, so a sandbox can add to a
workspace only the bytes that it has itself.
"""

import struct
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

from toolcell_proto.wire.frames import CHUNK_BYTES, FrameError

_HEADER = struct.Struct("!BHIQqH")
_LATEST_NS = 2**63 - 1

DATA_BYTES = CHUNK_BYTES - _HEADER.size


class Op(IntEnum):
    CLEAR = 1
    """Empty the folder. The mode is 0 if calls may only read it."""
    UNDO = 2
    """Remove what the last call touched, and say what is now missing. In a session: the report is void."""
    COLLECT = 3
    """Say what the last call changed. In a session, the data is the Limits, as a JSON array."""
    REMOVE = 4
    FOLDER = 5
    """A new one, or a new mode for one that is there."""
    LINK = 6
    """The data is its target."""
    FILE = 7
    """DATA follows until `size` bytes have come."""
    DATA = 8
    FORGET = 9
    """The file just sent belongs to the workspace, but the sandbox has not kept it."""
    END = 10
    DROPPED = 11
    """Something that cannot be stored. The mode gives its type. It was removed, unless in a session."""
    FAILED = 12
    """The entry could not be written or read, and counts as what it was before. The mode is the errno."""
    UNSAFE = 13
    """A link that no other sandbox may be given. Like DROPPED, it is repeated in each report of a session."""
    EXCESS = 14
    """The folder is past the Limits. The size is that of its files, or 0 if they are too many."""
    REREAD = 15
    """Report this file even if it seems unchanged."""


class Limits(NamedTuple):
    """What the store takes of a folder."""

    size_bytes: int
    entries: int
    all_paths_bytes: int
    path_bytes: int
    depth: int


_OPS = {op.value: op for op in Op}


class Record(NamedTuple):
    op: Op
    path: bytes = b""
    data: bytes | memoryview = b""
    size: int = 0
    modified_ns: int = 0
    mode: int = 0


class RecordWriter:
    """Gathers records into full payloads, so that 10,000 small files are a few frames."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._parts: list[bytes | memoryview] = []
        self._size = 0

    def write(self, record: Record) -> None:
        op, path, data, size, modified_ns, mode = record
        length = _HEADER.size + len(path) + len(data)
        if self._size + length > CHUNK_BYTES:
            self.flush()
        modified_ns = max(-_LATEST_NS, min(modified_ns, _LATEST_NS))
        self._parts += _HEADER.pack(op, len(path), len(data), size, modified_ns, mode), path, data
        self._size += length

    def write_data(self, data: bytes | memoryview) -> None:
        for record in data_records(data):
            self.write(record)

    def flush(self, last: Op | None = None) -> None:
        if last:
            self.write(Record(last))
        if self._parts:
            payload, self._parts, self._size = b"".join(self._parts), [], 0
            self._send(payload)


def data_records(data: bytes | memoryview) -> Iterator[Record]:
    for start in range(0, len(data), DATA_BYTES):
        yield Record(Op.DATA, data=data[start : start + DATA_BYTES])


def read_records(payload: bytes) -> Iterator[Record]:
    view, start = memoryview(payload), 0
    while True:
        path_start = start + _HEADER.size
        if path_start > len(payload):
            raise FrameError("a workspace record that is cut short")
        op, path_bytes, data_bytes, size, modified_ns, mode = _HEADER.unpack_from(payload, start)
        data_start = path_start + path_bytes
        start = data_start + data_bytes
        if op not in _OPS or start > len(payload):
            raise FrameError("a malformed workspace record")
        yield Record(
            _OPS[op], payload[path_start:data_start], view[data_start:start], size, modified_ns, mode
        )
        if start == len(payload):
            return
