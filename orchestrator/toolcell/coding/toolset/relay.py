"""Takes the requests of `calls.py` to the worker."""

import socket
import threading
from contextlib import suppress

from toolcell_proto.limits import MAX_ARGUMENTS_BYTES, MB
from toolcell_proto.wire.messages import CALL_SERVICE
from toolcell_runner.template.channel import Channel, RequestError, ask

_FAILURE = b'{"error": {"kind": "%b", "message": "%b"}}'
_TOO_LARGE = b"The arguments are over %d MB. Pass large data as files." % (MAX_ARGUMENTS_BYTES // MB)
_NO_CELL = (
    b"Tools can be called only while a cell runs, and from its own process. Use threads, not processes."
)
_HEADER_BYTES = 64


def send(request: bytes) -> bytes:
    if len(request) + _HEADER_BYTES > MAX_ARGUMENTS_BYTES:
        return _FAILURE % (b"invalid_arguments", _TOO_LARGE)
    if not (channel := Channel.current) or channel.is_forked():
        return _FAILURE % (b"denied", _NO_CELL)
    try:
        return ask(CALL_SERVICE, request)
    except RequestError as error:
        raise ConnectionError(error) from None


def relay(listener: socket.socket) -> None:
    """Serve a clean script, which is a process of its own. Each connection brings one request."""

    def serve(connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb") as incoming:
            connection.sendall(send(incoming.read()))

    def accept() -> None:
        while True:
            threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener
