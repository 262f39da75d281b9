"""The hosts that a tool may connect to, and the loopback addresses through which it does."""

from enum import IntFlag, auto
from ipaddress import IPv4Network
from typing import NamedTuple

from toolcell_proto.hosts import Host

DNS_ADDRESS = ("127.0.0.1", 53)  # Also where a resolver looks when it has no configuration.
PROXY_ADDRESS = ("127.0.0.1", 1023)  # A port that a tool's own server is unlikely to want.
END_OF_HEAD = b"\r\n\r\n"
MAX_HEAD_BYTES = 64 * 1024  # Of the headers of a request to an HTTP proxy, or of its response.
NAMED_ADDRESSES = IPv4Network("127.64.0.0/18")
"""Each name that a tool looks up is given one of these."""

LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
PACKAGE_INDEX = Host("packages.toolcell.internal", 80)
"""No such host exists. The gate answers for it, from the operator's package index."""


def is_local(host: Host) -> bool:
    """Whether the host names the machine on which it is used."""
    if address := host.address:
        return (address.is_loopback or address.is_unspecified) and address not in NAMED_ADDRESSES
    return host.name == "localhost"


class Flag(IntFlag):
    ANY_HOST = auto()
    """Then `hosts` holds only the ports of the worker's loopback that the operator has opened."""
    PACKAGES = auto()
    """Opens `PACKAGE_INDEX`, which no network grant does."""
    CODE_TOOLS = auto()
    """The code is a model's. It declares no permissions, so a refusal asks only for the user's grant."""
    BUILD = auto()
    """The code is a package's own set-up, which no grant can give more."""


class Allowlist(NamedTuple):
    hosts: tuple[Host, ...] = ()
    flags: int = 0

    def refusal(self, wanted: Host) -> str | None:
        """None if the tool has declared the host. With no port, any port of the host will do."""
        ports, is_index = self.ports_of(wanted.name), wanted.name == PACKAGE_INDEX.name
        if ports if wanted.port is None else ports & {None, wanted.port}:
            return None
        if self.flags & Flag.ANY_HOST and not is_index:
            return None
        if self.flags & Flag.BUILD:
            return f"A build may reach only the operator's package index, and not {wanted}"
        if self.flags & Flag.CODE_TOOLS:
            target = wanted if wanted.name in LOOPBACK_NAMES else Host(wanted.name)
            action = "install packages" if is_index else f"connect to {target}"
            grant = "packages" if is_index else f"network:{target}"
            return (
                f"The code may not {action}. The user must grant that, with `--allow {grant}` "
                f"(beside other toolsets, `--allow code={grant}`), or allow=['{grant}'] in Python."
            )
        if is_index:
            return (
                "The tool may not install packages. It needs Permissions(packages=True), "
                "and the caller's grant: --allow packages"
            )
        return (
            f"The tool may not connect to {wanted}. It needs '{wanted}' in Permissions(network=[...]), "
            f"and the caller's grant: --allow network:{wanted}"
        )

    def ports_of(self, name: str) -> set[int | None]:
        """None among them stands for every port."""
        if name == PACKAGE_INDEX.name:
            return {PACKAGE_INDEX.port} if self.flags & Flag.PACKAGES else set()
        ports = {host.port for host in self.hosts if host.covers(Host(name, host.port))}
        return ports | {None} if self.flags & Flag.ANY_HOST and name not in LOOPBACK_NAMES else ports

    def destination(self, host: Host) -> Host | None:
        """What to ask the gate for. None if the host is the sandbox itself, and no port of the worker's."""
        if host.name in LOOPBACK_NAMES and host.port:
            return self.on_worker(host.port)
        return None if is_local(host) and not any(each.covers(host) for each in self.hosts) else host

    def on_worker(self, port: int) -> Host | None:
        """Where a connection to the sandbox's localhost goes, if the tool may use that port on the worker."""
        return next((Host(name, port) for name in LOOPBACK_NAMES if self.ports_of(name) & {None, port}), None)
