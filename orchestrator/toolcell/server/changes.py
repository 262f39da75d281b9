"""One stream for all of a tenant's jobs."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import Header, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from toolcell.server.problems import describe_error
from toolcell.server.routing import Client, new_router
from toolcell.server.views import ProblemEvent
from toolcell_proto.errors import ToolcellError
from toolcell_proto.events import EVENT_ID_PATTERN

router = new_router("jobs")


@router.get("/changes", response_class=EventSourceResponse)
async def stream_changes(
    request: Request,
    client: Client,
    after: Annotated[str | None, Query(pattern=EVENT_ID_PATTERN, description="Begin after this id.")] = None,
    last_event_id: Annotated[
        str | None, Header(pattern=EVENT_ID_PATTERN, description="Overrides `after`.")
    ] = None,
) -> AsyncIterator[ServerSentEvent]:
    """`ready`, then a `status`, `pending` or `deleted` for each change. After a loss, a `gap`."""
    try:
        async with aclosing(client.changes(last_event_id or after)) as changes:
            async for change in changes:
                yield ServerSentEvent(id=change.id, data=change)
    except ToolcellError as error:
        status, detail = describe_error(request, error)
        yield ServerSentEvent(data=ProblemEvent(status=status, detail=detail))
