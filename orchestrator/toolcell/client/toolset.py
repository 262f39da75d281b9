"""A loaded toolset: calling its tools, and offering them to other frameworks."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from functools import cached_property
from itertools import count
from typing import Any, Protocol, Self

from pydantic_core import PydanticSerializationError, from_json, to_json

from toolcell.client.checks import check_context, check_label
from toolcell.client.following import Follower, OnApproval, OnOutput
from toolcell.client.mapping import CALLS_AHEAD, Prepared, Window
from toolcell.client.pending import Archive, PendingWork
from toolcell.client.services import Services
from toolcell.coding.checks import check_seconds
from toolcell.loop.callees import callees_of
from toolcell.schemas.names import ToolNames, suggest
from toolcell_proto.calls import Call, CallResult, ErrorKind
from toolcell_proto.errors import UsageError
from toolcell_proto.grants import describe_missing
from toolcell_proto.limits import MAX_ARGUMENTS_BYTES, MB
from toolcell_proto.tools import ToolsetSpec, ToolSpec
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.idempotency import KeyUse, digest
from toolcell_runtime.telemetry import caller_context

Arguments = Mapping[str, Any] | str | None


class HasId(Protocol):
    @property
    def id(self) -> str: ...


class AsyncToolset:
    def __init__(self, services: Services, spec: ToolsetSpec, archive: Archive | None = None) -> None:
        self.services = services
        self.spec = spec
        self.archive = archive
        self._tools = {tool.name: tool for tool in spec.tools}

    def __repr__(self) -> str:
        return f"<Toolset {self.spec.source.name}: {', '.join(self._tools)}>"

    @cached_property
    def id(self) -> str:
        """Finds the toolset as it was loaded, with its grants, through `client.toolset` in any process."""
        return hashlib.sha256(self.spec.model_dump_json(exclude={"origin"}).encode()).hexdigest()[:20]

    @property
    def tools(self) -> tuple[ToolSpec, ...]:
        return self.spec.tools

    @cached_property
    def wire_names(self) -> ToolNames:
        return ToolNames(self._tools)

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        workspace: HasId | None = None,
        context: Mapping[str, Any] | None = None,
        key: str | None = None,
        approved: bool = False,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        on_approval: OnApproval | None = None,
    ) -> CallResult:
        """Run one tool in a sandbox. A failure is a result, not an exception.

        `arguments` is a mapping or a model's JSON text. The same call with the same `key` gives the first
        result, and a different one raises KeyClashError. `approved` says that a person has agreed, for a
        tool that asks for that. `timeout` is in seconds, and at most the tool's own. `on_output` is given
        what the tool prints, while it runs. `on_approval` decides on the calls that `run_python`'s code makes
        and that need approval. Without it, they are denied.
        """
        if not (on_output is None or callable(on_output)):
            raise UsageError("on_output is a function, which is given each piece of output.")
        if not (on_approval is None or callable(on_approval)):
            raise UsageError(
                "on_approval is a function, which is given each request and returns True to approve."
            )
        call = self.prepare(
            name, arguments, key, workspace, context, approved, timeout, on_output, on_approval
        )
        return call if isinstance(call, CallResult) else await call.perform()

    async def map(
        self,
        name: str,
        arguments: Iterable[Arguments] | AsyncIterable[Arguments],
        *,
        workspace: HasId | None = None,
        context: Mapping[str, Any] | None = None,
        key: str | None = None,
        approved: bool = False,
        timeout: float | None = None,
        ahead: int = CALLS_AHEAD,
    ) -> AsyncGenerator[CallResult, None]:
        """Call one tool with each of any number of arguments, and give the results in the same order.

        Up to `ahead` calls are submitted before their results are taken. Leaving the loop cancels them. With
        a `key`, each call has a key made of that and its position. The other options are those of `call`.
        """
        is_async = isinstance(arguments, AsyncIterable)
        if isinstance(arguments, str | bytes | Mapping) or not (is_async or isinstance(arguments, Iterable)):
            raise UsageError('map takes the arguments of many calls, as in map("add", [{"a": 1}, {"a": 2}]).')
        if hasattr(arguments, "columns"):
            raise UsageError('To call a tool with each row of a frame, pass frame.to_dict("records").')
        if is_async and isinstance(self.services.ledger.connection, BlockingConnection):
            raise UsageError("An async iterable needs an AsyncClient.")
        if not (isinstance(ahead, int) and ahead > 0):
            raise UsageError(f"ahead is {ahead!r}. Give a whole number, above 0.")
        key, positions = None if key is None else check_label("key", key), count()

        def prepare(each: Arguments) -> Prepared:
            own_key = key and digest([key, next(positions)])
            return self.prepare(name, each, own_key, workspace, context, approved, timeout)

        calls: Iterator[Prepared] | AsyncIterable[Prepared]
        if isinstance(arguments, AsyncIterable):
            calls = (prepare(each) async for each in arguments)
        else:
            calls = (prepare(each) for each in arguments)
        window = Window(self.services, calls, ahead, is_lazy=not isinstance(arguments, list | tuple))
        async with aclosing(window.results()) as results:
            async for result in results:
                yield result

    def prepare(
        self,
        name: str,
        arguments: Arguments,
        key: str | None,
        workspace: HasId | None,
        context: Mapping[str, Any] | None,
        approved: bool,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        on_approval: OnApproval | None = None,
    ) -> Prepared:
        """The call, ready to be submitted, or the result that refuses it."""
        workspace_id, session_id = self._workspace_id(workspace), self.spec.session_id
        if isinstance(tool := self.find_tool(name, approved), CallResult):
            return tool
        try:
            text = _as_json_text(arguments)
        except (PydanticSerializationError, ValueError) as error:
            return CallResult.failure(ErrorKind.INVALID_ARGUMENTS, f"The arguments cannot be sent: {error}")
        call = Call(
            id=self.services.new_id(key, "call", tool.name, *filter(None, [session_id])),
            tenant=self.services.ledger.tenant,
            toolset=self.spec.source,
            tool=tool if timeout is None else _with_timeout(tool, timeout),
            arguments=text,
            grants=self.spec.grants,
            context=check_context(context),
            workspace_id=workspace_id if tool.permissions.filesystem else None,
            session_id=session_id,
            streams=on_output is not None,
            callees=callees_of(self.spec, {}, can_ask=on_approval is not None),
            trace=caller_context(),
        )
        follower = Follower(on_output, on_approval) if on_output or (on_approval and call.is_parent) else None
        # Each load makes a server's own workspace anew, so that is no part of the request.
        request = call.model_copy(update={"workspace_id": None}) if self.spec.workspace_id else call
        key_use = None if key is None else KeyUse.of(key, request, self.spec)
        call = key_use.apply_to(call) if key_use else call
        return PendingWork(self.services, call, self.archive, key_use, follower)

    def find_tool(self, name: str, approved: bool) -> ToolSpec | CallResult:
        """The tool, or the result that refuses every call of it."""
        tool = self._tools.get(name) or self._tools.get(self.wire_names.from_wire(name))
        if tool is None:
            return CallResult.failure(ErrorKind.UNKNOWN_TOOL, self._no_such_tool(name))
        refusal = describe_missing(tool, self.spec.grants) or _lacks_approval(tool, approved)
        return CallResult.failure(ErrorKind.DENIED, refusal) if refusal else tool

    def in_session(self, id: str) -> Self:
        """The same toolset, with every call in this session. The ledger must be told of a new one."""
        return self.changed(session_id=id)

    def changed(self, **fields: Any) -> Self:
        """The same toolset, with these fields of its spec replaced."""
        return type(self)(self.services, self.spec.model_copy(update=fields), self.archive)

    def only(self, *names: str) -> Self:
        """The same toolset with just these tools."""
        return self._narrow(names, keep=True)

    def without(self, *names: str) -> Self:
        """The same toolset without these tools."""
        return self._narrow(names, keep=False)

    def schemas(self, format: str = "openai") -> list[dict[str, Any]]:
        """The tools as a provider's API wants them: `openai`, `openai-responses`, `anthropic` or `gemini`."""
        from toolcell.interop.schemas import provider_schemas

        return provider_schemas(self.tools, self.wire_names, format)

    def functions(self, **options: Any) -> list[Callable[..., Any]]:
        """A typed function for each tool, for other frameworks. `options` are those of `call`."""
        from toolcell.interop.functions import as_functions

        return as_functions(self.tools, self.wire_names, self.call, options)

    def _narrow(self, names: Iterable[str], *, keep: bool) -> Self:
        for name in names:
            if not isinstance(name, str):
                raise UsageError('Give each name as an argument of its own, as in only("add", "subtract").')
            if name not in self._tools:
                raise UsageError(self._no_such_tool(name))
        return self.changed(tools=tuple(tool for tool in self.tools if (tool.name in names) == keep))

    def _workspace_id(self, workspace: HasId | None) -> str | None:
        if workspace is not None and not hasattr(workspace, "id"):
            raise UsageError(
                f"{workspace!r} is not a workspace. Make one with client.workspace(files=[...])."
            )
        if not self.spec.source.has_kernel:
            return self.spec.workspace_id or (workspace.id if workspace else None)
        if not self.spec.session_id:
            raise UsageError("These tools run only in a job or a session. Open one with client.session().")
        if workspace and workspace.id != self.spec.session_id:
            raise UsageError(
                "A session's tools work on the session's own files. Leave out workspace=, and add files with "
                "session.files.write() or client.session(files=[...])."
            )
        return self.spec.session_id

    def _no_such_tool(self, name: str) -> str:
        return f"{self.spec.source.name} has no tool {name[:200]!r}. {suggest(name[:200], self._tools)}"


def _with_timeout(tool: ToolSpec, timeout: float) -> ToolSpec:
    if check_seconds(timeout) > tool.timeout_seconds:
        raise UsageError(
            f"timeout is {timeout:g} seconds, and this tool may run for {tool.timeout_seconds:g} at most. "
            "Raise that where it is set: in @tool, code_tools(), client.session() or POST /v1/sessions."
        )
    return tool.model_copy(update={"timeout_seconds": float(timeout)})


def _lacks_approval(tool: ToolSpec, approved: bool) -> str | None:
    if approved is True or not tool.permissions.asks_by_default:
        return None
    return f"{tool.name} needs a person's approval. Pass approved=True, or --approved on the command line."


def _as_json_text(arguments: Arguments) -> str:
    if isinstance(arguments, Mapping):
        arguments = dict(arguments)
    arguments = {} if arguments is None else arguments
    data = arguments.encode() if isinstance(arguments, str) else to_json(arguments, fallback=_from_numpy)
    if len(data) > MAX_ARGUMENTS_BYTES:
        raise ValueError(f"they are over {MAX_ARGUMENTS_BYTES // MB} MB. Pass large data as files.")
    if _may_hold_floats(arguments) and (b"NaN" in data or b"Infinity" in data):
        try:
            from_json(data, allow_inf_nan=False)
        except ValueError:
            raise ValueError("JSON has no NaN or infinity. Pass None for a missing value.") from None
    return data.decode()


def _may_hold_floats(arguments: object) -> bool:
    """Searching a long text for NaN takes half as long as writing it did."""
    values = arguments.values() if isinstance(arguments, dict) else [arguments]
    return not {str, int, bool}.issuperset(map(type, values))


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"JSON cannot hold a {type(value).__name__}.")
    return value.tolist()
