"""The template's and the child's blocking sockets to the supervisor, and requests to the worker."""

import itertools
import os
import socket
import threading
from queue import SimpleQueue
from typing import ClassVar

from toolcell_proto.limits import MAX_RESULT_BYTES, MB
from toolcell_proto.wire.frames import HEADER, Kind, Piece, encode
from toolcell_proto.wire.messages import MAX_PENDING_REQUESTS, Reply, Request, pack_message, unpack_message

_NO_CALL = "Only the tool's own process can make a request, and only while its call is running."


class RequestError(Exception):
    """The worker did not serve a request."""


def ask(service: str, body: bytes) -> bytes:
    """Ask one of the worker's services for something, and wait for the reply. Any thread may."""
    if not Channel.current:
        raise RequestError(_NO_CALL)
    return Channel.current.ask(service, body)


def receive(connection: socket.socket, start: bytes = b"") -> tuple[int, bytes]:
    """The next frame's kind and payload. `start` is as much of its header as has been read."""
    kind, size = HEADER.unpack(start + _read_exactly(connection, HEADER.size - len(start)))
    return kind, _read_exactly(connection, size)


def _read_exactly(connection: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        parts.append(connection.recv(size, socket.MSG_WAITALL))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)


class Channel:
    """The child's socket. The main thread reads it, until the first request starts a thread to do that."""

    current: ClassVar["Channel | None"] = None
    """Set while a call is running."""
    _ids = itertools.count()
    _slots = threading.Semaphore(MAX_PENDING_REQUESTS)

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._pid = os.getpid()
        self._sending = threading.Lock()
        self._calls: SimpleQueue[bytes] | None = None
        self._pending: dict[int, SimpleQueue[Reply]] = {}

    def is_forked(self) -> bool:
        """Whether this is a process that the tool has forked, which must leave the socket alone."""
        return os.getpid() != self._pid

    def expect_replies(self) -> None:
        if not self._calls:
            calls: SimpleQueue[bytes] = SimpleQueue()
            threading.Thread(target=self._dispatch, args=[calls], daemon=True).start()
            self._calls = calls

    def receive_call(self) -> bytes:
        payload = self._calls.get() if self._calls else receive(self._socket)[1]
        Channel.current = self
        return payload

    def send_answer(self, pieces: list[Piece]) -> None:
        with self._sending:
            Channel.current = None
            for piece in pieces:
                self._socket.sendall(piece)
            unanswered, self._pending = self._pending, {}
            for id, replies in unanswered.copy().items():
                replies.put(Reply(id, _NO_CALL))

    def ask(self, service: str, body: bytes) -> bytes:
        request = Request(next(self._ids), service[:200], body)
        if len(payload := pack_message(request)) > MAX_RESULT_BYTES:
            raise RequestError(f"A request may be at most {MAX_RESULT_BYTES // MB} MB.")
        if self.is_forked():
            raise RequestError(_NO_CALL)
        replies: SimpleQueue[Reply] = SimpleQueue()
        with self._slots:
            with self._sending:
                if not Channel.current:
                    raise RequestError(_NO_CALL)
                self.expect_replies()
                self._pending[request.id] = replies
                self._socket.sendall(encode(Kind.REQUEST, payload))
            reply = replies.get()
        if reply.refusal:
            raise RequestError(reply.refusal)
        return reply.body

    def _dispatch(self, calls: SimpleQueue[bytes]) -> None:
        while True:
            kind, payload = receive(self._socket)
            if kind == Kind.CALL:
                calls.put(payload)
            elif replies := self._pending.pop((reply := Reply(*unpack_message(payload))).id, None):
                replies.put(reply)
