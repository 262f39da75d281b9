"""Opening sessions and running code in them. A session's files are the workspace with its id."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.sse import EventSourceResponse

from toolcell.client.client import AsyncClient
from toolcell.client.following import OnOutput
from toolcell.client.session import AsyncSession
from toolcell.server.bodies import NewCell, NewCommand, NewSession
from toolcell.server.calls import call_events, while_connected
from toolcell.server.routing import Client, find_workspace, new_router
from toolcell.server.views import CallEvent, ResultView, SessionList, SessionView
from toolcell_proto.calls import CallResult

router = new_router("sessions")


async def _named_session(session_id: str, client: Client) -> AsyncSession:
    return await client.session(id=session_id)


Session = Annotated[AsyncSession, Depends(_named_session)]
_STREAM: dict[str, Any] = {"response_class": EventSourceResponse}


@router.post("/sessions", status_code=201)
async def open_session(request: Request, client: Client, body: NewSession | None = None) -> SessionView:
    """Start a sandbox that keeps its state between calls. It outlives this request and this server."""
    return await SessionView.of(await while_connected(request, _open(body or NewSession(), client)))


@router.get("/sessions")
async def list_sessions(client: Client) -> SessionList:
    """The tenant's open sessions, apart from those of jobs."""
    return SessionList(sessions=[await SessionView.of(session) for session in await client.sessions()])


@router.get("/sessions/{session_id}")
async def read_session(session: Session) -> SessionView:
    return await SessionView.of(session)


@router.delete("/sessions/{session_id}", status_code=204)
async def close_session(session: Session) -> None:
    """Cancel its calls and end its processes. Its workspace stays, until it is deleted or expires."""
    await session.close()


@router.post("/sessions/{session_id}/fork", status_code=201)
async def fork_session(request: Request, session: Session) -> SessionView:
    """An independent copy, with the same files, packages and variables, but no background processes."""
    return await SessionView.of(await while_connected(request, session.fork(keep=True)))


@router.post("/sessions/{session_id}/python")
async def run_python(request: Request, session: Session, body: NewCell) -> ResultView:
    """Run a cell and wait for it. Hanging up cancels it."""
    return ResultView.of(await while_connected(request, _run(session, body)))


@router.post("/sessions/{session_id}/python/stream", **_STREAM)
async def stream_python(request: Request, session: Session, body: NewCell) -> AsyncIterator[CallEvent]:
    """Run a cell, and send what it prints and then its result. Hanging up cancels it."""
    async with aclosing(call_events(request, lambda send: _run(session, body, send))) as events:
        async for event in events:
            yield event


@router.post("/sessions/{session_id}/shell")
async def run_shell(request: Request, session: Session, body: NewCommand) -> ResultView:
    """Run a command and wait for it. Hanging up cancels it."""
    return ResultView.of(await while_connected(request, _run(session, body)))


@router.post("/sessions/{session_id}/shell/stream", **_STREAM)
async def stream_shell(request: Request, session: Session, body: NewCommand) -> AsyncIterator[CallEvent]:
    """Run a command, and send what it prints and then its result. Hanging up cancels it."""
    async with aclosing(call_events(request, lambda send: _run(session, body, send))) as events:
        async for event in events:
            yield event


async def _open(body: NewSession, client: AsyncClient) -> AsyncSession:
    files = () if body.workspace is None else await find_workspace(body.workspace, client)
    return await client.session(**await body.as_options(client), files=files, keep=True)


async def _run(
    session: AsyncSession, body: NewCell | NewCommand, on_output: OnOutput | None = None
) -> CallResult:
    if isinstance(body, NewCell):
        return await session.run_python(body.code, timeout=body.timeout, on_output=on_output)
    return await session.run_shell(**body.arguments(), on_output=on_output)
