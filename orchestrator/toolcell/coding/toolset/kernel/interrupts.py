"""SIGINT stops a cell or a save. It never raises in the kernel's bookkeeping, or during a request.

The handler decides by looking at the stack. A flag set around the cell would leave a gap at each end.
"""

import signal
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from toolcell_runner.template.channel import ask

Result = TypeVar("Result")

_is_requested = False


def listen() -> None:
    """Forget earlier signals, and take SIGINT back from any handler that a cell has installed."""
    global _is_requested
    _is_requested = False
    signal.signal(signal.SIGINT, _handle)


def has_come() -> bool:
    return _is_requested


def check() -> None:
    if _is_requested:
        raise KeyboardInterrupt


def at_once(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that SIGINT interrupts wherever it is."""
    return function(*arguments)


def at_checks(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that stops at its next `check`. A second SIGINT forces it, before SIGKILL does."""
    return function(*arguments)


def _handle(_: int, frame: FrameType | None) -> None:
    global _is_requested
    is_repeat, _is_requested = _is_requested, True
    running = {each.f_code for each, _ in traceback.walk_stack(frame)}
    if at_once.__code__ in running or (
        is_repeat and at_checks.__code__ in running and ask.__code__ not in running
    ):
        raise KeyboardInterrupt
