"""Turns an agent's `tools` into loaded toolsets."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from toolcell.client.blocking import Toolset
from toolcell.client.caller_tools import remedy_for
from toolcell.client.client import AsyncClient
from toolcell.client.functions import load_functions
from toolcell.client.toolset import AsyncToolset
from toolcell.coding import CodeTools
from toolcell_proto.errors import UsageError
from toolcell_runner.authoring import tool_of


async def gather_toolsets(
    client: AsyncClient, tools: Iterable[Any], allow: Sequence[str]
) -> list[AsyncToolset]:
    toolsets, functions = [], []
    for item in tools:
        if isinstance(item, Toolset | AsyncToolset):
            toolsets.append(item.inner if isinstance(item, Toolset) else item)
        elif isinstance(item, CodeTools):
            toolsets.append(await client.load(item.as_session(), allow=allow))
        elif tool_of(item):
            functions.append(item)
        else:
            raise UsageError(f"{item!r} is not a tool or a toolset. {remedy_for(item)}.")
    return toolsets + await load_functions(client.services, functions, partial(client.load, allow=allow))
