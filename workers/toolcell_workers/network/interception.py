"""Stands between a tool and a host that one of its secrets is bound to.

tool ── TLS, with the gate's `authority` ──▶ `exchange` ── TLS, verified ──▶ server
"""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from toolcell_proto.hosts import Host
from toolcell_proto.wire.tunnel import Stream
from toolcell_workers.network import authority
from toolcell_workers.network.exchange import Exchange
from toolcell_workers.network.local_server import local_server
from toolcell_workers.network.peer import Peer
from toolcell_workers.network.rewriting import HttpRefusal, Rewriter
from toolcell_workers.secrets import BoundSecret

_HANDSHAKE_SECONDS = 10
_FLUSH_SECONDS = 2
_TLS_HANDSHAKE = b"\x16"
_REQUEST_LINE = re.compile(rb"(?!SSH-)[A-Z-]+(\Z| [^\n]*(\Z| HTTP/))")  # Or as much of one as has come.


async def intercept(
    stream: Stream,
    server: socket.socket,
    host: Host,
    secrets: Sequence[BoundSecret],
    note: Callable[[str], None],
    *,
    is_private: bool,
) -> None:
    """Carry the stream to the server. Unless the tool opens with TLS or HTTP, it is left as it is."""
    await _wait_for_either(stream, server)
    opening = bytes(stream.inbox[:4096])
    is_encrypted = opening.startswith(_TLS_HANDSHAKE)
    if not is_encrypted and not _REQUEST_LINE.match(opening):
        return await stream.carry(server)

    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    rewriter = Rewriter(host, secrets, note, is_encrypted=is_encrypted, is_private=is_private)
    all_sent = asyncio.Event()

    async def serve(to_tool: socket.socket) -> None:
        tool, upstream = Peer(to_tool), Peer(server)
        exchange = Exchange(tool, upstream, rewriter, note)
        with suppress(OSError):
            try:
                if is_encrypted:
                    await _start_tls(tool, upstream, host, rewriter)
                await exchange.run(all_sent.set)
                if exchange.has_tool_left and not exchange.has_begun:
                    note(_explain_leaving(rewriter))
            except HttpRefusal as refusal:
                await exchange.refuse(refusal)
            all_sent.set()
            await tool.end()
            # Closing on a client that is still uploading would lose it the reply.
            while await asyncio.get_running_loop().sock_recv(to_tool, 64 * 1024):
                await asyncio.sleep(0)
        all_sent.set()

    async with local_server(serve) as connection:
        await stream.carry(connection)
        connection.close()
        with suppress(TimeoutError):  # The end of a request may still be on its way through.
            await asyncio.wait_for(all_sent.wait(), _FLUSH_SECONDS)
    return None


async def _wait_for_either(stream: Stream, server: socket.socket) -> None:
    """In some protocols, such as SMTP, the server speaks first."""
    loop = asyncio.get_running_loop()
    loop.add_reader(server, stream.arrived.set)
    try:
        await stream.arrived.wait()
    finally:
        loop.remove_reader(server)


async def _start_tls(tool: Peer, server: Peer, host: Host, rewriter: Rewriter) -> None:
    try:
        await tool.start_tls(authority.context_for(host.name))
    except OSError:
        raise HttpRefusal(502, _explain_leaving(rewriter)) from None
    if asked := getattr(tool.tls, "asked_name", None):
        rewriter.check_name(asked.encode(), host.port)
    try:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            await server.start_tls(_verifying_context(), host.name)
    except ssl.SSLCertVerificationError as error:
        raise HttpRefusal(
            502,
            f"The worker does not trust the certificate of {host}: {error.verify_message.rstrip('.')}. "
            "For a private authority, the operator can set SSL_CERT_FILE",
        ) from None
    except OSError:
        raise HttpRefusal(502, f"Cannot reach {host}: the TLS handshake failed") from None


def _explain_leaving(rewriter: Rewriter) -> str:
    return (
        f"A client hung up before making a request. The gate answers for {rewriter.subject}, so a client "
        "must trust the authorities in $SSL_CERT_FILE, pin no certificate, and speak HTTP/1.1 (gRPC cannot)"
    )


@cache
def _verifying_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context
