"""The jobs that were submitted with one `group`."""

from toolcell.client.checks import check_label
from toolcell.client.wrappers import BlockingWrapper, blocking
from toolcell_proto.jobs import JobStatus, Usage
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.groups import GroupSummary, list_groups, read_group

_PAGE = 200  # Redis serves nobody else while it describes a page.


class AsyncGroup:
    """A group exists from its first job until its last expires. Otherwise reading raises NotFoundError."""

    def __init__(self, ledger: LedgerClient, name: str) -> None:
        self._ledger = ledger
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


class Group(BlockingWrapper[AsyncGroup]):
    __doc__ = AsyncGroup.__doc__

    summary = blocking(AsyncGroup.summary)
    counts = blocking(AsyncGroup.counts)
    usage = blocking(AsyncGroup.usage)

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
