"""Time limits that do not count the time for which the worker itself stood still."""

import time

POLL_SECONDS = 0.5
"""The longest that anyone may wait between two looks at a countdown."""

_LONGEST_STEP_SECONDS = 2 * POLL_SECONDS


class Countdown:
    """A longer gap between two looks means that the worker was frozen or busy, and not its sandbox slow."""

    def __init__(self, seconds: float) -> None:
        self.seconds_left = seconds
        self._looked_at = time.monotonic()

    def has_run_out(self) -> bool:
        now = time.monotonic()
        self.seconds_left -= min(now - self._looked_at, _LONGEST_STEP_SECONDS)
        self._looked_at = now
        return self.seconds_left < 0
