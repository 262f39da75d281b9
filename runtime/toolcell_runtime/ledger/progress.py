"""What a job's events do not tell: where each piece of its unfinished work is now."""

from typing import NamedTuple

from pydantic import Json

from toolcell_proto.events import Finished
from toolcell_proto.jobs import JobResult
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.replies import parse
from toolcell_runtime.ledger.script import operation
from toolcell_runtime.ledger.status import JobSummary, WorkStatus


class WorkProgress(WorkStatus):
    started_us: int = 0
    """When a role was given it, if one has it now."""


class Progress(NamedTuple):
    """All as it was at one moment, when `last_event_id` was the job's latest event."""

    summary: JobSummary
    work: list[WorkProgress]
    """The step, which has the job's id, and the calls that have been started."""
    last_event_id: str
    failure: JobResult | None
    """The result of a job that failed, without its messages."""


class _Reply(NamedTuple):
    summary: Json[JobSummary]
    work: list[Json[WorkProgress]]
    last_event_id: str
    last_event: bytes


async def read_progress(ledger: LedgerClient, job_id: str) -> Progress:
    command = operation("read_progress", tenant=ledger.tenant, job=job_id)
    summary, work, last_event_id, last_event = parse(_Reply, await ledger.connection.send(command))
    failure = Finished.model_validate_json(await ledger.unpack(last_event)).result if last_event else None
    return Progress(summary, work, last_event_id, failure)
