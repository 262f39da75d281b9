"""A tenant's groups of jobs. The ledger keeps their sums in lua/usage.lua."""

from datetime import datetime
from typing import Any

from toolcell_proto.jobs import JobStatus, Usage
from toolcell_proto.message import Message
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.script import operation


class GroupSummary(Message):
    name: str
    created: datetime
    counts: dict[JobStatus, int]
    """How many of its jobs have each status."""
    usage: Usage
    """What its jobs have spent so far, including those that have since expired."""


async def read_group(ledger: LedgerClient, name: str) -> GroupSummary:
    return GroupSummary.model_validate_json(await _run(ledger, "read_group", group=name))


async def list_groups(ledger: LedgerClient, before: str | None, limit: int) -> list[GroupSummary]:
    rows = await _run(ledger, "list_groups", before=before, limit=limit)
    return [GroupSummary.model_validate_json(row) for row in rows]


async def _run(ledger: LedgerClient, name: str, **options: Any) -> Any:
    return await ledger.connection.send(
        operation(name, tenant=ledger.tenant, statuses=list(JobStatus), **options)
    )
