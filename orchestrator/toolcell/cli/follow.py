"""Showing a job as it runs, and asking for its approvals."""

import sys
import time
from pathlib import Path

import typer

from toolcell.cli import console
from toolcell.cli.attending import attend_to, events_while_moving
from toolcell.client.blocking import Job
from toolcell.client.job import OnApproval
from toolcell_proto import events
from toolcell_proto.grants import needed_grants
from toolcell_proto.jobs import JobResult


def approval_prompt() -> OnApproval | None:
    return _ask if sys.stdin.isatty() else None


def follow(job: Job, *, after: str | None = None, json: bool = False, is_own: bool = False) -> bool:
    """Show events, and say whether the job has ended.

    For its own job, a command asks for the caller's answers, or with no terminal leaves it waiting.
    """
    printing: set[str] = set()
    for event in events_while_moving(job) if is_own and not sys.stdin.isatty() else job.events(after):
        if json:
            console.show_json(event)
        else:
            _show_event(event, printing)
        if isinstance(event, events.ApprovalRequested) and not job.inner.on_approval:
            explain_approvals([each for each in job.pending if each.call_id == event.call_id])
        elif isinstance(event, events.ToolRequested):
            attend_to(job, event, asks=is_own and sys.stdin.isatty())
    return job.status.finished


def explain_approvals(pending: list[events.ApprovalRequested]) -> None:
    for request in pending:
        console.note(f"{describe_request(request)}\n  toolcell approve {request.call_id}", color="yellow")
        console.note(f"  toolcell deny {request.call_id} --reason TEXT", color="yellow")


def describe_request(request: events.ApprovalRequested) -> str:
    """The arguments are never cut: a person must see all that they agree to."""
    grants = ", ".join(needed_grants(request.permissions))
    call = f"{request.name}({console.as_json(request.arguments)})"
    return f"Approval needed: {call}\n  {request.reason}" + (f" It can use: {grants}." if grants else "")


def report_and_exit(job: Job, out: Path | None, *, json: bool = False) -> None:
    """Save the workspace, say how the job ended, and exit accordingly."""
    result = job.result()
    if out:
        console.note_saved(len(job.files.download(out)), out)
    if json:
        console.show_json(result_record(result))
    if not result.ok:
        console.note(f"The job ended with {result.finish_reason}. {result.error or ''}".strip(), color="red")
    spent = ", ".join(
        filter(None, [f"{result.usage.total_tokens} tokens", console.dollars(result.usage.cost)])
    )
    console.note(f"job {job.id}, {spent}, trace {_trace_of(job)}", dim=True)
    raise typer.Exit(0 if result.ok else 1)


def _trace_of(job: Job) -> str:
    """Its link, or else its id. A short job's spans may be a moment away."""
    deadline = time.monotonic() + 1
    while (
        (link := job.trace_link()).absent
        and link.absent.reason == "not_exported"
        and time.monotonic() < deadline
    ):
        time.sleep(0.05)
    return link.url or job.trace_id


def result_record(result: JobResult) -> dict[str, object]:
    return {"ok": result.ok, **result.model_dump(mode="json")}


def _ask(request: events.ApprovalRequested) -> bool | str:
    console.note(describe_request(request), color="yellow")
    if typer.confirm("Run it?", default=False, err=True):
        return True
    reason: str = typer.prompt("Reason for the model", default="", show_default=False, err=True)
    return reason or False


def _show_prints(text: str) -> None:
    if text:
        console.note("\n".join(f"  | {line}" for line in text.splitlines()), dim=True)


def _show_event(event: events.Event, printing: set[str]) -> None:
    """`printing` holds the calls whose prints were streamed. Other calls' prints come with the result."""
    match event:
        case events.Text():
            console.write(event.text)
        case events.StepFinished():
            console.end_line()
            if event.correction:
                console.note(console.one_line(f"The model is told: {event.correction}", 200), dim=True)
        case events.StepRestarted():
            console.note("The model's reply was cut off, and starts again.", color="yellow")
        case events.StepRetried():
            console.note(f"Asking again in {event.delay_seconds:.1f} s: {event.error}", color="yellow")
        case events.JobRetried():
            console.note(f"Retried after {event.finish_reason}. {event.error or ''}", color="yellow")
        case events.ToolCalled():
            console.note(console.one_line(f"> {event.name}({console.as_json(event.arguments)})", 200), "cyan")
        case events.ToolOutput():
            printing.add(event.call_id)
            _show_prints(event.text)
        case events.ToolRetried():
            console.note(f"  {event.name}: attempt {event.attempt} ended with {event.error.kind}", "yellow")
        case events.ToolFinished(result=result):
            if event.call_id not in printing:
                _show_prints(result.stdout + result.stderr)
            error = result.error
            outcome = f"{error.kind}: {error.message}" if error else console.result_text(result)
            console.note(console.one_line(f"< {event.name}: {outcome}", 200), "green" if result.ok else "red")
            console.note_notices(result)
        case events.ApprovalDecided():
            decision = "approved" if event.approved else "denied"
            console.note(f"  {event.name}: {decision} by {event.by}", dim=True)
