"""What /proc says of the tool's processes, any of which may end while it is read."""

import os
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from toolcell_runner.title import TITLE

STANDBY_DESCRIPTOR = 213
"""A shell that starts ahead of its command has this open until the command comes."""

_MAX_COMMAND_LENGTH = 120
# Libraries start these again when they need them, so nothing is lost with them.
_HELPERS = ("resource_tracker", "popen_loky", "multiprocessing.forkserver")


def list_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208  (This is on each call's path.)


def describe(pids: Iterable[int]) -> list[str]:
    """Their command lines, each once."""
    commands: dict[str, None] = {}
    for pid in sorted(pids):
        with suppress(OSError), Path(f"/proc/{pid}/cmdline").open("rb") as file:
            command = " ".join(file.read(4096).decode(errors="replace").replace("\0", " ").split())
            if command and not any(helper in command for helper in _HELPERS):  # A zombie has none.
                is_fork = command == TITLE or "toolcell_runner" in command
                commands["a process that a cell forked" if is_fork else command[:_MAX_COMMAND_LENGTH]] = None
    return list(commands)


def is_standby(pid: int, parents: Container[int | None]) -> bool:
    """Whether it is a shell that waits for its command. Just after the fork, only a descriptor shows it."""
    if os.path.lexists(f"/proc/{pid}/fd/{STANDBY_DESCRIPTOR}"):
        with suppress(OSError, IndexError):
            return int(_read_stat(pid)[1]) in parents
    return False


def count_ticks(pid: int) -> int:
    """Its CPU time, with that of the children that it has reaped."""
    with suppress(OSError):
        return sum(map(int, _read_stat(pid)[11:15]))
    return 0


def resident_bytes(pid: int) -> int:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _read_stat(pid: int) -> list[bytes]:
    """The fields after the process's name, which may itself hold spaces and brackets."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
