"""Whether a failed attempt is made again, and when."""

import random

from toolcell_proto.calls import CallError, ErrorKind
from toolcell_proto.tools import ToolSpec
from toolcell_runtime.backoff import backoff

_TRANSIENT_KINDS = frozenset({ErrorKind.TIMEOUT, ErrorKind.CRASHED, ErrorKind.UNAVAILABLE})

RERUNS_BEFORE_START = 8
"""For a fault that comes before the tool is given the call. The waits add up to one or two minutes."""
RERUNS_AFTER_START = 3
"""Fewer, in case the tool has found a way to cause the fault."""


def assess(error: CallError, *, had_effect: bool) -> CallError:
    """The error, saying whether making the same call again is safe and likely to help."""
    # Only a tool that raises ToolFailure(retryable=True) declares that it had no effect.
    is_declared_safe = error.kind is ErrorKind.FAILED and error.retryable
    may_have_run = had_effect and not is_declared_safe and error.kind is not ErrorKind.INVALID_ARGUMENTS
    # A call that hung or crashed will probably do so again, so the model is not invited to repeat it.
    retryable = is_declared_safe or (error.kind is ErrorKind.UNAVAILABLE and not may_have_run)
    return error.model_copy(update={"retryable": retryable, "may_have_run": may_have_run})


def backoff_seconds(error: CallError, tool: ToolSpec, earlier_failures: int) -> float | None:
    """The wait before the next attempt, or None if this error is the call's result."""
    is_safe = error.retryable or (error.kind in _TRANSIENT_KINDS and not error.may_have_run)
    if not is_safe or earlier_failures >= tool.retries:
        return None
    return _wait_seconds(earlier_failures)


def rerun_seconds(earlier_reruns: int, *, has_begun: bool) -> float | None:
    """The wait after a fault of the infrastructure, or None to give up. It uses no `retries`."""
    most = RERUNS_AFTER_START if has_begun else RERUNS_BEFORE_START
    return _wait_seconds(earlier_reruns) if earlier_reruns < most else None


def _wait_seconds(earlier_waits: int) -> float:
    return backoff(earlier_waits + 1, random.random(), first_seconds=0.5)
