"""Frames over a container's attach stream. Every byte that is read here is untrusted."""

import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

from toolcell_proto.limits import MAX_RESULT_BYTES
from toolcell_proto.wire.frames import Frame, FrameError, FrameReader, Kind, encode, encode_pieces
from toolcell_workers.countdown import POLL_SECONDS, Countdown

_DOCKER_HEADER = struct.Struct("!B3xI")
_DOCKER_STDOUT = 1
_KEPT_STDERR_BYTES = 2000
_SEND_SECONDS = 30


class AttachReader:
    """Undoes Docker's multiplexing, and finds the frames in the container's stdout."""

    def __init__(self, max_payload_bytes: int = MAX_RESULT_BYTES) -> None:
        self.stderr = b""
        """The end of the container's stderr, which explains a supervisor's crash."""
        self._frames = FrameReader(max_payload_bytes)
        self._header = b""
        self._source = self._remaining = 0
        self.take = self._frames.take

    def feed(self, data: bytes) -> None:
        position = 0
        while position < len(data):
            wanted = self._remaining or _DOCKER_HEADER.size - len(self._header)
            piece = data[position : position + wanted]
            position += len(piece)
            if self._remaining:
                self._remaining -= len(piece)
                if self._source == _DOCKER_STDOUT:
                    self._frames.feed(piece)
                else:
                    self.stderr = (self.stderr + piece)[-_KEPT_STDERR_BYTES:]
            elif len(piece) == wanted:
                self._source, self._remaining = _DOCKER_HEADER.unpack(self._header + piece)
                self._header = b""
            else:
                self._header += piece


class AttachStream:
    """Any thread may send or interrupt, and one at a time may receive. Failures are OSErrors."""

    def __init__(self, connection: socket.socket, release: Callable[[], None]) -> None:
        self._socket = connection
        self._release = release
        self._socket.settimeout(POLL_SECONDS)
        self._reader = AttachReader()
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    @property
    def stderr(self) -> str:
        return self._reader.stderr.decode(errors="replace").strip()

    def is_quiet(self) -> bool:
        """An idle sandbox sends nothing, unless it is exiting or has exited."""
        try:
            return self._reader.take() is None and not self._poll.poll(0)
        except FrameError:
            return False

    def send(self, kind: Kind, *pieces: bytes | memoryview, heading: bytes = b"") -> None:
        """Send a frame whose payload is the pieces. `heading` is a frame that must come just before it."""
        with self._sending:
            for piece in encode_pieces(kind, *pieces, heading=heading):
                self._write(piece, _SEND_SECONDS)

    def send_heartbeat(self) -> None:
        if self._sending.acquire(blocking=False):  # Whatever else is being sent serves as a heartbeat.
            with suppress(OSError):
                self._write(encode(Kind.HEARTBEAT), 0)
            self._sending.release()

    def receive(self, countdown: Countdown) -> Frame:
        while (frame := self._reader.take()) is None:
            if countdown.has_run_out():
                raise TimeoutError
            try:
                data = self._socket.recv(65536)
            except TimeoutError:
                continue
            if not data:
                raise ConnectionResetError("the stream has ended")
            self._reader.feed(data)
        return frame

    def interrupt(self) -> None:
        """Wake whoever is sending or receiving. The supervisor sees the end of its input, and exits."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        with self._sending:  # Or a send could land on whatever next gets the descriptor's number.
            self._release()

    def _write(self, data: bytes | memoryview, stall_seconds: float) -> None:
        unsent, stall = memoryview(data), Countdown(stall_seconds)
        while unsent:
            try:
                unsent, stall.seconds_left = unsent[self._socket.send(unsent) :], stall_seconds
            except TimeoutError:
                if stall.has_run_out():
                    raise
