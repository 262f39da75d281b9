"""Moving content to and from the store, a few chunks at a time, so that memory stays flat."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple, Self

from toolcell_proto.limits import MB
from toolcell_runtime.store.objects import FileStore, sha256

CHUNK_BYTES = 4 * MB
"""Every writer cuts a file at the same places, so equal files have equal digests."""

_PACK_BYTES = 1 * MB  # Smaller chunks share an object: 10,000 files are not 10,000 requests.
_IN_FLIGHT = 3


class Location(NamedTuple):
    name: str
    """The name of the object that holds the chunk."""
    offset: int
    size: int


class ChunkWriter:
    """Stores the chunks that are not among `known`. All are durable when the `with` block ends."""

    def __init__(self, store: FileStore, known: Mapping[str, Location]) -> None:
        self.locations = dict(known)
        self._store = store
        self._seen = set(known)
        self._pack: dict[str, bytes] = {}
        self._pack_bytes = 0
        self._threads = ThreadPoolExecutor(_IN_FLIGHT)
        self._writes: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._threads:
            if error is None:
                if self._pack:
                    self._write(self._pack)
                for write in self._writes:
                    write.result()

    def add(self, pieces: Iterable[bytes | memoryview]) -> tuple[int, tuple[str, ...]]:
        """Store a file that arrives in pieces of any size. Returns its size and its chunks' digests."""
        size, digests = 0, []
        for chunk in _cut(pieces):
            size += len(chunk)
            digests.append(digest := sha256(chunk))
            if digest not in self._seen:
                self._seen.add(digest)
                self._queue(digest, chunk)
        return size, tuple(digests)

    def _queue(self, digest: str, chunk: bytes) -> None:
        if len(chunk) >= _PACK_BYTES:
            self._write_behind({digest: chunk})
            return
        self._pack[digest] = chunk
        self._pack_bytes += len(chunk)
        if self._pack_bytes >= _PACK_BYTES:
            self._write_behind(self._pack)
            self._pack, self._pack_bytes = {}, 0

    def _write_behind(self, chunks: dict[str, bytes]) -> None:
        if len(self._writes) == _IN_FLIGHT:
            self._writes.popleft().result()
        self._writes.append(self._threads.submit(self._write, chunks))

    def _write(self, chunks: dict[str, bytes]) -> None:
        name = self._store.add(b"".join(chunks.values()), next(iter(chunks)) if len(chunks) == 1 else None)
        offset = 0
        for digest, chunk in chunks.items():
            self.locations[digest] = Location(name, offset, len(chunk))
            offset += len(chunk)


def read_chunks(
    store: FileStore, locations: Mapping[str, Location], digests: Iterable[str]
) -> Iterator[memoryview]:
    """The chunks in order, each checked against its digest. Neighbours in an object take one request."""

    def read(name: str, run: list[str]) -> list[memoryview]:
        def cut(data: memoryview, digest: str) -> memoryview:
            return data[locations[digest].offset :][: locations[digest].size]

        whole = store.get_checked(
            name, lambda data: all(sha256(cut(data, each)) == each for each in set(run))
        )
        return [cut(whole, digest) for digest in run]

    runs = [(name, list(run)) for name, run in groupby(digests, lambda digest: locations[digest].name)]
    if len(runs) == 1:
        yield from read(*runs[0])
        return
    with ThreadPoolExecutor(_IN_FLIGHT) as threads:
        reads: deque[Future[list[memoryview]]] = deque()
        for name, run in runs:
            if len(reads) == _IN_FLIGHT:
                yield from reads.popleft().result()
            reads.append(threads.submit(read, name, run))
        while reads:
            yield from reads.popleft().result()


def _cut(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    held = bytearray()
    for piece in pieces:
        if not held and len(piece) == CHUNK_BYTES:
            yield bytes(piece)
            continue
        held += piece
        while len(held) >= CHUNK_BYTES:
            yield bytes(memoryview(held)[:CHUNK_BYTES])
            del held[:CHUNK_BYTES]
    if held:
        yield bytes(held)
