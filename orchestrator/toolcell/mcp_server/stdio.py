"""Speaks MCP on stdin and stdout, from before the tools have loaded until the client leaves."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from toolcell.client.services import Services
from toolcell.mcp_server.progress import with_progress
from toolcell.mcp_server.tool_server import Loaded, ToolServer
from toolcell_proto.errors import ToolcellError
from toolcell_runtime.ledger.connection import AsyncConnection

_EXIT_DELAY_SECONDS = 1


def serve_toolsets(
    services: Services, load: Callable[[], Loaded], waiting: Callable[[], str], out: Path | None
) -> None:
    """Serve what `load` gets from a blocking client, over an async connection to the same ledger.

    The handshake is answered at once, since building an image takes longer than a client waits for that.
    Meanwhile `waiting` says what the load is waiting for.
    """
    connection = AsyncConnection(services.stack.redis_url)
    services = services.with_ledger(connection, services.ledger.tenant).telling(None)
    loading = Future[ToolServer]()

    def prepare() -> None:
        try:
            loading.set_result(ToolServer(services, load(), out))
        except Exception as error:
            loading.set_exception(error)

    async def serve() -> None:
        try:
            await _serve(asyncio.wrap_future(loading), waiting)
        finally:
            await connection.close()

    loading.set_running_or_notify_cancel()
    threading.Thread(target=prepare, daemon=True).start()  # A daemon, so that a load never delays the exit.
    asyncio.run(serve())


async def _serve(loading: "asyncio.Future[ToolServer]", waiting: Callable[[], str]) -> None:
    """Until stdin closes, SIGTERM or SIGINT comes, or the load fails. Running calls are then cancelled."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    async def loaded(context: ServerRequestContext[Any]) -> ToolServer:
        try:
            return await with_progress(context, loading, lambda: waiting() or "loading the tools")
        except ToolcellError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None

    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        return (await loaded(context)).list()

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        return await (await loaded(context)).call(context, params)

    def end_after_failure(_: object) -> None:
        if not loading.cancelled() and loading.exception():  # Requests that wait for it are told why first.
            loop.call_later(_EXIT_DELAY_SECONDS, lines.put_nowait, "")

    def end() -> None:
        loading.cancel()
        lines.put_nowait("")

    loading.add_done_callback(end_after_failure)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, end)
    server = Server("toolcell", version=version("toolcell"), on_list_tools=list_tools, on_call_tool=call_tool)
    try:
        async with stdio_server(_read_lines(lines)) as (incoming, outgoing):  # type: ignore[arg-type]
            await server.run(incoming, outgoing, server.create_initialization_options())
    finally:
        await asyncio.wait([loading])  # So a run with no input checks the tools, and builds their images.
        if not loading.cancelled():
            await loading.result().close()


async def _read_lines(lines: asyncio.Queue[str]) -> AsyncIterator[str]:
    """Stdin, until `lines` gets an empty one. The library's reader would keep the process from exiting."""
    loop = asyncio.get_running_loop()

    def read() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(OSError), open(0, encoding="utf-8-sig", errors="replace", closefd=False) as stdin:
                for line in stdin:
                    loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        yield line
