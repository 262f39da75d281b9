"""Does what Python does at exit when a tool returns, because the child is killed and never exits.

Python has no public way to do so, hence the private functions of `atexit` and `threading`.
"""

import atexit
import gc
import io
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from toolcell_proto.wire.layout import SHUTDOWN_SECONDS

_RUNNERS_EXIT_HANDLERS = atexit._ncallbacks()  # This module is imported before any of the toolset's.


def has_work_left() -> bool:
    """Whether there are threads to wait for or exit handlers to run."""
    has_exit_handlers = atexit._ncallbacks() > _RUNNERS_EXIT_HANDLERS or "logging.handlers" in sys.modules
    return has_exit_handlers or threading.active_count() > 1


def shut_down(deadline: float, *, keeps_files: bool) -> None:
    """Wait for threads, run exit handlers and close files, but never for so long that the call times out."""
    steps = [threading._shutdown, atexit._run_exitfuncs] if has_work_left() else []  # type: ignore[attr-defined]
    if keeps_files:
        steps.append(_close_files)
    if steps:
        seconds = max(0.01, min(SHUTDOWN_SECONDS, (deadline - time.monotonic()) / 2))
        signal.signal(signal.SIGALRM, _interrupt)
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds / 4)
        for step in steps:
            try:
                step()
            except TimeoutError as error:
                print(error, file=sys.stderr)
        signal.setitimer(signal.ITIMER_REAL, 0)


def flush_prints() -> None:
    for stream in (sys.stdout, sys.stderr):  # They are unbuffered, unless something has replaced them.
        with suppress(Exception):
            stream.flush()


def _interrupt(*_: object) -> NoReturn:
    raise TimeoutError("Work that the tool left running did not finish, and was ended with the call.")


def _close_files() -> None:
    # The concrete base of all files. Checking each object against the abstract `io.IOBase` is far slower.
    kinds = (io.FileIO.__base__.__base__, getattr(sys.modules.get("zipfile"), "ZipFile", ()))  # type: ignore[union-attr]
    # The template's objects are frozen, so only the call's own are listed.
    files: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), kinds)]  # type: ignore[arg-type]
    for file in sorted(files, key=_layer):
        try:
            # A reader has nothing to lose, and a daemon thread may hold its lock.
            if not isinstance(file, io.BufferedReader | io.FileIO) and getattr(file, "mode", "") != "r":
                file.close()
        except (ValueError, AttributeError, BufferError):
            pass  # It is closed, was never opened, or is a BytesIO whose memory is still in use.
        except Exception as error:
            with suppress(ValueError, AttributeError):  # The tool's own `sys.stderr` may be closed by now.
                print(f"A file that the tool left open could not be saved: {error}", file=sys.stderr)


def _layer(file: object) -> int:
    """Text is closed before the compressor beneath it, and that before its buffer."""
    is_buffer = isinstance(file, io.BufferedWriter | io.BufferedRandom | io.BytesIO | io.StringIO)
    return 0 if isinstance(file, io.TextIOWrapper) else 2 if is_buffer else 1
