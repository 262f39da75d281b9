"""The functions through which a model's code calls other tools.

It imports only the standard library, since a clean script's new interpreter loads it too.
"""

import dataclasses
import datetime
import enum
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any

_ERROR_DEFAULTS = {"code": None, "details": None, "retryable": False, "may_have_run": False}


class ToolError(Exception):
    """A call failed. `error` has `kind`, `message`, `code`, `details`, `retryable` and `may_have_run`."""

    __module__ = "toolcell"

    def __init__(self, tool: str, error: Mapping[str, Any]) -> None:
        super().__init__(tool, error)
        self.tool = tool
        self.error = SimpleNamespace(**_ERROR_DEFAULTS | dict(error))

    def __str__(self) -> str:
        warning = " It may have had an effect." if self.error.may_have_run else ""
        return f"{self.tool}: {self.error.code or self.error.kind}: {self.error.message}{warning}"


def define(functions: str, classes: Iterable[str], send: Callable[[bytes], bytes]) -> dict[str, Any]:
    """The names that the code starts with. `send` takes a request to the worker, or raises ConnectionError.

    They are put in the module `toolcell` too, where a saved variable that refers to one finds it again.
    """
    names: dict[str, Any] = {"ToolError": ToolError, **dict.fromkeys(classes, dict)}
    module = sys.modules.setdefault("toolcell", type(sys)("toolcell"))
    vars(module).update(ToolError=ToolError, functions=SimpleNamespace())
    for each in json.loads(functions):
        names[each["name"]] = vars(module.functions)[each["name"]] = _make_function(send, **each)
    return names


def _make_function(
    send: Callable[[bytes], bytes],
    name: str,
    tool: str,
    parameters: Mapping[str, str],
    required: int,
    rest: str | None,
    doc: str,
) -> Callable[..., Any]:
    """`parameters` has the Python name for each of the tool's own. The first `required` have no default."""
    real_names = {python: real for real, python in parameters.items()}
    listed = [
        Parameter(
            python, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty if place < required else ...
        )
        for place, python in enumerate(real_names)
    ]
    signature = Signature([*listed, Parameter(rest, Parameter.VAR_KEYWORD)] if rest else listed)

    def function(*positional: Any, **named: Any) -> Any:
        try:
            bound = signature.bind(
                *positional, **{parameters.get(k, k): v for k, v in named.items()}
            ).arguments
        except TypeError as error:
            raise TypeError(f"{name}({', '.join(real_names)}): {error}") from None
        others = bound.pop(rest or "", {})
        arguments = others | {real_names[key]: value for key, value in bound.items() if value is not ...}
        members = []
        for key, value in arguments.items():
            try:
                members.append(f"{json.dumps(key)}: {json.dumps(value, allow_nan=False, default=_as_json)}")
            except (TypeError, ValueError, RecursionError) as error:
                message = f"The argument `{parameters.get(key, key)}` cannot be sent as JSON: {error}"
                raise ToolError(name, {"kind": "invalid_arguments", "message": message}) from None
        request = f"{tool}\n{{{', '.join(members)}}}".encode()
        try:
            result = json.loads(send(request))
        except ConnectionError as error:
            raise ToolError(
                name, {"kind": "unavailable", "message": str(error), "may_have_run": True}
            ) from None
        if result.get("error"):
            raise ToolError(name, result["error"])
        return result.get("output")

    vars(function).update(__signature__=signature)
    function.__module__, function.__name__, function.__qualname__ = "toolcell", name, f"functions.{name}"
    function.__doc__ = doc
    return function


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        sign, size = "-" if value.days < 0 else "", abs(value)
        return f"{sign}P{size.days}DT{size.seconds}.{size.microseconds:06}S"
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if type(value).__name__ in ("Decimal", "UUID"):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if (dtype := str(getattr(value, "dtype", ""))) in ("datetime64[ns]", "timedelta64[ns]"):
        value = value.astype(dtype.replace("[ns]", "[us]"))  # Or numpy's `tolist` gives bare counts.
    if convert := getattr(value, "tolist", None) or getattr(value, "model_dump", None):
        return convert()
    if isinstance(value, Set | ValuesView | Iterator | range | deque):
        return list(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}.")
