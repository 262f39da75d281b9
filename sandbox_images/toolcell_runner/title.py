"""Names a session's own processes, so that a model's `pkill python` ends only those that it started."""

import ctypes
from pathlib import Path

TITLE = "toolcell-session"

_PR_SET_NAME = 15


def set_title() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_NAME, TITLE.encode(), 0, 0, 0)
    # Linux says where the command line lies in memory, and Python has made its own copy. gVisor says 0.
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    if start:
        ctypes.memmove(start, TITLE.encode().ljust(end - start, b"\0"), end - start)
