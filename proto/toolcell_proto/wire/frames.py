"""The framed protocol, spoken between worker and supervisor, and between supervisor and child.

A frame is its kind (one byte), its payload's length (four) and the payload. One call goes:

    worker ── CALL ──▶ supervisor ── CALL ──▶ child
    worker ◀── STDOUT, STDERR, DROPPED, SPANS, then ANSWER or FAILURE ── supervisor ◀── SPANS, ANSWER ── child
"""

import io
import struct
from enum import IntEnum

HEADER = struct.Struct("!BI")
COUNT = struct.Struct("!Q")
SECONDS = struct.Struct("!d")

CHUNK_BYTES = 1024 * 1024
"""The most that a NETWORK or WORKSPACE frame may carry."""
_COPY_BYTES = 64 * 1024  # A larger payload costs more to copy than to handle apart.


class Kind(IntEnum):
    SETUP = 1
    """A Setup, sent once."""
    BUNDLE = 2
    """The toolset's archive, sent once."""
    READY = 3
    """Imports are done. The supervisor adds the COUNT of bytes in use."""
    HEARTBEAT = 4
    CALL = 5
    """An Invocation."""
    STDOUT = 6
    STDERR = 7
    DROPPED = 8
    """A byte for STDOUT or STDERR, and the COUNT of its bytes that were not forwarded."""
    SPANS = 9
    """The tool's own spans, as JSON."""
    ANSWER = 10
    """What the child says that the tool returned, as JSON."""
    FAILURE = 11
    """A Failure, in place of an ANSWER."""
    TAINTED = 12
    """The sandbox may not be clean, and exits. It has begun no call since its last answer."""
    NETWORK = 13
    """A message of `tunnel`, between the relay and the gate."""
    WORKSPACE = 14
    """`records`, between the two halves of the workspace sync."""
    FORK = 15
    """Asks the template for a child, and names the tool that is likeliest to be called.

    In a session the template answers with the child's pid, or with 0 if it could not fork.
    """
    EXITED = 16
    """The template's report of how its child ended: the exit code, or minus the signal, as text.

    In a session, the pid and a space come first.
    """
    CONTEXT = 17
    """A CallContext, sent ahead of the CALL to a child that executes the tool file with its secrets."""
    REQUEST = 18
    """A Request from the child to the worker, during a call."""
    REPLY = 19
    """The worker's Reply. Replies may come in any order."""
    EXTRA_TIME = 29
    """The SECONDS by which the running call may now exceed its timeout, since the worker keeps it waiting."""

    # The rest are only for sessions, whose calls may overlap.
    CHANNEL = 20
    """The COUNT that the worker gave the call to which the following frames belong."""
    KERNEL_CALL = 21
    """A CALL for the one child that holds the session's state: its Python kernel, or its MCP client."""
    KERNEL_CHORE = 22
    """The same, made by the worker itself. What is printed meanwhile waits for the next KERNEL_CALL."""
    CANCEL = 23
    STATUS = 24
    """A Status, which comes before each outcome, and in answer to an empty STATUS."""
    RESTART = 25
    """Replace the kernel. Once one has ended, its calls are answered with TAINTED until this comes."""
    SCRATCH = 26
    """As WORKSPACE, for /tmp."""
    HALT = 27
    """The session is over. Its processes are killed, and a STATUS follows. Its files can still be read."""
    CLEAN = 28
    """As HALT, and then its files are wiped, and READY follows."""


Frame = tuple[Kind, bytes]
Piece = bytes | memoryview
_KINDS = {kind.value: kind for kind in Kind}


class FrameError(Exception):
    """The peer broke the protocol, so nothing more that it sends can be understood."""


class FrameTooLargeError(FrameError):
    def __init__(self, size_bytes: int) -> None:
        super().__init__(f"a frame of {size_bytes} bytes")
        self.size_bytes = size_bytes


def encode(kind: Kind, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def encode_pieces(kind: Kind, *payload: Piece, heading: bytes = b"") -> list[Piece]:
    """A frame, as pieces to write in turn, so that a large payload is not copied. `heading` goes first."""
    size = sum(map(len, payload))
    pieces = [heading + HEADER.pack(kind, size), *payload]
    return pieces if size > _COPY_BYTES else [b"".join(pieces)]


class FrameReader:
    """Turns bytes into frames however they were chunked. An oversized frame is refused by its header."""

    def __init__(self, max_payload_bytes: int) -> None:
        self._max_payload_bytes = max_payload_bytes
        self._buffer = bytearray()
        self._start: io.BytesIO | None = None
        """What has come of a large payload. Unlike the buffer, it gives up its bytes without a copy."""

    def feed(self, data: Piece) -> None:
        self._buffer += data

    def take(self) -> Frame | None:
        """The next frame, if all of it has arrived."""
        buffer = self._buffer
        if len(buffer) < HEADER.size:
            return None
        number, size = HEADER.unpack_from(buffer)
        if number not in _KINDS:
            raise FrameError(f"a frame of unknown kind {number}")
        if size > self._max_payload_bytes:
            raise FrameTooLargeError(size)
        if size > _COPY_BYTES:
            return self._take_large(_KINDS[number], size)
        end = HEADER.size + size
        if len(buffer) < end:
            return None
        payload = bytes(memoryview(buffer)[HEADER.size : end])
        del buffer[:end]
        return _KINDS[number], payload

    def _take_large(self, kind: Kind, size: int) -> Frame | None:
        start = self._start = self._start or io.BytesIO()
        count = start.write(memoryview(self._buffer)[HEADER.size : HEADER.size + size - start.tell()])
        del self._buffer[HEADER.size : HEADER.size + count]
        if start.tell() < size:
            return None
        del self._buffer[: HEADER.size]
        self._start = None
        return kind, start.getvalue()
