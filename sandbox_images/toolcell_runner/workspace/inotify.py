"""Which entries a call may have changed, as inotify saw it.

Timestamps are not enough: a tool can set them, they move in ticks, and on tmpfs a write through a
memory map may move none at all. But whatever was opened for writing is reported when it is closed.
"""

import ctypes
import fcntl
import os
import struct
import termios
from collections.abc import Iterator

_EVENT = struct.Struct("iIII")
_CHANGES = 0x3CE  # IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVE, IN_CREATE and IN_DELETE.
_WATCH_ENDED = 0x8000
_COUNT = struct.Struct("i")

WRITTEN = 0xA  # IN_MODIFY and IN_CLOSE_WRITE.
MOVED_OR_DELETED = 0x2C0
OVERFLOW = 0x4000


class ChangeWatcher:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._prefixes: dict[int, bytes] = {}
        self.has_gaps = False

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def watch(self, folder: bytes, prefix: bytes) -> None:
        """Report the folder's entries, each as `prefix` and its name."""
        watch = self._libc.inotify_add_watch(self._descriptor, folder, _CHANGES)
        self._prefixes[watch] = prefix
        # The machine's quota of watchers is shared and may run out. Then every file is checked.
        self.has_gaps |= watch < 0

    def take(self) -> set[bytes] | None:
        """The paths touched since the last time, or None if any may have been."""
        events = list(self.events())
        is_complete = not self.has_gaps and not any(mask & OVERFLOW for _, mask in events)
        return {path for path, _ in events} if is_complete else None

    def waiting_bytes(self) -> int:
        if self._descriptor < 0:
            return 0
        return int(_COUNT.unpack(fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(_COUNT.size)))[0])

    def events(self) -> Iterator[tuple[bytes, int]]:
        """The path and mask of each event so far. Later ones wait, so a busy writer cannot hold this up."""
        size = self.waiting_bytes()
        events, start = os.read(self._descriptor, size) if size else b"", 0
        while start < len(events):
            watch, mask, _, name_bytes = _EVENT.unpack_from(events, start)
            start += _EVENT.size + name_bytes
            if name_bytes or mask & OVERFLOW:
                yield self._prefixes.get(watch, b"") + events[start - name_bytes : start].rstrip(b"\0"), mask
            elif mask & _WATCH_ENDED:
                self._prefixes.pop(watch, None)
