"""How long a cell waits for the variables to be saved first.

If the cell then takes the kernel down, only a save made since the last cell can be restored. So a cell waits
when that costs little beside the work that it protects, and a stream of quick cells seldom does.
"""

import time

_MOST_SECONDS = 10
_FIRST_SECONDS = 0.15
_SHARE_OF_TIME = 0.02
_QUICK_CELL_SECONDS = 0.01


class Precaution:
    def __init__(self) -> None:
        self._credit_seconds = _FIRST_SECONDS
        self._credited_at = time.monotonic()

    def seconds_to_spare(self, *, is_for_model: bool) -> float:
        """Beside the time that a model takes to answer, a save costs little."""
        now = time.monotonic()
        earned = (now - self._credited_at) * _SHARE_OF_TIME
        self._credit_seconds, self._credited_at = min(self._credit_seconds + earned, _MOST_SECONDS), now
        return _MOST_SECONDS if is_for_model else self._credit_seconds

    def note_wait(self, seconds: float) -> None:
        self._credit_seconds = max(0, self._credit_seconds - seconds)

    def note_cell(self, seconds: float) -> None:
        self._credit_seconds += max(0, seconds - _QUICK_CELL_SECONDS)
