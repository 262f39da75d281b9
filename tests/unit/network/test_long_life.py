"""A session's relay is never closed, so nothing in it may run out."""

import asyncio
import socket

from tests.support.components import free_port
from toolcell_proto.hosts import Host
from toolcell_proto.wire import tunnel
from toolcell_proto.wire.allowlist import Allowlist
from toolcell_runner.network import resolver


def test_the_least_recently_used_name_gives_up_its_address_and_the_workers_ports_stay(monkeypatch):
    monkeypatch.setattr(resolver, "_MAX_NAMES", 2)
    monkeypatch.setattr(resolver, "_MAX_LISTENERS", 2)
    port = free_port()

    async def look_up():
        arrivals = asyncio.Queue()
        allowlist = Allowlist((Host("*.test", port), Host("localhost", port)))
        names = resolver.Resolver(allowlist, lambda client, host: (client.close(), arrivals.put_nowait(host)))
        a, b, _, c = (str(names.address_of(f"{name}.test")) for name in "abac")
        assert c == b != a
        for address, name in [(a, "a.test"), (c, "c.test"), ("127.0.0.1", "localhost")]:
            with socket.create_connection((address, port)):
                assert (await arrivals.get()).name == name
        names.close()

    asyncio.run(asyncio.wait_for(look_up(), 30))


def test_a_closed_clients_connection_ends_though_the_server_never_hangs_up(monkeypatch):
    monkeypatch.setattr(tunnel, "_PROBE_SECONDS", 1)
    sent = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_LINGER2, 1)  # The kernel forgets it in 1 s.
        with listener.accept()[0] as connection:
            connection.setblocking(False)
            asyncio.run(asyncio.wait_for(tunnel.Stream(1, sent.append).carry(connection), 30))
    assert [tunnel.unpack(payload)[0] for payload in sent] == [tunnel.Op.END, tunnel.Op.RESET]
