"""Commands that look at queued jobs and act on them."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from toolcell.cli import console
from toolcell.cli.answer import explain_requests
from toolcell.cli.connect import open_client
from toolcell.cli.options import AnyJob, Group, Json
from toolcell_proto.errors import UsageError

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient
    from toolcell.client.blocking import Job
    from toolcell_runtime.ledger.status import RoleStatus

Target = Annotated[
    str,
    Argument(
        metavar="CALL", help="A call's id, or the id of a job with one call waiting.", show_default=False
    ),
]
All = Annotated[bool, Option("--all", help="Decide every call that the job has waiting.")]


def jobs(
    group: Group = None,
    status: Annotated[
        str | None, Option("--status", help="queued, running, waiting, succeeded, failed or cancelled.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="How many. A table shows 50.")] = None,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Write results as JSON Lines, or - to print.")
    ] = None,
    brief: Annotated[bool, Option("--brief", help="Export neither messages nor calls.")] = False,
    json: Json = False,
) -> None:
    """List jobs, newest first, or export their results.

    \b
    Examples:
      toolcell jobs --status waiting
      toolcell jobs --group sums --export results.jsonl
    """
    with open_client() as client:
        if export:
            from toolcell.cli.bulk import export_results

            # A misspelt group or status must not overwrite the file with nothing.
            client.jobs(status=status, limit=0)
            if group:
                client.check_group(group)
            records = client.export(group=group, status=status, limit=limit, brief=brief)
            export_results(records, export, json=json)
            return
        shown = limit or (None if json else 50)
        found = client.jobs(group=group, status=status, limit=shown)
        if json:
            console.show_json([job.summary for job in found])
        elif found:
            rows = (_job_row(client, job) for job in found)
            console.show_table(("JOB", "STATUS", "AGE", "COST", "GROUP", "PROMPT"), rows)
            if len(found) == shown and not limit:
                console.note(f"These are the newest {shown}; --limit shows more.", dim=True)
        else:
            console.note("There are no such jobs." if group or status else "There are no jobs.")


def status(job: AnyJob = None, json: Json = False) -> None:
    """Say why a job waits, or show the roles, their sandboxes and the queues.

    \b
    Examples:
      toolcell status
      toolcell status 5f0c9a1e7b2d4c6a8e10
    """
    with open_client() as client:
        if job:
            _show_job(client, client.job(job), json)
        else:
            _show_stack(client, json)


def approve(call: Target, all: All = False, json: Json = False) -> None:
    """Let a waiting call run.

    \b
    Example:
      toolcell approve 5f0c9a1e7b2d4c6a8e10.1.0
    """
    _decide(call, all, json, approved=True)


def deny(
    call: Target,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Told to the model.")] = None,
    all: All = False,
    json: Json = False,
) -> None:
    """Refuse a waiting call. The model is told, and the job goes on.

    \b
    Example:
      toolcell deny 5f0c9a1e7b2d4c6a8e10.1.0 --reason "Keep that file."
    """
    _decide(call, all, json, approved=False, reason=reason)


def cancel(job: AnyJob = None, group: Group = None, json: Json = False) -> None:
    """End a job, or a whole group, and the tools that are running.

    \b
    Example:
      toolcell cancel 5f0c9a1e7b2d4c6a8e10
    """
    if bool(job) == bool(group):
        raise UsageError("Give either a job's id or --group NAME.")
    with open_client() as client:
        if group:
            client.check_group(group)
        found = [client.job(job)] if job else client.jobs(group=group)
        for each in found:
            each.cancel()
        statuses = [{"id": each.id, "status": each.status} for each in found]
    if json:
        console.show_json(statuses[0] if job else statuses)
    else:
        console.show_table(("JOB", "STATUS"), (tuple(row.values()) for row in statuses))


def _decide(target: str, every: bool, json: bool, *, approved: bool, reason: str | None = None) -> None:
    from toolcell.cli.follow import explain_approvals

    with open_client() as client:
        job = client.job(target.partition(".")[0])
        is_call = "." in target
        if is_call and every:
            raise UsageError(f"--all takes the job's id, {job.id}, and not a call's.")
        call_ids = [target] if is_call else [request.call_id for request in job.pending]
        if not call_ids:
            raise UsageError(f"Job {job.id} is {job.status}, with no call waiting for a decision.")
        if len(call_ids) > 1 and not every:
            explain_approvals(job.pending)
            raise UsageError(f"{len(call_ids)} calls are waiting. Name one, or pass --all.")
        for each in call_ids:
            job.approve(each) if approved else job.deny(each, reason)
        pending = job.pending
        record = {"job_id": job.id, "approved": approved, "calls": call_ids, "pending": pending}
        console.show_either(json, record, f"{'Approved' if approved else 'Denied'} {', '.join(call_ids)}.")
        explain_approvals(pending)
        if not pending and not client.status().roles:
            client.note_if_nothing_runs(job.id)


def _show_job(client: "CommandClient", job: "Job", json: bool) -> None:
    from toolcell.cli.follow import explain_approvals

    state = job.state()
    if json:
        waits = {"waiting": state.waiting, "pending": state.pending, "requests": state.requests}
        console.show_json(state.summary.model_dump(mode="json") | waits)
        return
    console.show(f"{job.id}: {state.summary.status}")
    if state.waiting:
        console.show(f"{state.waiting}, for {_age(state.waiting.since)}")
        if not (state.pending or state.requests or client.status().roles):
            client.note_if_nothing_runs(job.id)
    if state.summary.status.finished and not (result := job.result()).ok:
        console.show(f"{result.finish_reason}: {result.error or ''}")
    explain_approvals(list(state.pending))
    explain_requests(list(state.requests))


def _show_stack(client: "CommandClient", json: bool) -> None:
    stack = client.status()
    if json:
        console.show_json(stack)
        return
    if stack.roles:
        headings = ("ROLE", "HOST", "BUSY", "MEMORY", "SANDBOXES", "TOOLSETS", "QUEUES")
        console.show_table(headings, map(_role_row, stack.roles))
        for role in stack.roles:
            if role.outage:
                console.show(f"{role.id} is waiting for {role.outage}.")
    else:
        console.show("No worker or orchestrator is running. `toolcell up` starts one of each.")
    console.show()
    rows = ((q.name, q.depth, f"{q.oldest_seconds:.0f} s" if q.depth else "") for q in stack.queues)
    console.show_table(("QUEUE", "WAITING", "OLDEST"), rows)


def _job_row(client: "CommandClient", job: "Job") -> tuple[object, ...]:
    summary = job.summary
    failure = client.failure_of(job.id) if summary.status == "failed" else None
    return (
        job.id,
        f"failed: {failure.finish_reason}" if failure else summary.status,
        _age(summary.created),
        console.dollars(summary.usage.cost),
        summary.group or "",
        console.one_line(summary.title, 60),
    )


def _role_row(role: "RoleStatus") -> tuple[object, ...]:
    sandboxes, toolsets = sum(role.sandboxes.values()), len(role.sandboxes)
    memory = role.memory and f"{role.engine_used_bytes / 2**30:.1f}/{role.memory.budget_bytes / 2**30:.1f} GB"
    slots = f"{role.busy}/{role.slots}"
    return role.id, role.host, slots, memory or "", sandboxes, toolsets, " ".join(role.queues)


def _age(since: datetime) -> str:
    seconds = max(0, (datetime.now(UTC) - since).total_seconds())
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
