"""Takes a tool's connections on the sandbox's loopback and passes them to the worker's gate.

It lives in the supervisor, on one thread of its own. It keeps nothing from one call to the next.
"""

import asyncio
import itertools
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address

from toolcell_proto.hosts import Host
from toolcell_proto.wire.allowlist import (
    DNS_ADDRESS,
    END_OF_HEAD,
    MAX_HEAD_BYTES,
    PROXY_ADDRESS,
    Allowlist,
    is_local,
)
from toolcell_proto.wire.tunnel import FLUSH_BYTES, MAX_CONNECTIONS, RESET_ON_CLOSE, Op, Stream, pack, unpack
from toolcell_runner.network import dns, proxy
from toolcell_runner.network.resolver import Listener, Resolver

_MAX_CLIENTS = 4 * MAX_CONNECTIONS  # The gate refuses, with a reason, well before this.
_FLUSH_SECONDS = 1
_CLOSED = "403 The network is closed while a tool file is imported. Connect inside the tool's function."


class Relay:
    def __init__(self, allowlist: Allowlist, send: Callable[[bytes], None]) -> None:
        self._allowlist = allowlist
        self._send = send
        self._resolver: Resolver | None = None  # There is one only during a call.
        self._ids = itertools.count(1)  # Never reused, so a late message finds no stream of a later call.
        self._streams: dict[int, Stream] = {}
        self._clients: dict[asyncio.Task[None], socket.socket] = {}
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._start())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def open(self) -> None:
        """Let connections through, since the tool file has been executed and a call begins."""
        asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()

    def receive(self, payload: bytes) -> None:
        self._loop.call_soon_threadsafe(self._deliver, *unpack(payload))

    def close(self, *, hang_up: bool = False) -> None:
        """The call's processes are dead. Forward what they had written, and send nothing after that.

        `hang_up` is for processes that are only stopped, whose connections would never end by themselves.
        """
        asyncio.run_coroutine_threadsafe(self._close(hang_up), self._loop).result()

    def close_if_idle(self) -> bool:
        """Close without waiting for the call's processes to die. False if they still have a connection."""
        return asyncio.run_coroutine_threadsafe(self._close_if_idle(), self._loop).result()

    async def _start(self) -> None:
        self._proxy = Listener(PROXY_ADDRESS, self._take_proxy_client)
        self._dns = socket.socket(type=socket.SOCK_DGRAM)
        self._dns.bind(DNS_ADDRESS)
        self._dns.setblocking(False)
        self._loop.add_reader(self._dns, self._answer_query)

    async def _open(self) -> None:
        await self._drop_clients()
        self._resolver = Resolver(self._allowlist, self._take_direct_client)

    async def _close_if_idle(self) -> bool:
        self._proxy.accept_waiting()
        if self._resolver:
            self._resolver.close()
        if self._clients:
            return False
        self._resolver = None
        return True

    async def _close(self, hang_up: bool) -> None:
        if self._resolver:
            self._resolver.close()
            self._resolver = None
        for client in self._clients.values() if hang_up else ():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RD)
        streams = list(self._streams.values())
        for stream in streams:
            stream.add_credit(FLUSH_BYTES // len(streams))
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                for stream in streams:
                    await stream.sent_all.wait()
        await self._drop_clients()
        self._streams.clear()

    async def _drop_clients(self) -> None:
        self._proxy.accept_waiting()
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    def _deliver(self, op: Op, stream_id: int, data: bytes) -> None:
        if stream := self._streams.get(stream_id):
            stream.deliver(op, data)

    def _answer_query(self) -> None:
        with suppress(OSError):
            query, client = self._dns.recvfrom(512)
            if response := dns.answer(query, self._look_up):
                self._dns.sendto(response, client)

    def _look_up(self, name: str) -> IPv4Address | None:
        with suppress(ValueError):
            host = Host(Host.parse(name).name)
            is_reverse = host.name.endswith(".arpa")  # Servers look up their own address, and need no grant.
            if self._resolver and not is_reverse and not self._block(host):
                return self._resolver.address_of(host.name)
        return None

    def _block(self, host: Host) -> str | None:
        if refusal := self._allowlist.refusal(host):
            self._send(pack(Op.BLOCKED, 0, str(host).encode()))
        return refusal

    def _take_direct_client(self, client: socket.socket, host: Host) -> None:
        self._serve(client, lambda: self._carry(self._open_stream(host), client))

    def _take_proxy_client(self, client: socket.socket) -> None:
        self._serve(client, lambda: self._act_as_proxy(client))

    def _serve(self, client: socket.socket, begin: Callable[[], Coroutine[None, None, None]]) -> None:
        if len(self._clients) >= _MAX_CLIENTS:
            client.close()
            return
        task = self._loop.create_task(begin())
        self._clients[task] = client
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._clients.pop(task).close()
        with suppress(asyncio.CancelledError, OSError):  # The call ended, or the client hung up.
            task.result()

    def _open_stream(self, host: Host) -> Stream:
        stream = Stream(next(self._ids), self._send)
        self._streams[stream.id] = stream
        stream.send(Op.OPEN, str(host).encode())
        return stream

    async def _carry(self, stream: Stream, client: socket.socket) -> None:
        try:
            await stream.carry(client)
        finally:
            del self._streams[stream.id]

    async def _act_as_proxy(self, client: socket.socket) -> None:
        received = b""
        while END_OF_HEAD not in received:
            if not (more := await self._loop.sock_recv(client, MAX_HEAD_BYTES - len(received))):
                return None
            received += more
        head, _, body = received.partition(END_OF_HEAD)
        try:
            request = proxy.parse_request(head)
        except ValueError as error:
            return await self._refuse(client, f"400 {error}")
        if not self._resolver:
            return await self._refuse(client, _CLOSED)
        wanted = self._resolver.reverse_lookup(request.host)
        may_be_own = is_local(wanted) and not self._resolver.forwards_to_worker(wanted)
        if may_be_own and (server := await _connect_locally(wanted)):
            with server:
                near, far = _pair_of_streams()
                await asyncio.gather(self._pass_on(request, body, near, client), far.carry(server))
            return None
        if not (host := self._allowlist.destination(wanted)):
            if request.head:  # Any response would look like the server's own, and like success to curl.
                return client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            return await self._refuse(client, "502 Connection refused")
        if refusal := self._block(host):
            return await self._refuse(client, f"403 {refusal}")

        stream = self._open_stream(host)
        try:
            if not request.at_once and (refusal := await stream.refusal()):
                return await self._refuse(client, refusal)
            return await self._pass_on(request, body, stream, client)
        finally:
            del self._streams[stream.id]

    async def _pass_on(
        self, request: proxy.ProxyRequest, body: bytes, stream: Stream, client: socket.socket
    ) -> None:
        if request.head:
            return await stream.carry(client, request.head + body, proxy.ResponseEditor())
        with suppress(OSError):  # `carry` tells the other end.
            await self._loop.sock_sendall(client, proxy.ESTABLISHED)
        return await stream.carry(client, body)

    async def _refuse(self, client: socket.socket, status_and_reason: str) -> None:
        await self._loop.sock_sendall(client, proxy.error_response(status_and_reason))
        client.shutdown(socket.SHUT_WR)
        while await self._loop.sock_recv(client, MAX_HEAD_BYTES):
            pass  # Closing on a client that is still uploading would lose it the response.


async def _connect_locally(host: Host) -> socket.socket | None:
    """A connection to a server in the sandbox, if one listens there."""
    for name in ("127.0.0.1", "::1") if host.name == "localhost" else (host.name,):
        with suppress(OSError), ExitStack() as on_failure:
            server = on_failure.enter_context(
                socket.socket(socket.AF_INET6 if ":" in name else socket.AF_INET)
            )
            server.setblocking(False)
            await asyncio.get_running_loop().sock_connect(server, (name, host.port))
            on_failure.pop_all()
            return server
    return None


def _pair_of_streams() -> tuple[Stream, Stream]:
    """Two ends that are joined to each other, with no gate between them."""

    def deliver(payload: bytes) -> None:
        op, sender, data = unpack(payload)
        ends[1 - sender].deliver(op, data)

    ends = Stream(0, deliver), Stream(1, deliver)
    return ends
