"""Loads a toolset: packs it, has a worker describe its tools, and saves the description."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from toolcell.client.callees import load_with_callees
from toolcell.client.pending import Archive, PendingWork
from toolcell.client.services import Services
from toolcell.client.toolset import AsyncToolset
from toolcell.coding import CodeTools
from toolcell_proto.calls import CallResult, ErrorKind, Load
from toolcell_proto.errors import LoadError, UnavailableError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.grants import parse_grants
from toolcell_proto.sessions import HIDDEN_TOOLS
from toolcell_proto.tools import Origin, ToolsetSource, ToolsetSpec
from toolcell_runtime.bundles import Options, pack
from toolcell_runtime.ledger.idempotency import digest, origin_of
from toolcell_runtime.telemetry import caller_context


class Loading:
    """Perform `work`, and give its result to `finish`."""

    def __init__(
        self,
        services: Services,
        source: ToolsetSource,
        archive: bytes,
        allow: Iterable[str],
        origin: Origin | None,
        manifest: str | None = None,
    ) -> None:
        self._services, self._archive = services, Archive(source.bundle, archive)
        self._source, self._grants, self._origin = source, parse_grants(allow), origin
        check_fields("toolset", [*source, ("grants", self._grants)])
        load = Load(
            id=services.new_id(),
            tenant=services.ledger.tenant,
            toolset=source,
            manifest=manifest,
            trace=caller_context(),
        )
        self.work = PendingWork(services, load, self._archive)

    def finish(self, result: CallResult) -> AsyncToolset:
        if error := result.error:
            raise (LoadError if error.kind is ErrorKind.FAILED else UnavailableError)(error.message)
        source = self._source
        tools = [tool for tool in result.output if not (source.has_kernel and tool["name"] in HIDDEN_TOOLS)]
        spec = ToolsetSpec(source=source, tools=tuple(tools), grants=self._grants, origin=self._origin)
        try:
            check_fields("toolset", [("tools", spec.tools)])
            for tool in spec.tools:
                check_fields(f"tool {tool.name}", tool)
        except UsageError as excess:
            raise LoadError(str(excess)) from None
        return AsyncToolset(self._services, spec, self._archive)


async def load_bundle(
    services: Services, source: ToolsetSource, archive: bytes, allow: Iterable[str], origin: Origin | None
) -> AsyncToolset:
    loading = Loading(services, source, archive, allow, origin)
    await services.offload(services.stack.expect_load, source)
    await services.start_roles("worker")
    toolset = loading.finish(await loading.work.perform())
    await services.ledger.save_toolset(toolset.id, toolset.spec)
    return toolset


async def load_path(
    services: Services, path: str | os.PathLike[str], allow: Iterable[str], options: Options
) -> AsyncToolset:
    source, archive = await services.offload(pack, Path(path), **options)
    return await load_bundle(services, source, archive, allow, origin_of(path))


async def load_code_tools(
    services: Services, tools: CodeTools, grants: Iterable[str], options: Options
) -> AsyncToolset:
    if tools.calls:
        load_code = partial(load_code_tools, services, grants=grants, options=options)
        load_file = partial(load_path, services, allow=[*grants, *tools.grants], options=Options())
        return await load_with_callees(services, tools, load_code, load_file)
    tools = tools.granted(grants)
    source, archive = await services.offload(tools.pack, **options)
    grants = parse_grants([*grants, *tools.grants])
    if not tools.is_session:
        return await load_bundle(services, source, archive, grants, None)
    # Every session and job loads these tools. The same source has the same description, so it is reused.
    name = digest([source.id, grants])
    if spec := await services.ledger.find_toolset(name):
        await services.start_roles("worker")
        return AsyncToolset(services, spec, Archive(source.bundle, archive))
    toolset = await load_bundle(services, source, archive, grants, None)
    await services.ledger.save_toolset(name, toolset.spec)
    return toolset
