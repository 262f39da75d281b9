"""Passes HTTP/1.1 between a tool and a bound host, streaming both ways at once."""

import asyncio
import zlib
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11

from toolcell_proto.limits import MB
from toolcell_proto.wire.allowlist import MAX_HEAD_BYTES
from toolcell_workers.network.peer import Peer
from toolcell_workers.network.rewriting import HttpRefusal, Rewriter

_MAX_COUNTED_BYTES = 1 * MB  # A reply up to this size is gathered, so that it keeps a Content-Length.
_BOTH_DONE = {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}


class _Side:
    def __init__(self, peer: Peer, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.peer = peer
        self.http = h11.Connection(role, MAX_HEAD_BYTES)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await asyncio.sleep(0)  # A peer that always has data would starve the others.
            self.http.receive_data(await self.peer.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self.peer.write(data)


class Exchange:
    """All the requests and replies of one connection."""

    def __init__(self, tool: Peer, server: Peer, rewriter: Rewriter, note: Callable[[str], None]) -> None:
        self._tool, self._server = _Side(tool, h11.SERVER), _Side(server, h11.CLIENT)
        self._rewriter, self._note = rewriter, note
        self._method = b""
        self._is_reply_due = False
        self._next_may_begin = asyncio.Event()

    @property
    def has_begun(self) -> bool:
        return bool(self._method)

    @property
    def has_tool_left(self) -> bool:
        return self._tool.http.trailing_data[1]

    async def run(self, on_all_sent: Callable[[], None]) -> None:
        """Raises HttpRefusal. `on_all_sent` is called if the tool stops sending while a reply is due."""
        requests, replies = pumps = [
            asyncio.create_task(pump) for pump in (self._pass_requests(), self._pass_replies())
        ]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            if requests.done():
                requests.result()
                if not self._is_reply_due:
                    return
                await self._server.peer.end()
                on_all_sent()
            await replies
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)

    async def refuse(self, refusal: HttpRefusal) -> None:
        """If a reply has begun, the tool sees only that it is cut short."""
        self._note(str(refusal))
        with suppress(h11.ProtocolError):
            if self._tool.http.their_state is h11.IDLE:
                await self._tool.receive()
            body, status = f"{refusal}\n".encode(), HTTPStatus(refusal.status)
            headers = {"Content-Type": "text/plain", "Content-Length": str(len(body)), "Connection": "close"}
            await self._tool.send(
                h11.Response(status_code=status.value, reason=status.phrase, headers=list(headers.items()))
            )
            await self._tool.send(h11.Data(body))

    async def _pass_requests(self) -> None:
        try:
            while not isinstance(event := await self._tool.receive(), h11.ConnectionClosed):
                if not isinstance(event, h11.Event):  # The tool has sent its next request ahead.
                    self._next_may_begin.clear()
                    await self._next_may_begin.wait()
                    continue
                if isinstance(event, h11.Request):
                    if self._rewriter.must_close:  # The last reply began too early to say so.
                        return
                    self._method, self._is_reply_due = event.method, True
                    event = self._rewriter.request(event)
                elif isinstance(event, h11.Data):
                    self._rewriter.watch_body(event.data)
                with suppress(OSError):  # A server may answer and hang up in mid-upload.
                    await self._server.send(event)
                self._begin_next_if_done()
        except h11.ProtocolError:
            if not self.has_tool_left:
                raise HttpRefusal(
                    400,
                    f"What was sent to {self._rewriter.subject}, is not HTTP/1.1. "
                    "If that port has another protocol, the operator can bind the secret to HOST:PORT",
                ) from None

    async def _pass_replies(self) -> None:
        try:
            while True:
                event = await self._server.receive()
                if not self._is_reply_due:  # The server has closed an idle connection.
                    return
                if isinstance(event, h11.InformationalResponse):
                    if self._tool.http.their_http_version == b"1.1":
                        headers = self._rewriter.clean(event.headers.raw_items())
                        await self._tool.send(type(event)(status_code=event.status_code, headers=headers))
                    continue
                if not isinstance(event, h11.Response):
                    return
                await self._pass_reply(event)
                self._is_reply_due = False
                if h11.MUST_CLOSE in (self._tool.http.our_state, self._server.http.their_state):
                    return
                self._begin_next_if_done()
        except (h11.ProtocolError, zlib.error):  # Their messages quote the reply.
            has_hung_up = self._server.http.trailing_data == (b"", True)
            if has_hung_up and self._tool.http.our_state is h11.SEND_RESPONSE:
                return  # The tool sees the same, and clients then try again.
            if self._is_reply_due:
                raise HttpRefusal(502, f"A broken reply came from {self._rewriter.subject}") from None

    async def _pass_reply(self, reply: h11.Response) -> None:
        has_body = self._method != b"HEAD" and reply.status_code not in (204, 304)
        headers, body = self._rewriter.reply(reply, has_body=has_body)
        fields = dict(reply.headers)
        is_chunked, length = b"transfer-encoding" in fields, fields.get(b"content-length")
        ends_by_closing = has_body and not is_chunked and not length
        if ends_by_closing or reply.http_version < b"1.1" or self._rewriter.must_close:
            headers = [header for header in headers if header[0].lower() != b"connection"]
            headers.append((b"Connection", b"close"))

        def head(*more: tuple[bytes, bytes]) -> h11.Response:
            reason = self._rewriter.echoes.remove(reply.reason)
            return h11.Response(status_code=reply.status_code, reason=reason, headers=[*headers, *more])

        is_small = length and not is_chunked and int(length) <= _MAX_COUNTED_BYTES
        if has_body and is_small and b"content-encoding" not in fields:
            whole = bytearray()
            while isinstance(event := await self._server.receive(), h11.Data):
                whole += event.data
            clean = self._rewriter.echoes.remove(bytes(whole))
            counted = head((b"Content-Length", b"%d" % len(clean)))
            return await self._tool.send(counted, h11.Data(clean), h11.EndOfMessage())

        await self._tool.send(head())
        while isinstance(event := await self._server.receive(), h11.Data):
            for piece in body.add(bytes(event.data)):
                await self._send_piece(piece)
        await self._send_piece(body.finish())
        assert isinstance(event, h11.EndOfMessage)
        trailers = event.headers.raw_items() if self._tool.http.their_http_version == b"1.1" else []
        return await self._tool.send(h11.EndOfMessage(headers=self._rewriter.clean(trailers)))

    async def _send_piece(self, piece: bytes) -> None:
        if piece:  # An empty chunk would end the body.
            await self._tool.send(h11.Data(piece))

    def _begin_next_if_done(self) -> None:
        if not self._is_reply_due and self._tool.http.states == self._server.http.states == _BOTH_DONE:
            self._tool.http.start_next_cycle()
            self._server.http.start_next_cycle()
            self._next_may_begin.set()
