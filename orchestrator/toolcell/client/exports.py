"""A record of each job, for a file of results. Only one job is in memory at a time."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from toolcell.client.checks import check_label
from toolcell.client.job import AsyncJob
from toolcell.client.services import Services
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.events import AgentStarted, ApprovalDecided, Event, JobRetried, ToolCalled, ToolFinished
from toolcell_proto.jobs import JobStatus
from toolcell_runtime.ledger.groups import job_ids
from toolcell_runtime.ledger.script import DamagedValueError


async def export_jobs(
    services: Services,
    group: str | None = None,
    status: str | None = None,
    *,
    limit: int | None = None,
    brief: bool = False,
) -> AsyncGenerator[dict[str, Any], None]:
    """In the order of submission. `limit` keeps the newest, and `brief` leaves out messages and calls."""
    if status is not None and status not in list(JobStatus):
        raise UsageError(f"There is no status {status!r}. Choose from: {', '.join(JobStatus)}.")
    group = None if group is None else check_label("group", group)
    if limit is not None and limit < 1:
        return
    async for id in job_ids(services.ledger, group, status, limit):
        record = None
        with suppress(NotFoundError):  # It has expired or been deleted since it was listed.
            job = AsyncJob(services, (await services.ledger.read_job(id)).summary)
            try:
                record = await _record_of(job, brief)
            except DamagedValueError as error:
                record = {"job_id": id, "status": job.summary.status, "ok": False, "error": str(error)}
        if record:
            yield to_jsonable_python(record)


async def _record_of(job: AsyncJob, brief: bool) -> dict[str, Any]:
    summary, spec = job.summary, await job.spec()
    record: dict[str, Any] = {
        "job_id": job.id,
        "key": spec.key,
        "prompt": spec.prompt,
        "context": spec.context,
        "metadata": spec.metadata,
        "status": summary.status,
        "group": summary.group,
        "model": summary.model,
        "created": summary.created,
        "finished": summary.finished,
        "seconds": summary.finished and round((summary.finished - summary.created).total_seconds(), 3),
        "usage": summary.usage,
        "trace_id": job.trace_id,
    }
    if summary.status.finished and (result := await job.services.ledger.read_result(job.id)):
        left_out = {"job_id", "trace_id"} | ({"messages"} if brief else set())
        record |= {"ok": result.ok, **result.model_dump(mode="json", exclude=left_out)}
    if not brief:
        events = await job.history()
        attempts = 1 + sum(isinstance(event, JobRetried) for event in events)
        record |= {"attempts": attempts, "calls": _calls_in(events)}
    return record


def _calls_in(events: Sequence[Event]) -> list[dict[str, Any]]:
    calls: dict[str, dict[str, Any]] = {}
    made_ns = {}
    for event in events:
        if isinstance(event, ToolCalled):
            calls[event.call_id] = event.model_dump(include={"call_id", "name", "arguments", "parent_id"})
            made_ns[event.call_id] = event.time_ns
        elif isinstance(event, AgentStarted):
            calls[event.call_id]["job_id"] = event.job_id
        elif isinstance(event, ApprovalDecided) and event.call_id in calls:
            calls[event.call_id]["decision"] = event.model_dump(include={"approved", "by", "reason"})
        elif isinstance(event, ToolFinished) and event.call_id in calls:
            result, seconds = event.result, (event.time_ns - made_ns[event.call_id]) / 1e9
            calls[event.call_id].update(
                ok=result.ok, output=result.output, error=result.error, seconds=seconds
            )
    return list(calls.values())
