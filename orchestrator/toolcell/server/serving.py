"""The server process."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable

import uvicorn

from toolcell.client.client import AsyncClient
from toolcell.client.services import Services
from toolcell.server.app import create_app
from toolcell.server.tokens import Tokens, keep_current
from toolcell_proto.errors import ToolcellError, UsageError
from toolcell_runtime.descriptors import allow_many_connections
from toolcell_runtime.ledger.stacks import adopt_jobs
from toolcell_runtime.settings import Settings

log = logging.getLogger(__name__)

_ADOPT_SECONDS = 1
_RETRY_SECONDS = 10
_ENDLESS = ("/events", "/changes")


def serve(settings: Settings, tokens: Tokens, host: str, port: int, on_ready: Callable[[int], None]) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` is given the port."""
    allow_many_connections()
    with _listen(host, port) as listener:
        asyncio.run(_serve(settings, tokens, listener, on_ready))


async def _serve(
    settings: Settings, tokens: Tokens, listener: socket.socket, on_ready: Callable[[int], None]
) -> None:
    async with AsyncClient(settings=settings) as client:
        await client.services.start_roles("worker", "orchestrator")
        config = uvicorn.Config(
            create_app(client, tokens),
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=round(settings.drain_seconds),
        )
        server = _Server(config)
        # After stopping, uvicorn raises the signal again. The default handler would skip closing the client.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        on_ready(listener.getsockname()[1])
        chores = [
            asyncio.create_task(each) for each in (_carry_on_jobs(client.services), keep_current(tokens))
        ]
        try:
            await server.serve([listener])
        finally:
            for chore in chores:
                chore.cancel()


async def _carry_on_jobs(services: Services) -> None:
    """On the embedded stack, run the jobs that an earlier server left, and replace a role that has died."""
    seconds = 0
    while services.stack.id:
        await asyncio.sleep(seconds)
        try:
            if await adopt_jobs(services.ledger.connection, services.stack.id):
                await services.start_roles("orchestrator", "worker")
            seconds = _ADOPT_SECONDS
        except ToolcellError as error:
            log.warning("%s", error)
            seconds = _RETRY_SECONDS


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let calls finish, but close event streams, which could last for days. Their readers can resume."""
        for connection in list(self.server_state.connections):
            if (scope := getattr(connection, "scope", None)) and scope["path"].endswith(_ENDLESS):
                connection.transport.close()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError is for a name that IDNA cannot encode.
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, each response waits 40 ms between its headers and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
