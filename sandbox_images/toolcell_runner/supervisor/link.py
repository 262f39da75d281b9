"""The supervisor's end of the attach stream. The sandbox exits when its worker hangs up or falls silent."""

import fcntl
import os
import signal
import sys
import termios
import threading

from toolcell_proto.wire.frames import Frame, FrameReader, Kind, encode, encode_pieces

SILENCE_SECONDS = 20


class Link:
    descriptor = 0

    def __init__(self) -> None:
        self._reader = FrameReader(max_payload_bytes=sys.maxsize)
        self._sending = threading.Lock()
        self._unread_bytes = 0
        # An alarm fires even while a write to a frozen worker is blocked.
        signal.signal(signal.SIGALRM, lambda *_: self._exit_if_silent())
        self.reset_alarm()

    def reset_alarm(self) -> None:
        signal.alarm(SILENCE_SECONDS)

    def read(self) -> None:
        data = os.read(self.descriptor, 65536)
        if not data:
            os._exit(0)
        self._unread_bytes = 0
        self.reset_alarm()
        self._reader.feed(data)

    def take(self) -> Frame | None:
        return self._reader.take()

    def send(self, *frames: Frame) -> None:
        """Of the frames, only the last may be large."""
        if not frames:
            return
        heading = b"".join([encode(*frame) for frame in frames[:-1]])
        with self._sending:
            for piece in encode_pieces(*frames[-1], heading=heading):
                unsent = memoryview(piece)
                while unsent:
                    unsent = unsent[os.write(1, unsent) :]

    def send_network(self, payload: bytes) -> None:
        self.send((Kind.NETWORK, payload))

    def send_files(self, kind: Kind, payload: bytes) -> None:
        self.send((kind, payload))
        self.reset_alarm()  # Heartbeats are not read during a sync, however long it takes.

    def _exit_if_silent(self) -> None:
        """Heartbeats pile up unread while the sandbox is paused, or sends files that wait for the store."""
        count = fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4))
        before, self._unread_bytes = self._unread_bytes, int.from_bytes(count, sys.byteorder)
        if self._unread_bytes <= before:
            os._exit(0)
        self.reset_alarm()
