"""Tells the ledger what a request has used before it ends, so that it counts even if it never does."""

import time
from collections.abc import Callable

from toolcell_proto.jobs import Usage

_REPORT_SECONDS = 1  # Gemini gives a new count with each chunk.


class UsageReporter:
    def __init__(self, earlier: Usage, report: Callable[[Usage], None]) -> None:
        self._earlier = earlier
        self._report = report
        self._reported = Usage()
        self._next_report = 0.0

    def update(self, read_usage: Callable[[], Usage]) -> None:
        if time.monotonic() >= self._next_report and (usage := read_usage()) != self._reported:
            self._report(self._earlier + usage)
            self._reported, self._next_report = usage, time.monotonic() + _REPORT_SECONDS
