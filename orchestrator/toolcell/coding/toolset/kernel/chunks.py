"""A save travels to and from the worker as a list of chunks. One that the worker has is not sent again."""

import hashlib
import io
from collections.abc import Iterator
from pickle import PickleBuffer
from typing import Any

from toolcell_runner.template.channel import ask

from . import interrupts

_CHUNK_BYTES = 4 * 1024 * 1024
_LARGE_BYTES = 256 * 1024  # From this size, data gets chunks of its own, which stay the same while it does.

Extent = tuple[int, int]
"""The index of a buffer's first chunk, and its size in bytes."""


class Chunks:
    def __init__(self) -> None:
        self._known: set[bytes] = set()

    def append(self, data: bytes | memoryview) -> None:
        interrupts.check()
        digest = _digest(data)
        if digest not in self._known or not ask("keep_chunk", digest):
            ask("put_chunk", bytes(data))
            self._known.add(digest)

    def read(self, index: int) -> bytes:
        data = ask("read_chunk", b"%d" % index)
        self._known.add(_digest(data))
        return data

    def read_buffers(self, extents: list[Extent]) -> Iterator[bytearray]:
        for first, size in extents:
            buffer = bytearray(size)
            for index, start in enumerate(range(0, size, _CHUNK_BYTES), first):
                buffer[start : start + _CHUNK_BYTES] = self.read(index)
            yield buffer


class Writer:
    """The file and the buffer callback for a pickler."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._count = 0
        self.start_over()

    def start_over(self) -> None:
        """Chunks cannot be taken back, but nothing will refer to them."""
        self._pending = bytearray()
        self.stream: list[int] = []
        self.buffers: list[Extent] = []

    def write(self, data: Any) -> None:
        interrupts.check()
        view = PickleBuffer(data).raw()
        if len(view) >= _LARGE_BYTES or len(self._pending) + len(view) > _CHUNK_BYTES:
            self.flush()
        if len(view) >= _LARGE_BYTES:
            self.stream += self._append(view)
        else:
            self._pending += view

    def write_buffer(self, buffer: PickleBuffer) -> bool:
        """Returns whether it is so small that it should stay in the stream."""
        view = buffer.raw()
        if len(view) >= _LARGE_BYTES:
            self.buffers.append((self._append(view)[0], len(view)))
        return len(view) < _LARGE_BYTES

    def end_record(self) -> None:
        if len(self._pending) >= _LARGE_BYTES:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self.stream += self._append(memoryview(pending))

    def _append(self, view: memoryview) -> range:
        first = self._count
        for start in range(0, len(view), _CHUNK_BYTES):
            self._chunks.append(view[start : start + _CHUNK_BYTES])
            self._count += 1
        return range(first, self._count)


class Reader(io.RawIOBase):
    """Some chunks as one file."""

    def __init__(self, chunks: Chunks, indexes: list[int]) -> None:
        self._parts = map(chunks.read, indexes)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._parts, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
