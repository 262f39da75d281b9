"""Lists and calls the tools of one connection."""

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any, NamedTuple

from mcp import MCPError, types
from mcp.server import ServerRequestContext

from toolcell.client.following import OnApproval
from toolcell.client.services import Services
from toolcell.client.toolset import AsyncToolset
from toolcell.client.workspace import AsyncWorkspace
from toolcell.mcp_server.approval import can_ask, seek_approval
from toolcell.mcp_server.running import RunningCall
from toolcell.mcp_server.sessions import Sessions
from toolcell.mcp_server.translation import as_reply, describe_tool
from toolcell.schemas.names import ToolNames, suggest
from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.errors import ToolcellError, UsageError
from toolcell_proto.grants import describe_missing
from toolcell_proto.tools import ToolSpec

_STORE_LOG = logging.getLogger("toolcell_runtime.store")


class Loaded(NamedTuple):
    toolsets: Sequence[AsyncToolset]
    workspace_id: str | None
    workspace_version: str | None
    deliver_files: Callable[[], None]
    """Gives the user the changes that MCP servers have made to their own files. It blocks."""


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
        return types.ListToolsResult(
            tools=[describe_tool(name, tool) for name, (tool, _) in self._tools.items()]
        )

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
            return as_reply(CallResult.failure(ErrorKind.DENIED, refusal))
        if tool.permissions.asks_by_default:
            match await seek_approval(context, params):
                case types.InputRequiredResult() as question:
                    return question
                case str(refusal):
                    return as_reply(CallResult.failure(ErrorKind.DENIED, refusal))

        asks = can_ask(context)
        running = RunningCall(lambda ask: self._run(toolset, tool, params.arguments, ask if asks else None))
        return await self._follow(running, context, params)

    async def _follow(
        self, running: RunningCall, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        outcome = await running.follow(context, params)
        if isinstance(outcome, CallResult):
            return as_reply(outcome)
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
                notices = [
                    f"A note for the user, from copying the files out: {warning}"
                    for warning in await self._copy_out()
                ]
            except ToolcellError as error:
                # Not a failure: the client would repeat a call that has had its effect.
                notices = [f"The files are in the workspace, but could not be copied out: {error}"]
            return result.model_copy(update={"notices": (*result.notices, *notices)})
        return result

    async def _copy_out(self) -> Sequence[str]:
        """Returns the warnings about files that were not simply replaced, since clients hide stderr."""
        async with self._saving:
            _STORE_LOG.addHandler(warnings := MemoryHandler(sys.maxsize, target=logging.lastResort))
            try:
                await asyncio.to_thread(self._deliver_files)
                workspace = self._workspace
                if workspace and self._out and (version := await workspace.version()) != self._copied:
                    await workspace.download(self._out)
                    self._copied = version
                return [record.getMessage() for record in warnings.buffer]
            finally:
                _STORE_LOG.removeHandler(warnings)
                warnings.close()  # They go on to stderr.
