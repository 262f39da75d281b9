"""The --timeout of `toolcell run`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from toolcell.coding.checks import check_seconds
from toolcell_proto.errors import ToolcellError

_MAX_TIMER_SECONDS = 10**8  # The system refuses a much longer one.


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupts the block as Ctrl-C would, which also ends a load or a question at the terminal."""
    if seconds is None:
        yield
        return
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, min(check_seconds(seconds, "--timeout"), _MAX_TIMER_SECONDS))
    try:
        yield
    except (KeyboardInterrupt, typer.Abort):
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            raise
        raise ToolcellError(f"The run was stopped at its --timeout of {seconds:g} s.") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
