"""One connection's sessions: that of the code tools, and one for each MCP server that keeps state."""

import asyncio
from collections.abc import Awaitable, Callable

from toolcell.client.toolset import AsyncToolset
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import NotFoundError
from toolcell_proto.sessions import Lost
from toolcell_proto.tools import ToolsetSpec

_RENEWED = Lost(
    message="The session was closed or had reached the end of its life, so this call ran in a new one. The "
    "workspace's files are kept. Variables, processes and all other state are gone."
)


class Sessions:
    """A session works on the workspace that has its id, so the code tools' takes the connection's."""

    def __init__(self, workspace_id: str | None) -> None:
        self._workspace_id = workspace_id
        self._open: dict[AsyncToolset, AsyncToolset] = {}
        """For each toolset that has been called, the same toolset in its session."""
        self._callees: list[AsyncToolset] = []
        """The MCP servers that cells call, each in its session."""
        self._opening = asyncio.Lock()

    async def call(
        self, toolset: AsyncToolset, call: Callable[[AsyncToolset], Awaitable[CallResult]]
    ) -> CallResult:
        """Make the call, in the toolset's session if it is of a kind that has one."""
        if toolset.spec.source.lifetime == "call":
            return await call(toolset)
        bound = await self._bind(toolset, None)
        try:
            return await call(bound)
        except NotFoundError:  # The call was refused, so nothing has run.
            result = await call(await self._bind(toolset, bound))
            return result.model_copy(update={"lost": _RENEWED})

    async def close(self) -> None:
        for toolset in (*self._open.values(), *self._callees):
            services, id = toolset.services, str(toolset.spec.session_id)
            # `close_session` also waits for the worker's last commit, after which the workspace is final.
            await (services.close_session if id == self._workspace_id else services.ledger.end_session)(id)

    async def _bind(self, toolset: AsyncToolset, ended: AsyncToolset | None) -> AsyncToolset:
        async with self._opening:
            if self._open.get(toolset) is ended:
                ledger = toolset.services.ledger
                id = (toolset.spec.source.has_kernel and self._workspace_id) or toolset.services.new_id()
                if ended:  # Its record must be gone before its id is used again.
                    await ledger.wait_until_released(id)
                    await ledger.end_session(id)
                calls = tuple([await self._bind_callee(toolset, each) for each in toolset.spec.calls])
                bound = toolset.changed(session_id=id, calls=calls)
                await ledger.create_session(id, bound.spec)
                self._open[toolset] = bound
            return self._open[toolset]

    async def _bind_callee(self, code: AsyncToolset, callee: ToolsetSpec) -> ToolsetSpec:
        if callee.source.lifetime == "call":
            return callee
        bound = AsyncToolset(code.services, callee).in_session(id := code.services.new_id())
        await code.services.ledger.create_session(id, bound.spec)
        self._callees.append(bound)
        return bound.spec
