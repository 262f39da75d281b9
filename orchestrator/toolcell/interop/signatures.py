"""A Python signature from which pydantic derives a tool's JSON Schema again.

It is put together from objects, never from source text, and no annotation holds a string that
`get_type_hints` would evaluate. The types are for readers: arguments are validated in the sandbox.
"""

import keyword
import operator
import re
from collections.abc import Mapping
from copy import deepcopy
from enum import Enum
from functools import reduce
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from toolcell.models.json_schema import as_object, inline_references, members

_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "object": dict[str, Any],
    "null": type(None),
}
_MAX_ALTERNATIVES = 20


class Default(Enum):
    OMITTED = None
    """For an optional argument whose default the schema does not give. None could mean something else."""


class ToolSignature:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        inlined = inline_references(schema)
        root = as_object(inlined)
        properties = {
            name: part if isinstance(part, dict) else {} for name, part in root["properties"].items()
        }
        required = {name for name in members(root, "required", list) if isinstance(name, str)}

        taken = set(properties)
        self._python_names = {name: _python_name(name, taken) for name in properties}
        self._real_names = {python: real for real, python in self._python_names.items()}
        parameters = [
            _parameter(name, self._python_names[name], properties[name], required=name in required)
            for name in sorted(properties, key=lambda name: name not in required)
        ]
        if root.get("additionalProperties", "properties" not in inlined and not properties):
            parameters.append(Parameter(_spare("others", taken), Parameter.VAR_KEYWORD, annotation=Any))
        self.signature = Signature(parameters, return_annotation=str)
        self.descriptions = {
            self._python_names[name]: text
            for name, part in properties.items()
            if (text := members(part, "description", str))
        }

    def arguments(self, positional: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments as the tool names them. Defaults are left for the tool to apply."""
        named = {self._python_names.get(name, name): value for name, value in named.items()}
        arguments: dict[str, Any] = {}
        for name, value in self.signature.bind(*positional, **named).arguments.items():
            if name not in self._real_names:
                arguments |= value
            elif value is not self.signature.parameters[name].default:
                arguments[self._real_names[name]] = value
        return arguments


def _parameter(name: str, python_name: str, schema: dict[str, Any], *, required: bool) -> Parameter:
    def restore(derived: dict[str, Any]) -> None:
        derived.clear()
        derived.update(deepcopy(schema))

    field = Field(
        alias=None if name == python_name else name,
        description=members(schema, "description", str) or None,
        json_schema_extra=restore,
    )
    return Parameter(
        python_name,
        Parameter.POSITIONAL_OR_KEYWORD,
        default=Parameter.empty if required else schema.get("default", Default.OMITTED),
        annotation=Annotated[_type_of(schema), SkipValidation, field],
    )


def _type_of(schema: Any) -> Any:
    choices = members(schema, "enum", list)
    if choices and all(isinstance(choice, str | int) for choice in choices):
        return Literal[tuple(choices)]
    if kind := members(schema, "type", str):
        items = schema.get("items")
        return list[_type_of(items)] if kind == "array" else _TYPES.get(kind, Any)  # type: ignore[misc]
    alternatives = [
        *({"type": kind} for kind in members(schema, "type", list)),
        *members(schema, "anyOf", list),
        *members(schema, "oneOf", list),
    ]
    if 0 < len(alternatives) <= _MAX_ALTERNATIVES:
        return reduce(operator.or_, map(_type_of, alternatives))
    return Any


def _python_name(name: str, taken: set[str]) -> str:
    # pydantic takes a name that starts with an underscore for a private one.
    plain = re.sub(r"^(?![A-Za-z])", "arg_", re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_"))
    plain += "_" if keyword.iskeyword(plain) else ""
    return name if plain == name else _spare(plain, taken)


def _spare(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name
