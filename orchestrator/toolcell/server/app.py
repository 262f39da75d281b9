"""The ASGI application."""

import asyncio
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from toolcell.client.client import AsyncClient
from toolcell.server import (
    batches,
    changes,
    files,
    groups,
    identity,
    jobs,
    search,
    sessions,
    timelines,
    toolsets,
)
from toolcell.server.access import PAGE_PREFIX, AccessControl
from toolcell.server.limits import MAX_JSON_BYTES
from toolcell.server.problems import Problem, explain_error, explain_invalid_request, is_operator, problem
from toolcell.server.routing import Client, new_router
from toolcell.server.tokens import Tokens
from toolcell.server.unserved import explain_unserved
from toolcell.server.views import RoleView, StatusView
from toolcell_proto.errors import ToolcellError

_PAGE = Path(__file__).with_name("page")
_HEALTH_SECONDS = 3

router = new_router("status")


@router.get("/status")
async def read_status(request: Request, client: Client) -> StatusView:
    """The roles and queues, which all tenants share."""
    status = await client.status()
    ordered = sorted(status.roles, key=lambda role: (role.name, role.id))
    roles = [RoleView.of(role, with_host=is_operator(request)) for role in ordered]
    return StatusView(
        tenant=client.services.ledger.tenant,
        model=client.services.settings.model,
        roles=roles,
        queues=status.queues,
        warnings=list(explain_unserved(status, starts_roles=bool(client.services.stack.id))),
    )


async def check_health(request: Request) -> JSONResponse:
    """Whether the server can reach Redis. It needs no token, and so tells nothing more."""
    try:
        async with asyncio.timeout(_HEALTH_SECONDS):
            await request.app.state.client.status()
    except (TimeoutError, ToolcellError):
        return problem(503, "Redis does not answer.")
    return JSONResponse({"status": "ok"})


async def _show_page() -> FileResponse:
    return FileResponse(_PAGE / "index.html")


def create_app(client: AsyncClient, tokens: Tokens) -> ASGIApp:
    app = FastAPI(
        title="toolcell",
        summary="Run a model's tool calls in sandboxes, from a queue.",
        version=version("toolcell"),
        docs_url=None,  # Those pages load their scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
        max_body_size=MAX_JSON_BYTES,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={ToolcellError: explain_error, RequestValidationError: explain_invalid_request},
    )
    app.state.client = client.over(client.services.impatient)  # Callers get 429, and do their own waiting.
    app.state.timelines = timelines.Timelines()
    documented = Security(HTTPBearer(auto_error=False))  # Only for OpenAPI: AccessControl checks tokens.
    for part in (
        toolsets.router,
        files.router,
        sessions.router,
        jobs.router,
        timelines.router,
        search.router,
        groups.router,
        batches.router,
        identity.router,
        changes.router,
        router,
    ):
        app.include_router(part, dependencies=[documented])
    app.get("/health", tags=["status"], responses={503: {"model": Problem}})(check_health)
    app.get("/", include_in_schema=False)(_show_page)
    app.mount(PAGE_PREFIX, StaticFiles(directory=_PAGE))
    return AccessControl(app, tokens)
