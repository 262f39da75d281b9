"""Decides and carries the connections of one call, or of one session.

All that the relay says is untrusted. The gate's thread starts with the relay's first message, so a
call that connects to nothing costs nothing, and it has ended when `close` returns.
"""

import asyncio
import logging
import socket
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING, Protocol

from toolcell_proto.calls import CallResult
from toolcell_proto.hosts import Host
from toolcell_proto.spans import Attributes, SpanName
from toolcell_proto.wire.allowlist import PACKAGE_INDEX, Allowlist
from toolcell_proto.wire.frames import FrameError
from toolcell_proto.wire.tunnel import FLUSH_BYTES, MAX_CONNECTIONS, WINDOW_BYTES, Op, Stream, unpack
from toolcell_runtime.settings import Settings
from toolcell_workers.attempt import SpanTimer
from toolcell_workers.network.addresses import is_public
from toolcell_workers.network.dialer import Dialer, RefusedError, describe_failure
from toolcell_workers.network.interfaces import is_own
from toolcell_workers.network.local_server import local_server
from toolcell_workers.secrets import BoundSecret

if TYPE_CHECKING:
    from toolcell_workers.network.packages import PackageProxy

logger = logging.getLogger(__name__)

MAX_SPANS = 1000
_MAX_NOTES = 5
_MAX_HELD_BYTES = MAX_CONNECTIONS * WINDOW_BYTES + FLUSH_BYTES
_MESSAGE_COST_BYTES = 256  # What a queued message takes beyond its payload.
_FLUSH_SECONDS = 2
_CATCH_UP_SECONDS = 1


class GateOwner(Protocol):
    """A call's attempt, or a session. The gate uses it from the gate's own thread."""

    @property
    def stopped(self) -> bool: ...

    def begin_effect(self) -> bool:
        """Whether connections may open. A yes holds until the notes are next taken."""

    def span(self, name: str, attributes: Attributes) -> SpanTimer: ...


class Gate:
    def __init__(
        self,
        allowlist: Allowlist,
        owner: GateOwner,
        settings: Settings,
        send: Callable[[bytes], None],
        secrets: Sequence[BoundSecret] = (),
        may_carry: Callable[[], bool] = lambda: True,
        npm_registry: str | None = None,
    ) -> None:
        """`may_carry` is asked about each message from the sandbox. While it blocks, nothing leaves.

        With `npm_registry`, the gate serves npm packages and not Python's. The operator's own registry wins.
        """
        self._npm_registry = npm_registry
        self._may_carry = may_carry
        self._allowlist = allowlist
        self._dialer = Dialer(settings, self._begin_effect)
        self._owner = owner
        self._secrets = secrets
        self._intercepted: set[Stream] = set()
        self._packages: PackageProxy | None = None
        self._send_to_relay = send
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # For starting and closing, and for the notes.
        self._closed = False
        self._streams: dict[int, tuple[Stream, asyncio.Task[None]]] = {}
        self._notes: dict[str, str] = {}  # By subject, so that a host gets one note.
        self._blocked: set[Host] = set()
        self._span_count = 0
        self._effect_begun = False
        # The reader's thread writes the first counter and the gate's the second, so neither needs a lock.
        self._queued_bytes = 0
        self._handled_bytes = 0
        self._overrun = False

    def receive(self, payload: bytes) -> None:
        """Never blocks. Raises FrameError if the relay has broken the protocol."""
        op, stream_id, data = unpack(payload)
        with self._lock:
            if self._closed:
                return
            self._queued_bytes += len(data) + _MESSAGE_COST_BYTES
            if self._overrun or self._queued_bytes - self._handled_bytes > 2 * _MAX_HELD_BYTES:
                raise FrameError("more network data than was allowed")
            if not self._loop:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name="gate", daemon=True)
                self._thread.start()
            self._loop.call_soon_threadsafe(self._handle, op, stream_id, data)

    def close(self) -> None:
        """Deliver what the tool had sent, then end every connection."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if self._loop and self._thread and not was_closed:
            asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def take_notes(self) -> tuple[str, ...]:
        """What has gone wrong since the notes were last taken. The limits on notes and spans start again."""
        if self._loop and not self._closed:
            # A refusal that `receive` has been given must not be left for the next call to report.
            caught_up = threading.Event()
            with suppress(RuntimeError):  # The gate has just closed.
                self._loop.call_soon_threadsafe(caught_up.set)
                caught_up.wait(_CATCH_UP_SECONDS)
        with self._lock:
            notes, self._notes, self._blocked = self._notes, {}, set()
            self._span_count, self._effect_begun = 0, False
        return tuple(notes.values())

    def explain(self, result: CallResult) -> CallResult:
        """Add what the gate refused, which a tool may have caught, or seen only as a broken connection."""
        notes = self.take_notes()
        stderr = result.stderr + "".join(f"[toolcell] {note}\n" for note in notes)
        error = result.error
        if error and (untold := [note for note in notes if note not in error.message]):
            error = error.model_copy(update={"message": "\n".join([error.message, *untold])})
        return result.model_copy(update={"stderr": stderr, "error": error}) if notes else result

    def _handle(self, op: Op, stream_id: int, data: bytes) -> None:
        self._handled_bytes += len(data) + _MESSAGE_COST_BYTES
        if self._overrun:
            return
        if stream_id in self._streams:
            stream = self._streams[stream_id][0]
            if self._may_carry():
                stream.deliver(op, data)
            else:
                stream.send(Op.RESET)
                stream.deliver(Op.RESET)
            if len(stream.inbox) > WINDOW_BYTES:
                self._overrun = sum(len(each.inbox) for each, _ in self._streams.values()) > _MAX_HELD_BYTES
        elif op in (Op.OPEN, Op.BLOCKED):
            self._open(Stream(stream_id, self._send), data.decode(errors="replace"), wanted=op is Op.OPEN)

    def _open(self, stream: Stream, text: str, wanted: bool) -> None:
        """Unless the connection is `wanted`, the relay has blocked it already, and it is only recorded."""
        try:
            host = Host.parse(text)
            if host.is_pattern or (wanted and not host.port):
                raise ValueError
        except ValueError:
            return stream.send(Op.REFUSED, b"400 That is not a host and a port")
        refusal = self._allowlist.refusal(host)
        if wanted and not refusal and not self._may_carry():
            refusal = "The session may have moved to another worker, so this sandbox may open no connection"
        if wanted and not refusal and len(self._streams) >= MAX_CONNECTIONS:
            refusal = f"A sandbox may have at most {MAX_CONNECTIONS} connections open at once"
        if refusal and (wanted or host not in self._blocked):  # A DNS lookup is repeated, so record it once.
            if len(self._blocked) < MAX_SPANS:
                self._blocked.add(host)
            with self._span(host) as span:
                self._refuse(stream, span, host, "denied", refusal)
        elif wanted:
            self._streams[stream.id] = (stream, asyncio.create_task(self._connect(stream, host)))
        return None

    async def _connect(self, stream: Stream, host: Host) -> None:
        with self._span(host) as span, suppress(asyncio.CancelledError):
            try:
                if host == PACKAGE_INDEX:
                    await self._serve_packages(stream, span.attributes)
                else:
                    with await self._dialer.dial(host, span.attributes) as connection:
                        stream.send(Op.OPENED)
                        if any(secret.is_for(host) for secret in self._secrets):
                            await self._intercept(stream, connection, host, span.attributes)
                        else:
                            await stream.carry(connection)
            except RefusedError as refusal:
                self._refuse(stream, span, host, "denied", str(refusal))
            except OSError as error:
                reason = f"Cannot reach {host}: {describe_failure(error)}"
                self._refuse(stream, span, host, "unreachable", reason)
            except Exception as error:  # The tool must not be left waiting. The text could hold a secret.
                kind, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
                logger.error("The gate failed on a connection to %s, with %s:\n%s", host, kind, place)
                reason = f"The gate failed on a connection to {host} ({kind}). The worker's log says where"
                self._refuse(stream, span, host, "unreachable", reason)
            finally:
                del self._streams[stream.id]
                # As the tool sees them: what the gate's end received, the tool sent.
                span.attributes["toolcell.bytes_sent"] = stream.received_bytes
                span.attributes["toolcell.bytes_received"] = stream.sent_bytes

    async def _intercept(
        self, stream: Stream, server: socket.socket, host: Host, attributes: Attributes
    ) -> None:
        # Imported here, because its libraries would slow a worker's start.
        from toolcell_workers.network.interception import intercept

        # There is no address if the operator's proxy resolves names.
        address = attributes.get("network.peer.address")
        is_private = bool(address) and not is_public(ip_address(str(address)), is_own)
        self._intercepted.add(stream)
        try:
            await intercept(stream, server, host, self._secrets, self._note, is_private=is_private)
        finally:
            self._intercepted.remove(stream)

    async def _serve_packages(self, stream: Stream, attributes: Attributes) -> None:
        """Reading the index is no outside effect, so the ledger is not told."""
        # Imported here, because its libraries would slow a worker's start.
        from toolcell_workers.network.npm import NpmProxy
        from toolcell_workers.network.packages import PackageProxy

        registry = self._npm_registry
        packages = self._packages = self._packages or (
            PackageProxy(self._note) if registry is None else NpmProxy(self._note, registry)
        )
        async with local_server(lambda to_tool: packages.serve(to_tool, attributes)) as connection:
            stream.send(Op.OPENED)
            await stream.carry(connection)

    def _refuse(self, stream: Stream, span: SpanTimer, host: Host, kind: str, reason: str) -> None:
        span.error = kind
        self._note(reason, subject=f"{kind} {host.name}")
        stream.send(Op.REFUSED, f"{403 if kind == 'denied' else 502} {reason}".encode())

    def _note(self, text: str, subject: str = "") -> None:
        with self._lock:
            if len(self._notes) < _MAX_NOTES:
                self._notes.setdefault(subject or text, text)

    def _begin_effect(self) -> None:
        """Tell the ledger before the first connection. This blocks, so `close` cannot return meanwhile."""
        if not (begun := self._effect_begun):
            with suppress(Exception):  # If the ledger cannot be told, the connection must not open.
                begun = self._effect_begun = self._owner.begin_effect()
        if not begun or self._owner.stopped:
            raise RefusedError(
                "The call has been stopped or has lost its lease, so it may open no connection"
            )

    async def _finish(self) -> None:
        await asyncio.sleep(0)  # So that every task has begun, and will record its span.
        tasks = {task: stream for stream, task in self._streams.values()}
        flushing = [task for task, stream in tasks.items() if stream.inbox or stream in self._intercepted]
        for stream in tasks.values():
            stream.deliver(Op.RESET)
        if flushing and not self._owner.stopped:
            await asyncio.wait(flushing, timeout=_FLUSH_SECONDS)
        if any(stream.inbox for stream, _ in self._streams.values()):
            self._note("The tool ended before a server had taken all that it sent, and the rest was dropped")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._packages:
            await self._packages.close()
            await asyncio.get_running_loop().shutdown_asyncgens()

    def _span(self, host: Host) -> SpanTimer:
        self._span_count += 1
        if self._span_count > MAX_SPANS:
            return SpanTimer(SpanName.CONNECT, "", {}, record=lambda _: None)
        return self._owner.span(
            SpanName.CONNECT,
            {"server.address": host.name, **({"server.port": host.port} if host.port else {})},
        )

    def _send(self, payload: bytes) -> None:
        if not self._closed:
            with suppress(OSError):  # The reader's thread notices that the sandbox is gone.
                self._send_to_relay(payload)
