"""Groups of jobs, with their counts and usage."""

from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from toolcell.server.limits import MAX_JOBS_PER_PAGE
from toolcell.server.routing import Client, new_router
from toolcell_runtime.ledger.groups import GroupSummary

router = new_router("groups")


class GroupPage(BaseModel):
    groups: list[GroupSummary]
    next: str | None = Field(description="Pass it as `before` for the next page.")


@router.get("/groups")
async def list_groups(
    client: Client,
    before: Annotated[str | None, Query(description="The `next` of the previous page.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_JOBS_PER_PAGE)] = 50,
) -> GroupPage:
    """Newest first."""
    groups = await client.groups(before=before or None, limit=limit + 1)
    return GroupPage(groups=groups[:limit], next=groups[limit - 1].name if len(groups) > limit else None)


@router.get("/groups/{name:path}")  # A name may hold slashes.
async def read_group(name: str, client: Client) -> GroupSummary:
    return await client.group(name).summary()
