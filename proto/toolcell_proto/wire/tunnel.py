"""Many TCP connections over one ordered channel. The relay and the gate are its two ends.

A sender may be at most a window ahead of what the other end has written to its socket. So a slow
reader slows its own connection, no other, and what is held in memory is bounded.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from toolcell_proto.wire.frames import FrameError

MAX_CONNECTIONS = 128
WINDOW_BYTES = 256 * 1024
FLUSH_BYTES = 8 * 1024 * 1024
"""How far beyond their windows all streams together may go once the tool has ended."""

_HEADER = struct.Struct("!BQ")
_CREDIT = struct.Struct("!I")
_READ_BYTES = WINDOW_BYTES // 2
_MAX_TEXT_BYTES = 2048
_PROBE_SECONDS = 15
RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Op(IntEnum):
    OPEN = 1
    """Asks the gate for a connection to `host:port`. Data may follow without waiting."""
    OPENED = 2
    REFUSED = 3
    """An HTTP status, a space, and the reason."""
    DATA = 4
    CREDIT = 5
    """The number of further bytes that the other end may send."""
    END = 6
    """The sender has no more data, but still reads."""
    RESET = 7
    """The sender's socket is gone."""
    BLOCKED = 8
    """The relay has refused this host by itself. The gate records it."""


_OPS = {op.value: op for op in Op}


def pack(op: Op, stream_id: int, data: bytes = b"") -> bytes:
    return _HEADER.pack(op, stream_id) + data


def unpack(payload: bytes) -> tuple[Op, int, bytes]:
    if len(payload) < _HEADER.size or payload[0] not in _OPS:
        raise FrameError("a network message of unknown kind")
    number, stream_id = _HEADER.unpack_from(payload)
    op, data = _OPS[number], payload[_HEADER.size :]
    if len(data) > (_READ_BYTES if op is Op.DATA else _MAX_TEXT_BYTES) or (
        op is Op.CREDIT and len(data) != _CREDIT.size
    ):
        raise FrameError(f"a network message {op.name} of {len(data)} bytes")
    return op, stream_id, data


class Stream:
    """One end of one connection. It belongs to its event loop's thread."""

    def __init__(self, stream_id: int, send: Callable[[bytes], None]) -> None:
        self.id = stream_id
        self.inbox = bytearray()
        """What has arrived and is not yet written to the socket."""
        self.sent_bytes = 0
        self.received_bytes = 0
        self.sent_all = asyncio.Event()
        """Set once there is nothing more to send."""
        self.arrived = asyncio.Event()
        """Set when the other end has sent data, or has ended."""
        self._send = send
        self._credit = WINDOW_BYTES
        self._credited = asyncio.Event()
        self._replied = asyncio.Event()
        self._refusal: str | None = None
        self._ended = False
        self._reset = False

    def send(self, op: Op, data: bytes = b"") -> None:
        self._send(pack(op, self.id, data))

    def deliver(self, op: Op, data: bytes = b"") -> None:
        match op:
            case Op.CREDIT:
                return self.add_credit(*_CREDIT.unpack(data))
            case Op.DATA:
                self.inbox += data
            case Op.END:
                self._ended = True
            case Op.RESET:
                self._reset = True
            case Op.OPENED:
                self._replied.set()
            case Op.REFUSED:
                self._refusal, self._reset = data.decode(errors="replace"), True
                self._replied.set()
                self.sent_all.set()
        return self.arrived.set()

    async def refusal(self) -> str | None:
        """Wait for the gate's reply. None if the connection is open."""
        await self._replied.wait()
        return self._refusal

    def add_credit(self, size_bytes: int) -> None:
        self._credit += size_bytes
        self._credited.set()

    async def carry(
        self, connection: socket.socket, first: bytes = b"", edit: Callable[[bytes], bytes] | None = None
    ) -> None:
        """Copy both ways until both have ended. `first` has been read already; `edit` filters writes."""
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reading = asyncio.create_task(self._read(connection, first))
        try:
            await self._write(connection, edit)
        finally:
            reading.cancel()
            self.sent_all.set()
            if self.inbox or not self._ended:  # A cut stream must not look like a complete one.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            await asyncio.wait([reading])

    async def _read(self, connection: socket.socket, first: bytes) -> None:
        loop = asyncio.get_running_loop()
        try:
            while data := first or await loop.sock_recv(connection, min(self._credit, _READ_BYTES)):
                first = b""
                self._credit -= len(data)
                self.sent_bytes += len(data)
                self.send(Op.DATA, data)
                await asyncio.sleep(0)  # A socket that always has data would starve the others.
                while self._credit <= 0:
                    self._credited.clear()
                    await self._credited.wait()
            self.send(Op.END)
            self.sent_all.set()
            self.arrived.set()
            await _wait_until_gone(connection)
        except OSError:
            pass
        self._give_up()
        self.sent_all.set()
        self.arrived.set()

    async def _write(self, connection: socket.socket, edit: Callable[[bytes], bytes] | None) -> None:
        loop = asyncio.get_running_loop()
        owed_bytes = 0
        while True:
            while self.inbox:
                data = bytes(memoryview(self.inbox)[:_READ_BYTES])
                try:
                    await loop.sock_sendall(connection, edit(data) if edit else data)
                except OSError:
                    # A server may answer and hang up in mid-upload, so forward its answer before giving up.
                    if self.sent_all.is_set():
                        return self._give_up()
                del self.inbox[: len(data)]
                self.received_bytes += len(data)
                owed_bytes += len(data)
                if owed_bytes >= WINDOW_BYTES // 4:
                    self.send(Op.CREDIT, _CREDIT.pack(owed_bytes))
                    owed_bytes = 0
            if self._ended:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            if self._reset or (self._ended and self.sent_all.is_set()):
                return None
            self.arrived.clear()
            await self.arrived.wait()

    def _give_up(self) -> None:
        self._reset = True
        self.send(Op.RESET)


async def _wait_until_gone(connection: socket.socket) -> None:
    """A peer that has stopped sending may still be reading, or may have closed. Only a probe can tell.

    Without it, a server that never hangs up would use up one of a session's connections for good.
    """
    await asyncio.sleep(_PROBE_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_KEEPIDLE"):  # macOS waits two hours.
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, _PROBE_SECONDS)
    while not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        await asyncio.sleep(_PROBE_SECONDS)
