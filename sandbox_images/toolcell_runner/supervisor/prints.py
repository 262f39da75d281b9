"""What a child prints. The start is kept and the rest is only counted, so a flood costs no memory."""

import os
import time

from toolcell_proto.limits import MAX_PRINT_BYTES
from toolcell_proto.wire.frames import COUNT, Frame, Kind

PRINT_SECONDS = 0.25
"""How often a running call's prints are sent on."""

_END_BYTES = 8 * 1024
_SMALL_READ_BYTES = 256
_SMALL_READS_IN_A_ROW = 8
_GATHERING_SECONDS = 0.0002


class GatheringReader:
    """Pauses during a run of small writes, since waking the reader costs the writer more than a write."""

    def __init__(self) -> None:
        self._small_reads = 0

    def read(self, descriptor: int) -> bytes:
        data = os.read(descriptor, 1024 * 1024)
        self._small_reads = self._small_reads + 1 if 0 < len(data) < _SMALL_READ_BYTES else 0
        if self._small_reads > _SMALL_READS_IN_A_ROW:
            time.sleep(_GATHERING_SECONDS)
        return data


class PrintPipe:
    def __init__(self, kind: Kind, keeps_end: bool) -> None:
        """`keeps_end` is only for a call with no secrets: one that the cut split would not be redacted."""
        self.kind = kind
        self._keeps_end = keeps_end
        self._unsent = self._end = b""
        self.descriptor, self.write_end = os.pipe()
        self._renew()

    def read(self) -> bool:
        """Take in what has been printed. False once nobody can print any more."""
        data = self._reader.read(self.descriptor)
        kept = data[: self._room]
        self._unsent += kept
        self._room -= len(kept)
        self._dropped_bytes += len(data) - len(kept)
        if self._keeps_end:
            self._end = (self._end + data[len(kept) :][-_END_BYTES:])[-_END_BYTES:]
        return bool(data)

    def take(self) -> list[Frame]:
        unsent, self._unsent = self._unsent, b""
        return [(self.kind, unsent)] if unsent else []

    def take_last(self) -> list[Frame]:
        """The call's remaining prints, and how much was cut."""
        cut_bytes = self._dropped_bytes - len(self._end)
        if self._end:
            self._unsent += (b"\n[%d bytes cut here]\n" % cut_bytes if cut_bytes else b"") + self._end
        frames = self.take()
        if cut_bytes and not self._end:
            frames.append((Kind.DROPPED, bytes([self.kind]) + COUNT.pack(cut_bytes)))
        self._renew()
        return frames

    def _renew(self) -> None:
        self._room = MAX_PRINT_BYTES - (2 * _END_BYTES if self._keeps_end else 0)
        self._reader = GatheringReader()
        self._dropped_bytes = 0
        self._end = b""
