"""Serves toolsets to one MCP client. Each call goes through the queue to a sandbox, like any other."""

import asyncio
import signal
import threading
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from toolcell.client.following import OnApproval
from toolcell.client.services import Services
from toolcell.client.toolset import AsyncToolset
from toolcell.client.workspace import AsyncWorkspace
from toolcell.mcp_server.approval import can_ask, seek_approval
from toolcell.mcp_server.progress import with_progress
from toolcell.mcp_server.running import RunningCall
from toolcell.mcp_server.sessions import Sessions
from toolcell.schemas.names import ToolNames, suggest
from toolcell.schemas.portable import portable
from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.errors import ToolcellError, UsageError
from toolcell_proto.grants import describe_missing
from toolcell_proto.tools import ToolSpec
from toolcell_runtime.ledger.connection import AsyncConnection

_LAST_WORDS_SECONDS = 1


class Loaded(NamedTuple):
    toolsets: Sequence[AsyncToolset]
    workspace_id: str | None
    workspace_version: str | None
    deliver_files: Callable[[], None]
    """Gives the user the changes that MCP servers have made to their own files. It blocks."""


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
    threading.Thread(target=prepare, daemon=True).start()  # A daemon, so that a client that leaves ends it.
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
            loop.call_later(_LAST_WORDS_SECONDS, lines.put_nowait, "")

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


class ToolServer:
    """The workspace is shared by the connection's calls, and copied to `out` after each that changes it."""

    def __init__(self, services: Services, loaded: Loaded, out: Path | None) -> None:
        toolsets = [AsyncToolset(services, toolset.spec, toolset.archive) for toolset in loaded.toolsets]
        self._workspace = AsyncWorkspace(services, loaded.workspace_id) if loaded.workspace_id else None
        self._deliver_files = loaded.deliver_files
        self._out = out
        self._saving = asyncio.Lock()
        self._copied = loaded.workspace_version
        self._sessions = Sessions(loaded.workspace_id)
        self._paused: dict[str, RunningCall] = {}
        """The cells that wait for the client to bring an answer, by the id of the call that needs it."""
        owners: dict[str, AsyncToolset] = {}
        for toolset in toolsets:
            for tool in toolset.tools:
                if (first := owners.setdefault(tool.name, toolset)) is not toolset:
                    raise UsageError(
                        f"{first.spec.source.name} and {toolset.spec.source.name} both have a tool named "
                        f"{tool.name}. Rename one, or serve them apart."
                    )
        names = ToolNames(owners)  # The client passes these names to its model's provider.
        self._tools = {names.to_wire(tool.name): (tool, each) for each in toolsets for tool in each.tools}

    async def close(self) -> None:
        for running in self._paused.values():
            await running.cancel()
        await self._sessions.close()
        await self._copy_out()  # A background process may have written since the last call.

    def list(self) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_describe(name, tool) for name, (tool, _) in self._tools.items()])

    async def call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.request_state:  # Starting anew would repeat what the cell has done.
            if not (paused := self._paused.pop(params.request_state, None)):
                raise MCPError(types.INVALID_PARAMS, "No call is waiting for this answer.")
            return await self._follow(paused, context, params)
        if params.name not in self._tools:
            name = params.name[:200]
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {name!r}. {suggest(name, self._tools)}")
        tool, toolset = self._tools[params.name]
        if refusal := describe_missing(tool, toolset.spec.grants):  # Checked before asking a person.
            return _reply(CallResult.failure(ErrorKind.DENIED, refusal))
        if tool.permissions.asks_by_default:
            match await seek_approval(context, params):
                case types.InputRequiredResult() as question:
                    return question
                case str(refusal):
                    return _reply(CallResult.failure(ErrorKind.DENIED, refusal))

        asks = can_ask(context)
        running = RunningCall(lambda ask: self._run(toolset, tool, params.arguments, ask if asks else None))
        return await self._follow(running, context, params)

    async def _follow(
        self, running: RunningCall, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        outcome = await running.follow(context, params)
        if isinstance(outcome, CallResult):
            return _reply(outcome)
        self._paused[str(outcome.request_state)] = running
        return outcome

    async def _run(
        self, toolset: AsyncToolset, tool: ToolSpec, arguments: dict[str, Any] | None, ask: OnApproval | None
    ) -> CallResult:
        try:
            result = await self._sessions.call(
                toolset,
                lambda each: each.call(
                    tool.name, arguments, workspace=self._workspace, approved=True, on_approval=ask
                ),
            )
        except ToolcellError as error:
            return CallResult.failure(ErrorKind.UNAVAILABLE, str(error))
        has_own_files = any(each.workspace_id for each in (toolset.spec, *toolset.spec.calls))
        if result.files or (result.ok and has_own_files):  # A new folder is not among `files`.
            try:
                await self._copy_out()
            except ToolcellError as error:
                # Not a failure: the client would repeat a call that has had its effect.
                notice = f"The files are in the workspace, but could not be copied out: {error}"
                return result.model_copy(update={"notices": (*result.notices, notice)})
        return result

    async def _copy_out(self) -> None:
        async with self._saving:
            await asyncio.to_thread(self._deliver_files)
            if self._workspace and self._out and (version := await self._workspace.version()) != self._copied:
                await self._workspace.download(self._out)
                self._copied = version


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


def _describe(name: str, tool: ToolSpec) -> types.Tool:
    permissions = tool.permissions
    has_effects = permissions.network or permissions.filesystem is True or permissions.asks_by_default
    return types.Tool(
        name=name,
        description=tool.description,
        input_schema=portable(tool.parameters),
        annotations=types.ToolAnnotations(
            read_only_hint=not has_effects,
            destructive_hint=permissions.destructive,
            idempotent_hint=tool.idempotent,
            open_world_hint=bool(permissions.network or permissions.packages),
        ),
    )


def _reply(result: CallResult) -> types.CallToolResult:
    images = [
        types.ImageContent(data=b64encode(image.data).decode(), mime_type=image.media_type)
        for image in result.images
    ]
    # Older protocol versions allow only an object. An MCP server's output may repeat its images as base64.
    is_structured = isinstance(result.output, dict) and not (result.message and images)
    # A client may give its model only the structured content.
    notices = {"toolcell_notices": texts} if (texts := result.notices_for_model()) else {}
    return types.CallToolResult(
        content=[types.TextContent(text=result.for_model()), *images],
        structured_content=result.output | notices if is_structured else None,
        is_error=not result.ok,
    )
