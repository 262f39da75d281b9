"""Runs a program in a session, where it may leave processes behind and its call may be interrupted."""

import errno
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..output import Output

TIMED_OUT = 124  # The exit code that `timeout` gives.

_GRACE_SECONDS = 0.5  # Between SIGTERM and SIGKILL, for a program to remove its lock files.


def start(
    argv: Sequence[str], environment: Mapping[str, str], outputs: tuple[Output, Output], **options: Any
) -> subprocess.Popen[bytes]:
    stdout, stderr = (output.inlet for output in outputs)
    try:
        # Its own process session lets us find all that it starts, and confines a `kill 0` to those.
        return subprocess.Popen(
            argv, env=environment, stdout=stdout, stderr=stderr, start_new_session=True, **options
        )
    finally:
        os.close(stdout)
        os.close(stderr)


def run(
    begin: Callable[[], subprocess.Popen[bytes]], outputs: tuple[Output, Output], timeout_seconds: float
) -> int | None:
    """The program's return code, or None if it was stopped. `begin` starts it."""
    with _signals() as alarm:
        try:
            process = begin()
        except OSError as error:
            outputs[1].add(os.fsencode(f"{(error.filename or 'fork')[:200]}: {error.strerror}\n"))
            for output in outputs:
                os.close(output.outlet)
            return 127 if error.errno == errno.ENOENT else 126
        streams = {output.outlet: output for output in outputs}
        if not (has_ended := _follow(process, streams, alarm, time.monotonic() + timeout_seconds)):
            _stop(process, streams, alarm)
    for output in streams.values():
        _finish(output)
    if has_ended:
        return process.returncode
    for output in outputs:
        output.mirror_end()
    return None


@contextmanager
def _signals() -> Iterator[int]:
    """A descriptor from which to read the number of each SIGINT and SIGCHLD."""
    alarm, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier_bell = signal.set_wakeup_fd(bell)
    earlier = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGINT, signal.SIGCHLD)}
    try:
        yield alarm
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_bell)
        os.close(alarm)
        os.close(bell)


def _follow(
    process: subprocess.Popen[bytes], streams: dict[int, Output], alarm: int, deadline: float
) -> bool:
    """Read until the program itself exits, whoever still holds its pipes. False if interrupted or late."""
    while process.poll() is None:
        if (seconds := deadline - time.monotonic()) <= 0:
            return False
        for ready in select.select([alarm, *streams], [], [], min(seconds, 3600))[0]:
            if ready == alarm:
                if signal.SIGINT in os.read(alarm, 4096):
                    return False
            elif not streams[ready].read():
                os.close(streams.pop(ready).outlet)
    return True


def _stop(process: subprocess.Popen[bytes], streams: dict[int, Output], alarm: int) -> None:
    """End the program and all that it started."""
    deadline = time.monotonic() + _GRACE_SECONDS
    signal_session(process.pid, signal.SIGTERM)
    _follow(process, streams, alarm, deadline)
    while _groups_in_session(process.pid) and time.monotonic() < deadline:
        time.sleep(0.005)
    signal_session(process.pid, signal.SIGKILL)
    process.wait()


def signal_session(leader: int, number: signal.Signals) -> None:
    """Signal a process that was started with `start_new_session=True`, and all in its process session.

    Its process group is not enough: `timeout`, for one, puts its command in a new group.
    """
    signalled: set[int] = set()
    while groups := _groups_in_session(leader) - signalled:
        for group in groups:
            with suppress(ProcessLookupError):
                os.killpg(group, number)
        if number != signal.SIGKILL:  # Survivors could make new groups for ever.
            return
        signalled |= groups


def _groups_in_session(leader: int) -> set[int]:
    groups = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(pid := int(entry.name)) == leader:
                groups.add(os.getpgid(pid))
    return groups


def _finish(output: Output) -> None:
    """Take what the program left in the pipe. A background process may hold it, and must be able to write."""
    os.set_blocking(output.outlet, False)
    with suppress(BlockingIOError):
        if not (output.read() and output.read()):  # One read empties a pipe.
            return os.close(output.outlet)
    os.set_blocking(output.outlet, True)
    return threading.Thread(target=_discard, args=(output.outlet,), daemon=True).start()


def _discard(outlet: int) -> None:
    while os.read(outlet, 64 * 1024):
        pass
    os.close(outlet)
