"""Commands that list jobs and cancel them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import TABLE_ROWS, AnyJob, Group, Json, check_job_or_group
from toolcell_proto.errors import UsageError

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient
    from toolcell.client.blocking import Job


def jobs(
    group: Group = None,
    status: Annotated[
        str | None, Option("--status", help="queued, running, waiting, succeeded, failed or cancelled.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help=f"How many. A table shows {TABLE_ROWS}.")
    ] = None,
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
    if brief and not export:
        raise UsageError("--brief is for --export FILE.")
    with open_client() as client:
        if export:
            from toolcell.cli.export import export_results

            # A misspelt group or status must not overwrite the file with nothing.
            client.jobs(status=status, limit=0)
            if group:
                client.check_group(group)
            records = client.export(group=group, status=status, limit=limit, brief=brief)
            export_results(records, export, json=json)
            return
        shown = limit or (None if json else TABLE_ROWS)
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


def cancel(job: AnyJob = None, group: Group = None, json: Json = False) -> None:
    """End a job, or a whole group, and the tools that are running.

    \b
    Example:
      toolcell cancel 5f0c9a1e7b2d4c6a8e10
    """
    check_job_or_group(job, group)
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


def _job_row(client: "CommandClient", job: "Job") -> tuple[object, ...]:
    summary = job.summary
    failure = client.failure_of(job.id) if summary.status == "failed" else None
    return (
        job.id,
        f"failed: {failure.finish_reason}" if failure else summary.status,
        console.age(summary.created),
        console.dollars(summary.usage.cost),
        summary.group or "",
        console.one_line(summary.title, 60),
    )
