"""Turns an agent's `tools` into loaded toolsets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from toolcell.agent.reproducing import program_of, require_same_state
from toolcell.client.blocking import Toolset
from toolcell.client.client import AsyncClient
from toolcell.client.toolset import AsyncToolset
from toolcell.coding import CodeTools
from toolcell_proto.errors import LoadError, UsageError
from toolcell_runner.authoring import Tool, tool_of
from toolcell_runner.authoring.origin import Program


async def gather_toolsets(
    client: AsyncClient, tools: Iterable[Any], allow: Sequence[str]
) -> list[AsyncToolset]:
    toolsets = []
    functions: dict[Program, list[Tool]] = defaultdict(list)
    for item in tools:
        if isinstance(item, Toolset | AsyncToolset):
            toolsets.append(item.inner if isinstance(item, Toolset) else item)
        elif isinstance(item, CodeTools):
            toolsets.append(await client.load(item.as_session(), allow=allow))
        elif declared := tool_of(item):
            functions[await client.services.offload(program_of, declared, item)].append(declared)
        else:
            remedy = "Decorate it with @tool" if callable(item) else "Load a path with client.load(path)"
            raise UsageError(f"{item!r} is not a tool or a toolset. {remedy}.")

    for program, its_tools in functions.items():
        path, names = program.path, [tool.name for tool in its_tools]
        toolset = await client.load(path, allow=allow)
        if hidden := set(names) - {tool.name for tool in toolset.tools}:
            raise LoadError(
                f"Importing {path.name} in the sandbox does not define {min(hidden)}. "
                "Define it at the top level of the file, outside the `__main__` guard."
            )
        for each in its_tools:
            await require_same_state(each, program, toolset)
        toolsets.append(toolset.only(*names))
    return toolsets
