"""A toolset as plain functions, for frameworks that read names, docstrings and signatures."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from toolcell.interop.signatures import ToolSignature
from toolcell.models.names import ToolNames
from toolcell_proto.errors import UsageError
from toolcell_proto.tools import ToolSpec

_OPTIONS = ("workspace", "context", "approved")  # Not `key`: every call would give the first one's result.


def as_functions(
    tools: Sequence[ToolSpec], wire_names: ToolNames, call: Callable[..., Any], options: Mapping[str, Any]
) -> list[Callable[..., Any]]:
    """Each function returns the text for the model, and is async if `call` is."""
    if unknown := options.keys() - _OPTIONS:
        raise UsageError(f"functions() has no option `{min(unknown)}`. It has {', '.join(_OPTIONS)}.")
    return [
        _as_function(tool, wire_names.to_wire(tool.name), partial(call, tool.name, **options))
        for tool in tools
    ]


def _as_function(tool: ToolSpec, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    shape = ToolSignature(tool.parameters)

    def blocking(*positional: Any, **named: Any) -> Any:
        return call(shape.arguments(positional, named)).for_model()

    async def awaitable(*positional: Any, **named: Any) -> Any:
        return (await call(shape.arguments(positional, named))).for_model()

    function: Any = awaitable if iscoroutinefunction(call) else blocking
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _docstring(tool.description, shape.descriptions)
    function.__signature__ = shape.signature
    function.__annotations__ = {
        **{parameter.name: parameter.annotation for parameter in shape.signature.parameters.values()},
        "return": str,
    }
    return function  # type: ignore[no-any-return]


def _docstring(description: str, arguments: Mapping[str, str]) -> str:
    lines = [f"    {name}: {' '.join(text.split())}" for name, text in arguments.items()]
    return "\n".join([description, "", "Args:", *lines]) if lines else description
