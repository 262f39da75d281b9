"""Showing a job as it runs, and asking for its approvals."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

import typer

from toolcell.cli import console
from toolcell.cli.attending import attend_to, describe_call, events_while_moving
from toolcell.cli.narrator import Narrator
from toolcell.client.blocking import Job
from toolcell.client.job import OnApproval
from toolcell_proto import events
from toolcell_proto.grants import needed_grants
from toolcell_runtime.ledger.connection import run_now


def approval_prompt() -> OnApproval | None:
    return _ask if sys.stdin.isatty() else None


def follow(job: Job, *, after: str | None = None, json: bool = False, is_own: bool = False) -> bool:
    """Show events, and say whether the job has ended.

    `is_own` is for a job that this command submitted. A terminal is then asked to answer the caller's
    tools. With no terminal, this returns once the job can only wait for a person.
    """
    narrator = Narrator(partial(_read_events, job))
    try:
        for event in events_while_moving(job) if is_own and not sys.stdin.isatty() else job.events(after):
            if json:
                console.show_json(event)
            else:
                narrator.show(event)
            if isinstance(event, events.ApprovalRequested) and not job.inner.on_approval:
                explain_approvals([each for each in job.pending if each.call_id == event.call_id])
            elif isinstance(event, events.ToolRequested):
                attend_to(job, event, asks=is_own and sys.stdin.isatty())
    finally:
        narrator.flush()
    return job.status.finished


def _read_events(top: Job, job_id: str, after: str) -> Iterator[events.Event]:
    while found := run_now(top.inner.services.ledger.read_events(job_id, after)):
        yield from found
        after = found[-1].id


def explain_approvals(pending: Iterable[events.ApprovalRequested]) -> None:
    for request in pending:
        console.note(f"{describe_request(request)}\n  toolcell approve {request.call_id}", color="yellow")
        console.note(f"  toolcell deny {request.call_id} --reason TEXT", color="yellow")


def describe_request(request: events.ApprovalRequested) -> str:
    grants = ", ".join(needed_grants(request.permissions))
    call = describe_call(request)
    text = f"Approval needed: {call}\n  {request.reason}" + (f" It can use: {grants}." if grants else "")
    if request.deadline:
        text += f" It is denied at {datetime.fromtimestamp(request.deadline).astimezone():%X} unless decided."
    return text


def report_and_exit(job: Job, out: Path | None, *, json: bool = False) -> None:
    """Save the workspace, say how the job ended, and exit accordingly."""
    result = job.result()
    if out:
        with console.saving_files(job.id):
            console.note_saved(len(job.files.download(out)), out)
    if json:
        console.show_json(console.result_record(result))
    if not result.ok:
        console.note(f"The job ended with {result.finish_reason}. {result.error or ''}".strip(), color="red")
    spent = ", ".join(
        filter(None, [f"{result.usage.total_tokens} tokens", console.dollars(result.usage.cost)])
    )
    console.note(f"job {job.id}, {spent}, trace {_trace_of(job)}", dim=True)
    raise typer.Exit(0 if result.ok else 1)


def _trace_of(job: Job) -> str:
    """The trace's link, or else its id. It waits a second for spans that are still being exported."""
    deadline = time.monotonic() + 1
    while (
        (link := job.trace_link()).absent
        and link.absent.reason == "not_exported"
        and time.monotonic() < deadline
    ):
        time.sleep(0.05)
    return link.url or job.trace_id


def _ask(request: events.ApprovalRequested) -> bool | str:
    console.note(describe_request(request), color="yellow")
    if typer.confirm("Run it?", default=False, err=True):
        return True
    reason: str = typer.prompt("Reason for the model", default="", show_default=False, err=True)
    return reason or False
