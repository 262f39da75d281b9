"""Gives each name that a tool looks up a loopback address, and listens there on the name's ports."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address

from toolcell_proto.hosts import Host
from toolcell_proto.wire.allowlist import LOOPBACK_NAMES, NAMED_ADDRESSES, Allowlist
from toolcell_proto.wire.tunnel import MAX_CONNECTIONS

# Where to listen for a host that has no port in its grant: web, mail, databases and brokers.
USUAL_PORTS = (22, 80, 443, 465, 587, 993, 1433, 1521, 3306, 5432, 5671, 5672, 6379, 8080, 8443, 9092, 27017)
_MAX_LISTENERS = 400  # Past this the oldest are closed, until their names are looked up again.
_MAX_NAMES = NAMED_ADDRESSES.num_addresses - 1


class Listener:
    """Hands over each connection that arrives at one address."""

    def __init__(self, place: tuple[str, int], on_client: Callable[[socket.socket], None]) -> None:
        self._socket = socket.create_server(place, backlog=2 * MAX_CONNECTIONS)
        self._socket.setblocking(False)
        self._on_client = on_client
        asyncio.get_running_loop().add_reader(self._socket, self.accept_waiting)

    def accept_waiting(self) -> None:
        with suppress(OSError):
            for _ in range(2 * MAX_CONNECTIONS + 1):
                client, _address = self._socket.accept()
                client.setblocking(False)
                self._on_client(client)

    def close(self) -> None:
        self.accept_waiting()
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()


class Resolver:
    """Each call gets a new one, but a session keeps one for life, so the least recently used names go."""

    def __init__(self, allowlist: Allowlist, on_client: Callable[[socket.socket, Host], None]) -> None:
        self._allowlist = allowlist
        self._on_client = on_client
        self._addresses: dict[str, IPv4Address] = {}
        self._names: dict[str, str] = {}
        self._listeners: dict[tuple[str, int], Listener] = {}
        for port in self._ports_of(*LOOPBACK_NAMES):
            if host := allowlist.on_worker(port):
                self._listen(("127.0.0.1", port), host)
        # Listeners for the worker's ports are never evicted, since no lookup would bring them back.
        self._worker_listeners, self._listeners = self._listeners, {}

    def address_of(self, name: str) -> IPv4Address:
        address = self._addresses.pop(name) if name in self._addresses else self._free_address()
        self._addresses[name], self._names[str(address)] = address, name
        for port in self._ports_of(name):
            self._listen((str(address), port), Host(name, port))
        return address

    def reverse_lookup(self, host: Host) -> Host:
        """The host itself, or the name that was given its address."""
        return host._replace(name=self._names.get(host.name, host.name))

    def forwards_to_worker(self, host: Host) -> bool:
        """Whether what listens on this port of the sandbox's loopback is the relay itself."""
        return ("127.0.0.1", host.port) in self._worker_listeners

    def close(self) -> None:
        for listeners in (self._worker_listeners, self._listeners):
            while listeners:
                listeners.popitem()[1].close()

    def _free_address(self) -> IPv4Address:
        if len(self._addresses) < _MAX_NAMES:
            return NAMED_ADDRESSES[len(self._addresses) + 1]
        address = self._addresses.pop(next(iter(self._addresses)))
        for place in [place for place in self._listeners if place[0] == str(address)]:
            self._listeners.pop(place).close()
        return address

    def _ports_of(self, *names: str) -> set[int]:
        ports = {port for name in names for port in self._allowlist.ports_of(name)}
        return {port for port in ports if port}.union(USUAL_PORTS if None in ports else ())

    def _listen(self, place: tuple[str, int], host: Host) -> None:
        if place in self._listeners:
            self._listeners[place] = self._listeners.pop(place)  # It is now the last to go.
        else:
            with suppress(OSError):  # The tool has a server of its own there.
                self._listeners[place] = Listener(place, lambda client: self._on_client(client, host))
        if len(self._listeners) > _MAX_LISTENERS:
            self._listeners.pop(next(iter(self._listeners))).close()
