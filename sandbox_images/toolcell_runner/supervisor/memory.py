"""How much memory a sandbox's processes use.

The kernel charges files in tmpfs to the same limit as processes, so the container's limit is the sum of
memory and disk. The tool's own limit is held by watching this gauge.
"""

import os
from collections.abc import Sequence
from pathlib import Path


class MemoryGauge:
    def __init__(self, mounts: Sequence[str], root: Path = Path("/")) -> None:
        self._mounts = mounts
        self._unit = 1
        self._events: Path | None
        version_2, version_1 = root / "sys/fs/cgroup", root / "sys/fs/cgroup/memory"
        if (version_2 / "memory.events").exists():
            self._statistics, self._private, self._shared = version_2 / "memory.stat", "anon", "shmem"
            self._events = version_2 / "memory.events"
        elif (version_1 / "memory.oom_control").exists():
            self._statistics, self._private, self._shared = version_1 / "memory.stat", "rss", "shmem"
            self._events = version_1 / "memory.oom_control"
        else:  # Under gVisor, the machine that /proc describes is the sandbox.
            self._statistics, self._private, self._shared = root / "proc/meminfo", "AnonPages:", "Shmem:"
            self._events, self._unit = None, 1024

    def used_bytes(self) -> int:
        counters = _read_counters(self._statistics)
        in_files = sum(
            (mount.f_blocks - mount.f_bfree) * mount.f_frsize for mount in map(os.statvfs, self._mounts)
        )
        in_shared_mappings = max(0, counters[self._shared] * self._unit - in_files)
        return counters[self._private] * self._unit + in_shared_mappings

    def kernel_has_killed(self) -> bool:
        """Whether the container has ever reached its hard limit and lost a process to it."""
        return self._events is not None and _read_counters(self._events)["oom_kill"] > 0


def _read_counters(path: Path) -> dict[str, int]:
    with path.open() as file:
        return {words[0]: int(words[1]) for words in map(str.split, file)}
