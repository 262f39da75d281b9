"""A tenant's groups of jobs. The ledger keeps their sums in lua/usage.lua."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from pydantic import Field

from toolcell_proto.jobs import JobStatus, Usage
from toolcell_proto.message import Message
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.script import key, operation

_PAGE = 500


class GroupBudget(Message):
    """Once a group has spent either, its jobs ask their model no more."""

    max_cost: float | None = Field(default=None, gt=0, le=10**9, allow_inf_nan=False)
    """In US dollars."""
    max_tokens: int | None = Field(default=None, ge=1, le=10**13)
    """Of input and output together."""


class GroupSummary(Message):
    name: str
    created: datetime
    counts: dict[JobStatus, int]
    """How many of its jobs have each status."""
    usage: Usage
    """What its jobs have spent so far, including those that have since expired."""
    budget: GroupBudget = GroupBudget()


async def read_group(ledger: LedgerClient, name: str) -> GroupSummary:
    return GroupSummary.model_validate_json(await _run(ledger, "read_group", group=name))


async def list_groups(ledger: LedgerClient, before: str | None, limit: int) -> list[GroupSummary]:
    rows = await _run(ledger, "list_groups", before=before, limit=limit)
    return [GroupSummary.model_validate_json(row) for row in rows]


async def read_budget(ledger: LedgerClient, name: str) -> GroupBudget:
    text = await ledger.connection.send(("HGET", key("group", ledger.tenant, name), "budget"))
    return GroupBudget.model_validate_json(text or "{}")


async def write_budget(ledger: LedgerClient, name: str, budget: GroupBudget) -> None:
    options = {"tenant": ledger.tenant, "stack": ledger.stack_id, "retention": ledger.retention_seconds}
    text = budget.model_dump_json(exclude_none=True)
    await ledger.connection.send(operation("set_budget", text, group=name, **options))


async def job_ids(
    ledger: LedgerClient, group: str | None, status: str | None, newest: int | None = None
) -> AsyncIterator[str]:
    """Oldest first, and each at most once, even if jobs enter and leave the list meanwhile."""
    send, name, start = ledger.connection.send, key("jobs", ledger.tenant, status or "", group or ""), b"-inf"
    if newest and (first := await send(("ZRANGE", name, -newest, -newest, "WITHSCORES"))):
        start = first[1]
    while page := await send(("ZRANGE", name, start, "+inf", "BYSCORE", "LIMIT", 0, _PAGE, "WITHSCORES")):
        for id in page[::2]:
            yield id.decode()
        start = b"(" + page[-1]


async def _run(ledger: LedgerClient, name: str, **options: Any) -> Any:
    command = operation(name, tenant=ledger.tenant, statuses=list(JobStatus), **options)
    while (reply := await ledger.connection.send(command)) is None:
        pass  # The ledger is counting the jobs that an earlier version stored.
    return reply
