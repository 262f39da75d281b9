"""The worker's end of a session's sandbox. One thread reads the stream, and hands each frame to its call."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from pydantic import TypeAdapter, ValidationError

from toolcell_proto.calls import CallResult
from toolcell_proto.wire.frames import COUNT, Frame, FrameError, Kind, encode
from toolcell_proto.wire.layout import CHORE_INTERRUPT_SECONDS, INTERRUPT_SECONDS
from toolcell_proto.wire.messages import Invocation, Status
from toolcell_workers.countdown import POLL_SECONDS, Countdown
from toolcell_workers.engine.stream import AttachStream
from toolcell_workers.sandbox.call_clock import GRACE_SECONDS
from toolcell_workers.sandbox.call_reader import CallReader
from toolcell_workers.sandbox.sandbox import SYNC_SILENCE_SECONDS, StaleError
from toolcell_workers.session.losses import Losses, killed_for_memory

_MAX_WAITING_FRAMES = 16
_MAX_STATUS_BYTES = 512 * 1024
_ANSWER_SECONDS = 20
_STATUS = TypeAdapter(Status)

Inbox = SimpleQueue[Frame | Exception]


class Channel:
    """One call's share of the stream. Failures are OSErrors and FrameErrors, and end the sandbox."""

    def __init__(self, stream: AttachStream, number: int, losses: Losses) -> None:
        self.inbox: Inbox = SimpleQueue()
        self.status = Status()
        """As the call left the sandbox."""
        self._stream, self._losses = stream, losses
        self._heading = encode(Kind.CHANNEL, COUNT.pack(number))

    def send(self, kind: Kind, *pieces: bytes | memoryview) -> None:
        self._stream.send(kind, *pieces, heading=self._heading)

    def cancel(self) -> None:
        """From any thread. It never blocks, since the call's own thread does the sending."""
        self.inbox.put((Kind.CANCEL, b""))

    def call(self, kind: Kind, invocation: Invocation, reader: CallReader) -> CallResult | None:
        """None if the call has not begun, because there is no kernel."""
        self.send(kind, *invocation.encode())
        to_stop = CHORE_INTERRUPT_SECONDS if kind is Kind.KERNEL_CHORE else INTERRUPT_SECONDS
        clock = reader.clock
        clock.seconds_left += to_stop
        try:
            while True:
                kind, payload = _take(self.inbox, clock)
                if kind is Kind.STATUS:
                    self.read_status(payload)
                elif kind is Kind.TAINTED:
                    return None
                elif kind is Kind.CANCEL:
                    self.send(kind)
                    clock.seconds_left = min(clock.seconds_left, to_stop + _ANSWER_SECONDS + GRACE_SECONDS)
                elif result := reader.feed(kind, payload):
                    return result
        finally:
            reader.close()

    def read_status(self, payload: bytes) -> Status:
        try:
            self.status = _STATUS.validate_json(payload[:_MAX_STATUS_BYTES])
        except ValidationError:
            raise FrameError("a malformed status") from None
        # A killed process is named in one status only, which may be that of a save.
        self._losses.add(killed_for_memory(self.status.killed))
        return self.status


class Link:
    def __init__(self, stream: AttachStream, on_network: Callable[[bytes], None], losses: Losses) -> None:
        self.error: Exception | None = None
        """Why nothing more will be read."""
        self._stream = stream
        self._on_network = on_network
        self._losses = losses
        self._numbers = itertools.count(1)
        self._inboxes: dict[int, Inbox] = {}
        self._files: dict[Kind, Inbox] = {Kind.WORKSPACE: SimpleQueue(), Kind.SCRATCH: SimpleQueue()}
        self._is_cleaning = self._is_clean = False
        self._thread = threading.Thread(target=self._read, name="session link", daemon=True)
        self._thread.start()

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        channel = Channel(self._stream, number := next(self._numbers), self._losses)
        self._inboxes[number] = channel.inbox
        try:
            if self.error:
                raise StaleError from self.error
            yield channel
        finally:
            del self._inboxes[number]

    def ask_status(self, *, halt: bool = False) -> Status:
        """With `halt`, the session's processes are killed first."""
        with self.channel() as channel:
            channel.send(Kind.HALT if halt else Kind.STATUS)
            return channel.read_status(_take(channel.inbox, Countdown(_ANSWER_SECONDS))[1])

    def receive_files(self, kind: Kind) -> bytes:
        return _take(self._files[kind], Countdown(SYNC_SILENCE_SECONDS))[1]

    def clean(self) -> bool:
        """End the session in the sandbox, and stop reading. Returns whether it can serve another."""
        self._is_cleaning = True
        self._stream.send(Kind.CLEAN, b"")
        self._thread.join(_ANSWER_SECONDS)
        return self._is_clean

    def fail(self, error: Exception) -> None:
        """Wake all who wait for the sandbox."""
        self.error = self.error or error
        for inbox in (*self._inboxes.copy().values(), *self._files.values()):
            inbox.put(self.error)

    def _read(self) -> None:
        number, forever = 0, Countdown(math.inf)
        try:
            while not self.error:
                kind, payload = frame = self._stream.receive(forever)
                if kind is Kind.CHANNEL and len(payload) == COUNT.size:
                    (number,) = COUNT.unpack(payload)
                elif kind is Kind.NETWORK:
                    self._on_network(payload)
                elif kind is Kind.READY and self._is_cleaning:
                    self._is_clean = True
                    return
                elif kind is Kind.TAINTED and payload:
                    raise FrameError(f"word that {payload[:200].decode(errors='replace')}")
                elif inbox := self._files.get(kind) or self._inboxes.get(number):
                    # Not reading on makes a fast sandbox wait for a slow store.
                    while inbox.qsize() > _MAX_WAITING_FRAMES and not self.error:
                        time.sleep(0.002)
                    inbox.put(frame)
        except (OSError, FrameError) as error:
            self.fail(error)


def _take(inbox: Inbox, countdown: Countdown) -> Frame:
    while True:
        is_overdue = countdown.has_run_out()
        with suppress(Empty):
            item = inbox.get(block=not is_overdue, timeout=POLL_SECONDS)
            break
        if is_overdue:
            raise TimeoutError
    if isinstance(item, Exception):
        inbox.put(item)  # For the next reader too.
        raise item
    return item
