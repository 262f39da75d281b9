"""Has a worker describe a toolset."""

from collections.abc import Iterable

from toolcell.client.pending import Archive, PendingWork
from toolcell.client.services import Services
from toolcell.client.toolset import AsyncToolset
from toolcell_proto.calls import CallResult, ErrorKind, Load
from toolcell_proto.errors import LoadError, UnavailableError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.grants import parse_grants
from toolcell_proto.sessions import HIDDEN_TOOLS
from toolcell_proto.tools import Origin, ToolsetSource, ToolsetSpec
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
