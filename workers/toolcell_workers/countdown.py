"""Time limits that do not count the time for which the worker itself stood still."""

import time

POLL_SECONDS = 0.5
"""Call `has_run_out` at least this often."""

_LONGEST_STEP_SECONDS = 2 * POLL_SECONDS


class Countdown:
    """A long gap between two checks counts as a short one, since it means that the worker was frozen."""

    def __init__(self, seconds: float) -> None:
        self.seconds_left = seconds
        self._looked_at = time.monotonic()

    def has_run_out(self) -> bool:
        now = time.monotonic()
        self.seconds_left -= min(now - self._looked_at, _LONGEST_STEP_SECONDS)
        self._looked_at = now
        return self.seconds_left < 0
