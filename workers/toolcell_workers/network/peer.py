"""One side of a connection that the gate reads: the tool's, or the server's."""

import asyncio
import socket
import ssl
from contextlib import suppress

_READ_BYTES = 128 * 1024


class Peer:
    """A socket, with TLS once that is started. One task may read while another writes."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls: ssl.SSLObject | None = None

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """As the client of `server_name`, or else as a server."""
        self.tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        while True:
            try:
                self.tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()

    async def read(self) -> bytes:
        """Empty at the end."""
        if not self.tls:
            return await self._loop.sock_recv(self._socket, _READ_BYTES)
        while True:
            try:
                return self.tls.read(_READ_BYTES)
            except ssl.SSLWantReadError:
                await self._fill()
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):  # Many peers just hang up.
                return b""

    async def write(self, data: bytes) -> None:
        if not self.tls:
            return await self._loop.sock_sendall(self._socket, data)
        self.tls.write(data)
        return await self._flush()

    async def end(self) -> None:
        """Say that nothing more will be written."""
        with suppress(OSError):
            if self.tls:
                unread = self._incoming.read()  # `unwrap` would take it for a breach of the protocol.
                with suppress(ssl.SSLWantReadError):
                    self.tls.unwrap()
                self._incoming.write(unread)
                await self._flush()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def _fill(self) -> None:
        if data := await self._loop.sock_recv(self._socket, _READ_BYTES):
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        await self._loop.sock_sendall(self._socket, self._outgoing.read())
