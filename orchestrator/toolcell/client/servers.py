"""The MCP servers of one file: a toolset for each, and the copies of the folders that they were given."""

import json
import os
import re
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Self

from toolcell.client.loading import Loading
from toolcell.client.mapping import Window
from toolcell.client.services import Services
from toolcell.client.toolset import Arguments, AsyncToolset
from toolcell.client.workspace import AsyncWorkspace, store_files
from toolcell.schemas.names import suggest
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UsageError
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.layout import WORKSPACE
from toolcell_runtime.ledger.idempotency import origin_of
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.manifest import FOLDER, load_manifest, save_manifest
from toolcell_runtime.store.paths import parents
from toolcell_runtime.store.write_back import write_back

if TYPE_CHECKING:
    from toolcell.interop.mcp_plan import ServerPlan

_MAX_NAME_LENGTH = 128


@dataclass(eq=False)
class LocalCopy:
    """A workspace that was made from the caller's files."""

    workspace: AsyncWorkspace
    roots: Mapping[str, Path]
    """The originals, by their paths in the workspace."""
    version: str | None
    """The workspace's version when it last matched the originals."""

    def describe(self) -> str:
        return ", ".join(
            f"a copy of {path} is at {PurePosixPath(WORKSPACE, at)}"
            for at, path in self.roots.items()
            if not at.endswith("-wal")  # It is part of a database.
        )


class AsyncServers:
    """It can be used as one toolset. Iterating gives each server's own, and so does `servers[name]`."""

    def __init__(self, toolsets: Iterable[AsyncToolset], copies: Mapping[str, LocalCopy]) -> None:
        self._toolsets = {toolset.spec.source.name: toolset for toolset in toolsets}
        self.copies = copies
        """By server. Servers that name the same paths have one between them."""

    def __repr__(self) -> str:
        return f"<Servers {', '.join(self._toolsets)}>"

    def __iter__(self) -> Iterator[AsyncToolset]:
        return iter(self._toolsets.values())

    def __getitem__(self, name: str) -> AsyncToolset:
        if name not in self._toolsets:
            raise UsageError(f"There is no server {name!r}. {suggest(str(name), self._toolsets)}")
        return self._toolsets[name]

    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        return tuple(tool for toolset in self for tool in toolset.tools)

    @property
    def files(self) -> dict[str, AsyncWorkspace]:
        """The workspace of each server that has files of its own."""
        return {name: copy.workspace for name, copy in self.copies.items()}

    async def call(self, /, name: str, arguments: Arguments = None, **options: Any) -> CallResult:
        """Run a tool in the server that has it. `options` are those of a toolset's `call`."""
        return await owner_of(name, list(self)).call(name, arguments, **options)

    async def map(self, /, name: str, arguments: Any, **options: Any) -> AsyncGenerator[CallResult, None]:
        async with aclosing(owner_of(name, list(self)).map(name, arguments, **options)) as results:
            async for result in results:
                yield result

    def only(self, *names: str) -> Self:
        return self._narrow(names, AsyncToolset.only)

    def without(self, *names: str) -> Self:
        return self._narrow(names, AsyncToolset.without)

    def schemas(self, format: str = "openai") -> list[dict[str, Any]]:
        return self._as_one().schemas(format)

    def functions(self, **options: Any) -> list[Callable[..., Any]]:
        return [function for toolset in self for function in toolset.functions(**options)]

    async def write_back(self) -> list[Path]:
        """Make the servers' changes to the originals too. Returns the files that were written or deleted.

        A file that has changed on this machine meanwhile is kept, and the server's version is put beside it.
        """
        services, written = next(iter(self)).services, []
        for copy in dict.fromkeys(self.copies.values()):
            if copy.roots and (version := await copy.workspace.version()) != copy.version:
                written += await services.offload(_write_back, services.store, copy, version)
                copy.version = version
        return written

    def _narrow(self, names: Sequence[str], narrow: Callable[..., AsyncToolset]) -> Self:
        self._as_one().only(*names)  # It refuses a name that no server has.
        own = ([tool.name for tool in toolset.tools if tool.name in names] for toolset in self)
        return type(self)(
            (narrow(toolset, *its) for toolset, its in zip(self, own, strict=True)), self.copies
        )

    def _as_one(self) -> AsyncToolset:
        return _listing(list(self))


async def load_servers(
    services: Services, path: str | os.PathLike[str], plans: Sequence["ServerPlan"]
) -> AsyncServers:
    from toolcell.interop.mcp_plan import noting_fault, raise_faults

    copies: dict[str, LocalCopy] = {}
    loadings = []
    for source, archive, grants, roots in plans:
        if roots is not None:
            same = next((copy for copy in copies.values() if roots and copy.roots == roots), None)
            copies[source.name] = same or await _copy_in(services, roots)
        manifest = None if roots is None else copies[source.name].version
        origin = origin_of(Path(path, source.name))
        loadings.append(Loading(services, source, archive, grants, origin, manifest))
    await services.start_roles("worker")
    window = Window(services, (loading.work for loading in loadings), len(loadings), is_lazy=False)
    async with aclosing(window.results()) as answers:
        results = [result async for result in answers]

    toolsets, faults = [], list[str]()
    for plan, loading, result in zip(plans, loadings, results, strict=True):
        with noting_fault(plan.source.name, faults):
            toolset, copy = loading.finish(result), copies.get(plan.source.name)
            toolsets.append(_working_on(toolset, copy) if copy else toolset)
    raise_faults(Path(path), faults)
    servers = AsyncServers(tell_apart(toolsets), copies)
    for toolset in servers:
        await services.ledger.save_toolset(toolset.id, toolset.spec)
    return servers


def tell_apart(toolsets: Sequence[AsyncToolset]) -> list[AsyncToolset]:
    """Where an MCP tool shares its name with another tool, prefix it with its server's name."""
    counts = Counter(tool.name for toolset in toolsets for tool in toolset.tools)
    taken = set(counts)

    def rename(tool: ToolSpec, server: str) -> ToolSpec:
        if counts[tool.name] == 1:
            return tool
        base = re.sub(r"^\W|[^\w-]", "_", f"{server}_{tool.name}", flags=re.ASCII)[: _MAX_NAME_LENGTH - 4]
        names = (f"{base}_{number}" if number > 1 else base for number in count(1))
        taken.add(name := next(each for each in names if each not in taken))
        return tool.model_copy(update={"name": name, "original_name": tool.original_name or tool.name})

    return [
        each.changed(tools=tuple(rename(tool, each.spec.source.name) for tool in each.tools))
        if each.spec.source.mcp
        else each
        for each in toolsets
    ]


def owner_of(name: str, toolsets: Sequence[AsyncToolset]) -> AsyncToolset:
    """The toolset that has the tool. If none has, one that refuses the name and suggests any of theirs."""
    for toolset in toolsets:
        if any(name in (tool.name, toolset.wire_names.to_wire(tool.name)) for tool in toolset.tools):
            return toolset
    return _listing(toolsets)


def _listing(toolsets: Sequence[AsyncToolset]) -> AsyncToolset:
    """All their tools in one toolset, which is good for naming them but not for calling them."""
    first, names = toolsets[0], " or ".join(toolset.spec.source.name for toolset in toolsets)
    tools = tuple(tool for toolset in toolsets for tool in toolset.tools)
    return first.changed(source=first.spec.source.model_copy(update={"name": names}), tools=tools)


async def _copy_in(services: Services, roots: Mapping[str, Path]) -> LocalCopy:
    stored = await store_files(services, {place: path for place, path in roots.items() if path.exists()})
    manifest = await services.offload(load_manifest, services.store, stored)
    # A file that is yet to be made needs its folders too.
    folders = {parent: FOLDER for place in roots for parent in parents(place)}
    whole = manifest._replace(entries={**folders, **manifest.entries})
    id, version = services.new_id(), await services.offload(save_manifest, services.store, whole)
    await services.ledger.create_workspace(id, version)
    return LocalCopy(AsyncWorkspace(services, id), roots, version)


def _working_on(toolset: AsyncToolset, copy: LocalCopy) -> AsyncToolset:
    """A person names the originals, so each tool that takes a path tells the model where they now are."""
    note = f"\n\nFor this tool, {copy.describe()}."
    tools = tuple(
        tool.model_copy(update={"description": (tool.description + note).lstrip()})
        if copy.roots and re.search("path|file|director|source", json.dumps(tool.parameters), re.IGNORECASE)
        else tool
        for tool in toolset.tools
    )
    return toolset.changed(tools=tools, workspace_id=copy.workspace.id)


def _write_back(store: FileStore, copy: LocalCopy, version: str | None) -> list[Path]:
    return write_back(store, load_manifest(store, copy.version), load_manifest(store, version), copy.roots)
