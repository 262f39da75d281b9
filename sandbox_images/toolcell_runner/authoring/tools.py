"""The `tool` decorator.

A tool file is executed afresh before every call, so decorating only records its options. The
validator is built for the one tool that is called, and the schema only when a toolset is described.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FunctionType
from typing import Any, TypedDict, TypeVar, Unpack, overload

from pydantic import ValidationError

from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.errors import LoadError
from toolcell_proto.permissions import Permissions
from toolcell_proto.sizes import parse_size
from toolcell_proto.tools import ToolSpec
from toolcell_runner.authoring.arguments import Arguments, InvalidArguments, return_schema
from toolcell_runner.authoring.context import ToolContext, ToolFailure
from toolcell_runner.authoring.docstrings import parse_docstring
from toolcell_runner.authoring.origin import Origin, record_origin
from toolcell_runner.authoring.results import clean_text, failed, returned
from toolcell_runner.authoring.tracebacks import describe_exception
from toolcell_runner.authoring.wrapping import outermost, split_partial

Function = TypeVar("Function", bound=Callable[..., Any])

FINGERPRINT_TOOL = "toolcell:fingerprint"
"""Every Python toolset answers to this name, with the digests of what one of its tools can reach."""

_ATTRIBUTE = "__toolcell_tool__"
_SPEC_FIELDS = {"timeout": "timeout_seconds", "memory": "memory_bytes", "disk": "disk_bytes"}
_JSON_TYPES = {str, int, float, bool, list, dict, type(None)}  # Asking `inspect` costs page faults.
_collectors: list[list["Tool"]] = []


class Options(TypedDict, total=False):
    name: str
    description: str
    timeout: float
    """In seconds."""
    memory: int | str
    """In bytes, or as in "512MB"."""
    disk: int | str
    retries: int
    idempotent: bool
    prints_are_output: bool
    """If the call times out, crashes or runs out of memory, the model reads what it had printed."""
    permissions: Permissions
    json_schema: Mapping[str, Any]
    """Replaces the schema that the model sees."""


class Tool:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function = function
        self.options = options
        self.name: str = (
            options.get("name")
            or getattr(function, "__name__", None)
            or type(split_partial(function)[0]).__name__
        )
        self.root: Path | None = None
        """The toolset's folder. A traceback shows only the frames beneath it."""
        self.origin: Origin | None = None
        """Where a host program declared it. None in a sandbox, and if no file was being executed."""

    @functools.cached_property
    def spec(self) -> ToolSpec:
        """Raises LoadError if the declaration cannot work."""
        try:
            return self._describe()
        except ValidationError as error:
            problem = error.errors()[0]
            option = {field: name for name, field in _SPEC_FIELDS.items()}.get(str(problem["loc"][0]))
            reason = f"`{option or problem['loc'][0]}` is {problem['input']!r}. {problem['msg']}."
        except Exception as error:
            reason = str(error)
        raise LoadError(clean_text(f"The tool {self.name} cannot be used: {reason}"))

    def prepare(self) -> None:
        """Build the validator before the call arrives. `invoke` reports whatever goes wrong."""
        with suppress(Exception):
            _ = self._arguments

    def invoke(self, arguments: str | bytes, context: ToolContext) -> CallResult:
        """Run the function on JSON arguments. Whatever happens becomes a result."""
        try:
            try:
                positional, named = self._arguments.bind(arguments, context)
                value = outermost(self.function)(*positional, **named)
                is_awaitable = type(value) not in _JSON_TYPES and inspect.isawaitable(value)
                return returned(_wait_for(value) if is_awaitable else value)
            except ToolFailure as failure:
                return failed(failure)  # This raises for a subclass that skips `ToolFailure.__init__`.
        except InvalidArguments as error:
            return CallResult.failure(ErrorKind.INVALID_ARGUMENTS, clean_text(str(error)))
        except BaseException as error:
            return CallResult.failure(ErrorKind.EXCEPTION, describe_exception(error, self.root))

    @functools.cached_property
    def _arguments(self) -> Arguments:
        return Arguments(self.function, self.options.get("json_schema"))

    def _describe(self) -> ToolSpec:
        if unknown := self.options.keys() - Options.__optional_keys__:
            raise LoadError(
                f"@tool has no option `{min(unknown)}`. It has {', '.join(Options.__annotations__)}."
            )
        docstring = parse_docstring(inspect.getdoc(self.function) or "")
        parameters = self._arguments.json_schema(docstring.parameters)
        fields: dict[str, Any] = {"description": docstring.description or parameters.get("description", "")}
        fields["accepts_more"] = self._arguments.accepts_more
        for option, value in self.options.items():
            if option in ("memory", "disk") and isinstance(value, str):
                try:
                    value = parse_size(value)
                except ValueError as error:
                    raise LoadError(f"`{option}` is {value!r}. {error}.") from None
            if value is not None and option != "json_schema":
                fields[_SPEC_FIELDS.get(option, option)] = value
        return ToolSpec(
            **fields | {"name": self.name, "parameters": parameters, "returns": return_schema(self.function)}
        )


@overload
def tool(function: Function, /, **options: Unpack[Options]) -> Function: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Offer a function to models. It stays an ordinary function, which tests can call."""
    if function is None:
        return functools.partial(tool, **options)
    if not callable(function):
        raise TypeError(f"@tool takes its options by keyword, as in @tool(name={function!r}).")
    # A bound method can carry no attribute, and a function that is a tool already must keep its own.
    if not isinstance(function, FunctionType) or _ATTRIBUTE in vars(function):
        function = _copy(function)
    declared = function.__dict__[_ATTRIBUTE] = Tool(function, options)
    if _collectors:
        _collectors[-1].append(declared)
    else:
        declared.origin = record_origin()
    return function


def tool_of(function: object) -> Tool | None:
    """The tool that `@tool` made of a function."""
    declared = getattr(function, _ATTRIBUTE, None)
    return declared if isinstance(declared, Tool) else None


@contextmanager
def collect_tools() -> Iterator[list[Tool]]:
    """Every tool declared in the block, including one whose variable a later `def` overwrites."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A partial has no name or docstring, unless it was given them, so it gets those of its function."""
    copy = functools.update_wrapper(functools.partial(function), split_partial(function)[0])
    vars(copy).update(vars(function) if isinstance(function, functools.partial) else {}, __wrapped__=function)
    return copy


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    import asyncio  # Slow to import, and of no use to a client that only declares tools.

    async def wait() -> Any:
        return await awaitable

    return asyncio.run(wait())
