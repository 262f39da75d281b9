"""Keeps an MCP server's processes stopped between its calls."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from toolcell_runner.supervisor.template import TaintedError, signal_tool

_SETTLING_TICKS = 10  # A signal takes a moment to stop every thread.


class Freezer:
    def __init__(self) -> None:
        self._frozen_at_ticks: int | None = None

    def freeze(self) -> None:
        signal_tool(signal.SIGSTOP)
        self._frozen_at_ticks = _count_ticks()

    def thaw(self) -> None:
        self._frozen_at_ticks = None
        signal_tool(signal.SIGCONT)

    def check(self) -> None:
        """Raises if a stopped process has used CPU time, as it can by setting a timer that sends SIGCONT."""
        if self._frozen_at_ticks is not None and _count_ticks() > self._frozen_at_ticks + _SETTLING_TICKS:
            raise TaintedError("a process ran between calls")


def _count_ticks() -> int:
    """The CPU time of every process but this one, and of the children that they have reaped."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        if int(path.parent.name) != os.getpid():
            with suppress(OSError):
                ticks += sum(map(int, path.read_bytes().rpartition(b")")[2].split()[11:15]))
    return ticks
