"""Calls to put before the policy and the gate, and loopback servers for the gate to reach."""

import socket
import threading
from contextlib import contextmanager, suppress

from toolcell_proto.calls import Call
from toolcell_proto.spans import TraceContext
from toolcell_proto.tools import ToolsetSource, ToolSpec


def call_of(tenant="default", grants=(), **declared):
    return Call(
        id="call",
        tenant=tenant,
        toolset=ToolsetSource(name="tools.py", bundle="0" * 64),
        tool=ToolSpec(name="fetch", **declared),
        arguments="{}",
        grants=tuple(grants),
        trace=TraceContext.new(),
    )


class Server:
    """Runs `handle(connection)` on a thread for each connection."""

    def __init__(self, listener, handle):
        self.port = listener.getsockname()[1]
        self.connections = 0
        self._listener = listener
        self._handle = handle
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        with connection, suppress(OSError):
            self._handle(connection)


@contextmanager
def serving(handle):
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        try:
            yield Server(listener, handle)
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def echo(connection):
    while data := connection.recv(1 << 20):
        connection.sendall(data)


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    return head
