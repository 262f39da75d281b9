"""What a command does about a job that waits for a person: it asks, or says how to answer later."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import typer

from toolcell.cli import console
from toolcell.client.blocking import Job
from toolcell.timeline.parts import spell_out
from toolcell_proto.errors import UsageError
from toolcell_proto.events import ApprovalRequested, Event, ToolRequested

_CHECK_SECONDS = 0.25


def events_while_moving(job: Job) -> Iterator[Event]:
    """The job's events, until it ends or can only wait for a person.

    They go on past a request while other calls run, since an embedded stack would end those with the command.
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
        if is_still and was_still:  # Twice, so that the events which led here have been read.
            return
        was_still = is_still


def attend_to(job: Job, request: ToolRequested, *, asks: bool) -> None:
    """Ask for the answer to a call of one of the caller's tools, or else say how to give it."""
    if request.call_id in (each.call_id for each in job.requests):
        _ask(job, request) if asks else explain_requests([request])


def explain_requests(requests: Iterable[ToolRequested]) -> None:
    for request in requests:
        advice = f"toolcell answer {request.call_id} OUTPUT"
        console.note(f"Answer needed: {describe_call(request)}\n  {advice}", color="yellow")


def describe_call(request: ApprovalRequested | ToolRequested) -> str:
    """Nothing is cut or hidden: a person must see all that they respond to."""
    return spell_out(f"{request.full_name}({console.as_json(request.arguments)})")


def _ask(job: Job, request: ToolRequested) -> None:
    console.note(f"Answer needed: {describe_call(request)}", color="yellow")
    output = typer.prompt("Answer, or nothing to refuse", default="", show_default=False, err=True)
    error = None if output else typer.prompt("Reason for the model", default="No answer.", err=True)
    try:
        job.answer(request.call_id, output or None, error=error)
    except UsageError as refusal:  # Someone else has answered meanwhile.
        console.note(str(refusal), color="yellow")
