"""What `toolcell run` does about a job that waits for a person, or that takes too long."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer

from toolcell.cli import console
from toolcell.cli.answer import explain_requests
from toolcell.client.blocking import Job
from toolcell.coding.checks import check_seconds
from toolcell.timeline.parts import spell_out
from toolcell_proto.errors import ToolcellError, UsageError
from toolcell_proto.events import Event, ToolRequested

_CHECK_SECONDS = 0.25
_MAX_TIMER_SECONDS = 10**8


def events_while_moving(job: Job) -> Iterator[Event]:
    """They end early once the job can only wait for a person.

    Not at the first request: an embedded stack ends with the command, and would take running calls with it.
    """
    last: Event | None = None
    was_still = False
    while True:
        with suppress(TimeoutError):
            for event in job.events(last, timeout=_CHECK_SECONDS):
                yield (last := event)
            return
        state = job.state()
        is_still = bool(state.pending or state.requests) and not state.has_work
        if is_still and was_still:  # The round between the two has shown the events that led here.
            return
        was_still = is_still


def attend_to(job: Job, request: ToolRequested, *, asks: bool) -> None:
    """Ask for the answer to a call of one of the caller's tools, or else say how to give it."""
    if request.call_id in (each.call_id for each in job.requests):
        _ask(job, request) if asks else explain_requests([request])


def _ask(job: Job, request: ToolRequested) -> None:
    call = spell_out(f"{request.full_name}({console.as_json(request.arguments)})")
    console.note(f"Answer needed: {call}", color="yellow")
    output = typer.prompt("Answer, or nothing to refuse", default="", show_default=False, err=True)
    error = None if output else typer.prompt("Reason for the model", default="No answer.", err=True)
    try:
        job.answer(request.call_id, output or None, error=error)
    except UsageError as refusal:  # Someone else has answered meanwhile.
        console.note(str(refusal), color="yellow")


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
