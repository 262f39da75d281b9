"""How much memory a sandbox's processes use.

The kernel charges files in tmpfs to the same limit as processes, so the container's limit is the sum of
memory and disk. The supervisor enforces the tool's own limit by polling this gauge.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from toolcell_proto.limits import MB
from toolcell_proto.wire.layout import MACHINE_OUT_OF_MEMORY

MIN_GAUGE_SECONDS = 0.01
IDLE_GAUGE_SECONDS = 3
OWN_BYTES = 8 * MB  # The supervisor's memory, which does not count against the tool's limit.

_MAX_GROWTH_BYTES_PER_SECOND = 4096 * MB


class MemoryGauge:
    def __init__(self, mounts: Sequence[str], root: Path = Path("/")) -> None:
        self._mounts = mounts
        self._events: Path | None = None
        version_2, version_1 = root / "sys/fs/cgroup", root / "sys/fs/cgroup/memory"
        if (version_2 / "memory.events").exists():
            self._events = version_2 / "memory.events"
            self._statistics, self._bytes_per_count = version_2 / "memory.stat", {"anon": 1, "shmem": 1}
        elif (version_1 / "memory.oom_control").exists():
            self._events = version_1 / "memory.oom_control"
            self._statistics, self._bytes_per_count = version_1 / "memory.stat", {"rss": 1, "shmem": 1}
        else:  # Under gVisor, /proc describes the sandbox alone, and this figure includes tmpfs.
            self._statistics, self._bytes_per_count = root / "proc/meminfo", {"AnonPages:": 1024}

    def used_bytes(self) -> int:
        """Private and shared memory, less the files on the mounts."""
        # Files are measured before and after, so that one being written or deleted never counts as memory.
        file_bytes = self.file_bytes()
        counters = _read_counters(self._statistics)
        held_bytes = sum(counters[name] * size for name, size in self._bytes_per_count.items())
        return max(0, held_bytes - max(file_bytes, self.file_bytes()))

    def count_kills(self) -> int:
        """How many processes the container has lost to its hard limit.

        If one was killed because the machine ran out of memory, the sandbox exits, and no tool is blamed.
        """
        if not self._events or not (kills := _read_counters(self._events)["oom_kill"]):
            return 0
        if not _has_reached_limit(self._events):
            os._exit(MACHINE_OUT_OF_MEMORY)
        return kills

    def file_bytes(self) -> int:
        return sum(
            (mount.f_blocks - mount.f_bfree) * mount.f_frsize for mount in map(os.statvfs, self._mounts)
        )


def seconds_to_fill(room_bytes: int) -> float:
    """How long the next check can wait, and still come before this much memory is used up."""
    return min(max(room_bytes / _MAX_GROWTH_BYTES_PER_SECOND, MIN_GAUGE_SECONDS), IDLE_GAUGE_SECONDS)


def _has_reached_limit(events: Path) -> bool:
    if events.name == "memory.events":
        return _read_counters(events)["oom"] > 0
    peak, limit = (
        int(events.with_name(f"memory.{name}_in_bytes").read_text()) for name in ("max_usage", "limit")
    )
    return peak > limit - 4 * MB  # The charge that failed is not in the peak, and may be a huge page.


def _read_counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
