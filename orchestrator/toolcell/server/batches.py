"""Retrying, deleting and exporting jobs, and the budgets of groups."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Depends, Query
from pydantic import BaseModel, ConfigDict, Field

from toolcell.client.exports import export_jobs
from toolcell.client.group import Retried
from toolcell.server.routing import Client, Job, new_router
from toolcell_proto.jobs import JobStatus
from toolcell_runtime.ledger.groups import GroupBudget
from toolcell_runtime.ledger.status import JobSummary

router = new_router("batches")


class NewBudget(GroupBudget):
    model_config = ConfigDict(extra="forbid")  # A misspelt limit would otherwise remove the budget.


class Deleted(BaseModel):
    kept_by: list[str] = Field(
        description="Jobs that continued this one, and so still hold its conversation."
    )


@router.post("/jobs/{job_id}/retry")
async def retry_job(job: Job) -> JobSummary:
    """Have a failed or cancelled job go on from where it stopped. None of its calls is repeated."""
    await job.retry()
    return job.summary


@router.delete("/jobs/{job_id}")
async def delete_job(job: Job) -> Deleted:
    """Delete it with its events, messages and files. If it is running, it is cancelled first."""
    return Deleted(kept_by=await job.delete())


@router.post("/groups/{name:path}/retry")
async def retry_group(
    name: str, client: Client, cancelled: Annotated[bool, Query(description="Retry those too.")] = False
) -> Retried:
    """Retry each of the group's failed jobs."""
    return await client.group(name).retry(cancelled=cancelled)


@router.put("/groups/{name:path}/budget")
async def set_budget(name: str, body: NewBudget, client: Client) -> GroupBudget:
    """Replace the budget. It may be set before the group's first job."""
    await client.group(name).set_budget(max_cost=body.max_cost, max_tokens=body.max_tokens)
    return body


@router.delete("/groups/{name:path}", status_code=204)
async def delete_group(name: str, client: Client) -> None:
    """Delete all its jobs. That goes on if the caller hangs up."""
    await client.group(name).delete()


async def _known_group(client: Client, group: str | None = None) -> str | None:
    """Checked before the stream begins, while an error can still have its status."""
    return (await client.group(group).summary()).name if group else None


@router.get("/export")
async def export(
    client: Client,
    group: Annotated[str | None, Depends(_known_group)],
    status: JobStatus | None = None,
    brief: Annotated[bool, Query(description="Leave out the messages and the calls.")] = False,
) -> AsyncIterator[dict[str, Any]]:
    """One line of JSON for each job, oldest first."""
    async with aclosing(export_jobs(client.services, group, status, brief=brief)) as records:
        async for record in records:
            yield record
