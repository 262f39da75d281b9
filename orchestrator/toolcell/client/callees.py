"""Loads code tools whose code can call other tools."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from toolcell.client.caller_tools import CallerTool, HasCallbacks
from toolcell.client.functions import load_functions
from toolcell.client.services import Services
from toolcell.client.toolset import AsyncToolset
from toolcell.coding import CodeTools
from toolcell.coding.stubs import write_stubs
from toolcell_proto.errors import UsageError
from toolcell_proto.grants import describe_missing
from toolcell_proto.precheck import types_only
from toolcell_proto.tools import ToolsetSpec
from toolcell_runner.authoring import tool_of


async def load_with_callees(
    services: Services,
    tools: CodeTools,
    load_code: Callable[[CodeTools], Awaitable[AsyncToolset]],
    load_file: Callable[[Path], Awaitable[AsyncToolset]],
) -> AsyncToolset:
    callees = await _gather(services, tools.calls, load_file)
    _check(callees, tools.is_session)
    for each in callees:
        if each.archive:  # It may have expired, or be another tenant's.
            await services.ledger.store_bundle(each.archive.digest, each.archive.data)
    specs = [tool for each in callees for tool in each.tools]
    toolset = await load_code(replace(tools, calls=(), stubs=await services.offload(write_stubs, specs)))
    calls = tuple(_without_texts(each.spec) for each in callees if each.tools)
    toolset = toolset.changed(calls=calls, approval_seconds=tools.approval_seconds)
    await services.ledger.save_toolset(toolset.id, toolset.spec)
    return toolset


async def _gather(
    services: Services, items: Sequence[object], load_file: Callable[[Path], Awaitable[AsyncToolset]]
) -> list[AsyncToolset]:
    toolsets, functions = [], []
    for item in items:
        if isinstance(inner := getattr(item, "inner", item), AsyncToolset):
            toolsets.append(inner)
        elif isinstance(item, CallerTool | HasCallbacks):
            kind = "a caller's tool" if isinstance(item, CallerTool) else "a sub-agent"
            raise UsageError(f"Code cannot call {kind}. Move it from calls= to the agent's tools=.")
        elif tool_of(item):
            functions.append(item)
        else:
            remedy = "Decorate it with @tool" if callable(item) else "Load a path with client.load(path)"
            raise UsageError(
                f"Code can call only toolsets and @tool functions, and {item!r:.200} is neither. {remedy}."
            )
    return toolsets + await load_functions(services, functions, load_file)


def _check(callees: Sequence[AsyncToolset], is_session: bool) -> None:
    names = Counter(tool.name for each in callees for tool in each.tools)
    if not names:
        raise UsageError("The toolsets in calls= have no tools. Give some, or leave it out.")
    for spec in (each.spec for each in callees):
        if spec.source.has_kernel or spec.calls:
            raise UsageError("Code cannot call a session's tools, or code tools that have calls= themselves.")
        for tool in spec.tools:
            if (count := names[tool.name]) > 1:
                raise UsageError(
                    f"calls= has {count} tools named {tool.name!r}. "
                    f"Leave one out, with without({tool.name!r})."
                )
            if refusal := describe_missing(tool, spec.grants):
                raise UsageError(refusal)
            if tool.permissions.filesystem and not (is_session or spec.workspace_id):
                raise UsageError(
                    f"{tool.name} uses the workspace, which a clean script cannot share before it ends. Use "
                    f"client.session(calls=...) or an Agent, or leave it out with without({tool.name!r})."
                )


def _without_texts(toolset: ToolsetSpec) -> ToolsetSpec:
    """Without descriptions and schemas, since it is sent with every cell and the stubs have them.

    The arguments' types stay, so that a call can be checked before a person is asked about it.
    """
    empty: dict[str, object] = {"description": "", "returns": None}
    tools = (
        tool.model_copy(update=empty | {"parameters": types_only(tool.parameters)}) for tool in toolset.tools
    )
    return toolset.model_copy(update={"tools": tuple(tools)})
