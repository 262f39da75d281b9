"""Keeps an MCP server's processes stopped between its calls."""

import os
import signal

from toolcell_runner.supervisor import processes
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
    return sum(map(processes.count_ticks, processes.list_pids() - {os.getpid()}))
