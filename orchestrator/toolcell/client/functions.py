"""Loads the files that define a program's own `@tool` functions."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from toolcell.client.reproducing import program_of, require_same_state
from toolcell.client.services import Services
from toolcell.client.toolset import AsyncToolset
from toolcell_proto.errors import LoadError
from toolcell_runner.authoring import Tool, tool_of
from toolcell_runner.authoring.origin import Program


async def load_functions(
    services: Services, functions: Iterable[Any], load: Callable[[Path], Awaitable[AsyncToolset]]
) -> list[AsyncToolset]:
    """A toolset for each file, with only these of its tools."""
    toolsets = []
    by_program: dict[Program, list[Tool]] = defaultdict(list)
    for function in functions:
        declared = tool_of(function)
        assert declared
        by_program[await services.offload(program_of, declared, function)].append(declared)
    for program, its_tools in by_program.items():
        path, names = program.path, [tool.name for tool in its_tools]
        toolset = await load(path)
        if hidden := set(names) - {tool.name for tool in toolset.tools}:
            raise LoadError(
                f"Importing {path.name} in the sandbox does not define {min(hidden)}. "
                "Define it at the top level of the file, outside the `__main__` guard."
            )
        for each in its_tools:
            await require_same_state(each, program, toolset)
        toolsets.append(toolset.only(*names))
    return toolsets
