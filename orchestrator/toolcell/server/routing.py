"""What the routes share: the tenant's client, the things that a path names, and how bodies are read."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.routing import APIRoute
from opentelemetry import context, propagate

from toolcell.client.client import AsyncClient
from toolcell.client.job import AsyncJob
from toolcell.client.workspace import AsyncWorkspace
from toolcell.server.large_json import Turn, read_body
from toolcell.server.problems import DOCUMENTED
from toolcell_proto.errors import NotFoundError, ToolcellError

_CHECK_SECONDS = 1
_ANSWER_SECONDS = 3


async def _tenants_client(request: Request) -> AsyncClient:
    """The one way from a route to the ledger, so a route cannot reach another tenant's work."""
    client: AsyncClient = request.app.state.client
    return client.for_tenant(request.scope["tenant"])


Client = Annotated[AsyncClient, Depends(_tenants_client)]


async def _named_job(job_id: str, client: Client) -> AsyncJob:
    return await client.job(job_id)


async def find_workspace(workspace_id: str, client: Client) -> AsyncWorkspace:
    """That of an open session has what its background processes wrote, and reaches absolute paths."""
    with suppress(NotFoundError):
        return (await client.session(id=workspace_id)).files
    return await client.workspace(id=workspace_id)


Job = Annotated[AsyncJob, Depends(_named_job)]
Workspace = Annotated[AsyncWorkspace, Depends(find_workspace)]
IdempotencyKey = Annotated[
    str | None,
    Header(alias="Idempotency-Key", description="A repeat gives the first answer, and runs nothing again."),
]


def tenants_turn(request: Request) -> Turn:
    client: AsyncClient = request.app.state.client
    return client.services.ledger.connection.in_order(f"JSON of {request.scope['tenant']}")


class _StrictRequest(Request):
    async def json(self) -> Any:
        try:
            return await read_body(await self.body(), tenants_turn(self))
        except ValueError as error:
            raise HTTPException(400, f"The body is {error}.") from None


@asynccontextmanager
async def _unless_redis_is_away(request: Request) -> AsyncIterator[None]:
    """A request usually outlasts a restart of Redis. A browser cannot spare a connection for so long."""
    connection = request.app.state.client.services.ledger.connection

    async def watch() -> None:
        with suppress(TimeoutError, ToolcellError):
            while True:
                await asyncio.sleep(_CHECK_SECONDS)
                await asyncio.wait_for(connection.send(("TIME",), patience_seconds=0), _ANSWER_SECONDS)
        limit.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as limit:
            yield
    except TimeoutError:
        raise HTTPException(503, "Redis does not answer.") from None
    finally:
        watcher.cancel()


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_in_callers_trace(request: Request) -> Response:
            token = context.attach(propagate.extract(request.headers))
            try:
                fails_fast = request.method == "GET" and request.headers.get("prefer") == "fail-fast"
                async with _unless_redis_is_away(request) if fails_fast else nullcontext():
                    return await handle(_StrictRequest(request.scope, request.receive))
            finally:
                context.detach(token)

        return handle_in_callers_trace


def new_router(tag: str) -> APIRouter:
    return APIRouter(prefix="/v1", tags=[tag], route_class=_Route, responses=DOCUMENTED)
