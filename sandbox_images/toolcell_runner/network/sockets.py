"""Sends the connections of Python's sockets through the relay's proxy.

With no privilege to redirect packets, the relay can listen only on loopback addresses, at ports
that it can foresee. This lets Python code reach any port, and hosts written as addresses, and it
makes a refusal an exception that names the missing grant.
"""

import errno
import os
import socket
from typing import Any

from toolcell_proto.hosts import Host
from toolcell_proto.wire.allowlist import (
    END_OF_HEAD,
    LOOPBACK_NAMES,
    MAX_HEAD_BYTES,
    PACKAGE_INDEX,
    PROXY_ADDRESS,
    Allowlist,
    Flag,
)
from toolcell_runner.network.proxy import AT_ONCE

_plain = socket.SocketType  # The built-in base class, since a subclass's own `send` may already be TLS.
_PROXY_BY_FAMILY = {
    socket.AF_INET: PROXY_ADDRESS,
    socket.AF_INET6: (f"::ffff:{PROXY_ADDRESS[0]}", PROXY_ADDRESS[1]),
}
_INDEX_URL = f"http://{PACKAGE_INDEX.name}/simple/"
_FOR_INSTALLERS = {
    "PIP_INDEX_URL": _INDEX_URL,
    "PIP_TRUSTED_HOST": PACKAGE_INDEX.name,  # Plain HTTP, which goes no further than the gate.
    "PIP_BREAK_SYSTEM_PACKAGES": "1",  # Debian refuses even the user site without it.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_NO_WARN_SCRIPT_LOCATION": "0",  # pip reads this one inverted.
    "PIP_PROGRESS_BAR": "off",
    "UV_DEFAULT_INDEX": _INDEX_URL,
    # A cache would be in /tmp, which counts as memory and is saved with a session.
    "PIP_NO_CACHE_DIR": "1",
    "UV_NO_CACHE": "1",
    # Longer than the gate waits for the index, so that the gate's reason arrives.
    "PIP_TIMEOUT": "120",
    "UV_HTTP_TIMEOUT": "120",
}


def use_proxy(allowlist: Allowlist) -> None:
    """Call it in the template, before any import."""
    url = "http://{}:{}".format(*PROXY_ADDRESS)
    os.environ.update(dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], url))
    # Loopback bypasses the proxy only if the relay listens there, on every granted port of the worker's.
    if not allowlist.ports_of("::1") and not any(None in allowlist.ports_of(name) for name in LOOPBACK_NAMES):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*LOOPBACK_NAMES, "0.0.0.0"])
    if allowlist.flags & (Flag.PACKAGES | Flag.CODE_TOOLS):
        os.environ.update(_FOR_INSTALLERS)
    plain_getaddrinfo = socket.getaddrinfo

    def connect(self: socket.socket, address: Any) -> None:
        is_tcp = self.family in _PROXY_BY_FAMILY and self.type == socket.SOCK_STREAM
        if is_tcp and (host := _outside_host(address, allowlist)):
            return _connect_through_proxy(self, host)
        try:
            return _plain.connect(self, address)
        except OSError as error:
            # Python tries ::1 last for localhost, and reports only that, where the sandbox has no IPv6.
            if is_tcp and error.errno == errno.EADDRNOTAVAIL and address[0] == "::1":
                raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED)) from None
            raise

    def connect_ex(self: socket.socket, address: Any) -> int:
        try:
            connect(self, address)
        except socket.gaierror:
            raise
        except OSError as error:
            return error.errno or errno.EAGAIN
        return 0

    def getaddrinfo(host: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return plain_getaddrinfo(host, *arguments, **options)
        except socket.gaierror as error:
            wanted = _parse(host)
            if error.errno == socket.EAI_NONAME and wanted and (refusal := allowlist.refusal(wanted)):
                error.strerror = refusal
            raise

    socket.socket.connect = connect  # type: ignore[assignment]
    socket.socket.connect_ex = connect_ex  # type: ignore[assignment]
    socket.getaddrinfo = getaddrinfo


def _parse(name: object) -> Host | None:
    try:
        return Host.parse(name.decode() if isinstance(name, bytes) else name if isinstance(name, str) else "")
    except ValueError:
        return None


def _outside_host(address: Any, allowlist: Allowlist) -> Host | None:
    """None for the sandbox's own loopback, and for nonsense, which the plain socket will report."""
    is_pair = isinstance(address, tuple) and len(address) > 1 and isinstance(address[1], int)
    host = _parse(address[0]) if is_pair and address[:2] != PROXY_ADDRESS else None
    if host is None:
        return None
    host = Host(host.name, address[1])
    # The name is kept as written, since the relay tries the sandbox's own servers first.
    return host if allowlist.destination(host) else None


def _connect_through_proxy(client: socket.socket, host: Host) -> None:
    timeout = client.gettimeout()
    request = f"CONNECT {host} HTTP/1.1".encode()
    if timeout == 0:  # A non-blocking socket waits for the relay, which is instant, but not for the server.
        request += b"\r\n" + AT_ONCE
        client.settimeout(None)
    try:
        _plain.connect(client, _PROXY_BY_FAMILY[client.family])
        _plain.sendall(client, request + END_OF_HEAD)
        # Peeked first, since the server's greeting may be right behind it.
        head = _plain.recv(client, MAX_HEAD_BYTES, socket.MSG_PEEK).partition(END_OF_HEAD)[0]
        _plain.recv(client, len(head + END_OF_HEAD))
    finally:
        client.settimeout(timeout)
    status, _, reason = head.partition(b"\r\n")[0].decode().removeprefix("HTTP/1.1 ").partition(" ")
    if status != "200":
        raise OSError(errno.EACCES if status == "403" else errno.ECONNREFUSED, reason)
