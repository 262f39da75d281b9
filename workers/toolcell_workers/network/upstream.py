"""The operator's own proxy, from the worker's standard variables."""

import asyncio
import base64
import socket
import urllib.request
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from toolcell_proto.hosts import Host
from toolcell_proto.wire.allowlist import END_OF_HEAD, MAX_HEAD_BYTES


class Upstream(NamedTuple):
    name: str
    port: int
    headers: str
    """For each CONNECT: the login, if there is one."""


def upstream_for(host: Host) -> Upstream | None:
    """Raises OSError for a proxy that cannot be used. Its message never holds the proxy's password."""
    proxies = urllib.request.getproxies_environment()
    url = (host.port == 80 and proxies.get("http")) or proxies.get("https") or proxies.get("all")
    if not url or urllib.request.proxy_bypass_environment(str(host), proxies):  # type: ignore[attr-defined]
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or 80
    except ValueError:
        parts = None
    if not parts or parts.scheme != "http" or not parts.hostname:
        raise OSError("the worker's proxy variables must hold a URL such as http://proxy.example.com:3128")
    login = base64.b64encode(f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode())
    headers = f"\r\nProxy-Authorization: Basic {login.decode()}" if parts.username else ""
    return Upstream(parts.hostname, port, headers)


async def ask_for_tunnel(connection: socket.socket, upstream: Upstream, target: Host) -> None:
    """Always CONNECT: a proxy that read the tool's own requests could be sent to any host."""
    loop = asyncio.get_running_loop()
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}{upstream.headers}"
    await loop.sock_sendall(connection, request.encode() + END_OF_HEAD)
    head = b""
    # A byte at a time, since the server's greeting may be right behind it.
    while not head.endswith(END_OF_HEAD) and len(head) < MAX_HEAD_BYTES:
        if not (byte := await loop.sock_recv(connection, 1)):
            raise OSError("the operator's proxy hung up")
        head += byte
    status = head.partition(b" ")[2][:3]
    if not status.startswith(b"2") or not head.endswith(END_OF_HEAD):
        raise OSError(f"the operator's proxy answered {status.decode('ascii', 'replace')}")
