"""The jobs that were submitted with one `group`."""

from collections.abc import AsyncGenerator
from typing import Any

from pydantic import ValidationError

from toolcell.client.checks import check_label
from toolcell.client.exports import export_jobs
from toolcell.client.services import Services
from toolcell.client.wrappers import BlockingWrapper, blocking, iterating
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.jobs import JobStatus, Usage
from toolcell_proto.message import Message
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.deletion import delete_group
from toolcell_runtime.ledger.groups import (
    GroupBudget,
    GroupSummary,
    job_ids,
    list_groups,
    read_budget,
    read_group,
    write_budget,
)
from toolcell_runtime.ledger.retrying import retry_job
from toolcell_runtime.ledger.script import DamagedValueError

_PAGE = 200  # Redis serves nobody else while it describes a page.


class Retried(Message):
    retried: int
    skipped: dict[str, str]
    """Why each of the others was left as it is, by its id."""


class AsyncGroup:
    """A group exists while it has a job or a budget. Otherwise reading raises NotFoundError."""

    def __init__(self, services: Services, name: str) -> None:
        self._services = services
        self._ledger = services.ledger
        self.name = check_label("group", name)

    def __repr__(self) -> str:
        return f"<Group {self.name!r}>"

    async def summary(self) -> GroupSummary:
        """Its counts and its usage, at one moment."""
        return await read_group(self._ledger, self.name)

    async def counts(self) -> dict[JobStatus, int]:
        return (await self.summary()).counts

    async def usage(self) -> Usage:
        return (await self.summary()).usage

    async def budget(self) -> GroupBudget:
        return await read_budget(self._ledger, self.name)

    async def set_budget(self, *, max_cost: float | None = None, max_tokens: int | None = None) -> None:
        """Replace the budget, in US dollars and in tokens. It may be set before the first job."""
        try:
            budget = GroupBudget(max_cost=max_cost, max_tokens=max_tokens)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UsageError(f"A group's {fault['loc'][0]}: {fault['msg'].lower()}.") from None
        await write_budget(self._ledger, self.name, budget)

    async def retry(self, *, cancelled: bool = False) -> Retried:
        """Have each failed job go on from where it stopped, and with `cancelled` each cancelled one too."""
        await self.summary()
        retried, skipped = 0, {}
        # Failed jobs first, or a cancelled job that fails at once would be retried twice.
        for status in [JobStatus.FAILED, JobStatus.CANCELLED] if cancelled else [JobStatus.FAILED]:
            async for id in job_ids(self._ledger, self.name, status):
                try:
                    obstacle = await retry_job(self._ledger, id)
                except NotFoundError:
                    continue
                except DamagedValueError:
                    obstacle = "its records are damaged"
                if obstacle:
                    skipped[id] = obstacle
                    continue
                retried += 1
                if self._services.runs_jobs:  # Now, since later retries may wait for this one to make room.
                    await self._services.start_roles("orchestrator", "worker")
        return Retried(retried=retried, skipped=skipped)

    async def export(
        self, *, status: JobStatus | None = None, brief: bool = False
    ) -> AsyncGenerator[dict[str, Any], None]:
        """A record of each job, in the order of submission. `brief` leaves out its messages and calls."""
        await self.summary()
        async for record in export_jobs(self._services, self.name, status, brief=brief):
            yield record

    async def delete(self) -> int:
        """Cancel and delete all its jobs, and return how many. If this process dies, the roles finish it."""
        await self.summary()
        return await delete_group(self._ledger, self.name)


class Group(BlockingWrapper[AsyncGroup]):
    __doc__ = AsyncGroup.__doc__

    summary = blocking(AsyncGroup.summary)
    counts = blocking(AsyncGroup.counts)
    usage = blocking(AsyncGroup.usage)
    budget = blocking(AsyncGroup.budget)
    set_budget = blocking(AsyncGroup.set_budget)
    retry = blocking(AsyncGroup.retry)
    export = iterating(AsyncGroup.export)
    delete = blocking(AsyncGroup.delete)

    @property
    def name(self) -> str:
        return self.inner.name


async def newest_groups(ledger: LedgerClient, before: str | None, limit: int | None) -> list[GroupSummary]:
    before = None if before is None else check_label("group", before)
    groups: list[GroupSummary] = []
    while size := _PAGE if limit is None else max(0, min(_PAGE, limit - len(groups))):
        page = await list_groups(ledger, groups[-1].name if groups else before, size)
        groups += page
        if len(page) < size:
            break
    return groups
