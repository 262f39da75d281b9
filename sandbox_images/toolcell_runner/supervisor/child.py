"""The supervisor's view of one child. All that comes from it is untrusted."""

import os
import select
import signal
import socket
from collections.abc import Callable

from toolcell_proto.limits import MAX_RESULT_BYTES
from toolcell_proto.wire.frames import (
    Frame,
    FrameError,
    FrameReader,
    FrameTooLargeError,
    Kind,
    Piece,
    encode_pieces,
)
from toolcell_proto.wire.messages import Failure, Invocation
from toolcell_runner.supervisor.poller import Poller
from toolcell_runner.supervisor.prints import PrintPipe
from toolcell_runner.supervisor.template import Template, as_tool

_READ_BYTES = 64 * 1024  # The allocator would map and unmap a larger buffer for each read.


class Child:
    def __init__(
        self,
        template: Template,
        poller: Poller,
        send: Callable[[Frame], None],
        likely_tool: str,
        keeps_end: bool = False,
    ) -> None:
        self.ready = False
        self.called = False
        self.outcome: Frame | None = None
        """Its ANSWER, or the FAILURE that took the place of one."""
        self._poller = poller
        self._send_to_worker = send
        self._reader = FrameReader(MAX_RESULT_BYTES)
        self._spans: list[Frame] = []
        self._unsent: list[Piece] = []
        with as_tool():  # Or it could not open /dev/stdout and /dev/stderr.
            self._pipes = (PrintPipe(Kind.STDOUT, keeps_end), PrintPipe(Kind.STDERR, keeps_end))
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)

        their_ends = [theirs.detach(), *(pipe.write_end for pipe in self._pipes)]
        template.fork(likely_tool, their_ends)
        for descriptor in their_ends:
            os.close(descriptor)
        poller.add(self._socket.fileno(), self._read)
        for pipe in self._pipes:
            poller.add(pipe.descriptor, pipe.read)

    def begin(self, call: Invocation) -> None:
        self.called = True
        self.send(Kind.CALL, *call.encode())

    def send(self, kind: Kind, *payload: Piece) -> None:
        self._unsent += encode_pieces(kind, *payload)
        self._write()

    def fail(self, kind: str, detail: str = "") -> None:
        self.outcome = self.outcome or (Kind.FAILURE, Failure(kind, detail).encode())

    def fail_by_exit(self, code: int) -> None:
        ending = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""
        self.fail("crashed", f"it {ending or f'exited with status {code}'}")

    def drain(self) -> None:
        while _is_readable(self._socket.fileno()) and self._read():
            pass

    def read_last_prints(self) -> None:
        for pipe in self._pipes:
            if _is_readable(pipe.descriptor):
                pipe.read()

    def take_prints(self) -> list[Frame]:
        return [frame for pipe in self._pipes for frame in pipe.take()]

    def report(self) -> list[Frame]:
        """The call's remaining frames for the worker, ending with its outcome."""
        assert self.outcome
        return [*(frame for pipe in self._pipes for frame in pipe.take_last()), *self._spans, self.outcome]

    def renew(self) -> None:
        """Get ready for the session's next call."""
        self.called, self.outcome, self._spans = False, None, []

    def close(self) -> None:
        self._poller.remove(self._socket.fileno())
        self._socket.close()
        for pipe in self._pipes:
            self._poller.remove(pipe.descriptor)
            os.close(pipe.descriptor)

    def _write(self) -> bool:
        try:
            while self._unsent:
                rest = memoryview(self._unsent[0])[self._socket.send(self._unsent[0]) :]
                self._unsent[:1] = [rest] if rest else []
        except BlockingIOError:
            pass
        except ConnectionError:
            return False  # The template will say how the child ended.
        if self._unsent:
            self._poller.add(self._socket.fileno(), self._write, select.POLLOUT)
        else:
            self._poller.add(self._socket.fileno(), self._read)
        return True

    def _read(self) -> bool:
        try:
            data = self._socket.recv(_READ_BYTES)
            self._reader.feed(data)
            while not self.outcome and (frame := self._reader.take()):
                self._accept(frame)
        except BlockingIOError:  # The poll found room to write, and a reply has been written since.
            return True
        except FrameTooLargeError as error:
            self.fail("output_too_large", str(error.size_bytes))
        except FrameError:
            self.fail("crashed", "it wrote to the descriptor that carries its result")
        except ConnectionError:
            return False
        else:
            return bool(data) and not self.outcome
        return False

    def _accept(self, frame: Frame) -> None:
        if frame[0] is Kind.READY and not self.ready:
            self.ready = True
        elif frame[0] is Kind.SPANS and self.called and not self._spans:
            self._spans.append(frame)
        elif frame[0] is Kind.ANSWER and self.called:
            self.outcome = frame
        elif frame[0] is Kind.REQUEST and self.called:
            self._send_to_worker(frame)
        else:
            raise FrameError


def _is_readable(descriptor: int) -> bool:
    """`select.select` fails from descriptor 1,024 on, which a session's connections can reach."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))
