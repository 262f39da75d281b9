"""Finds obvious mistakes in a call's arguments, so that nobody is asked to approve a call that must fail.

Only the tool's sandbox checks arguments in full, and it converts what it can, such as "3" to 3. So this looks
only at the top level, and passes whatever might be converted. The schema is untrusted, and may be malformed.
"""

from collections.abc import Mapping
from typing import Any

from toolcell_proto.json_schema import members
from toolcell_proto.tools import ToolSpec


def find_obvious_mistake(tool: ToolSpec, arguments: Mapping[str, Any]) -> str | None:
    """The first mistake, in words for the model."""
    if tool.accepts_more:
        return None
    schema = tool.parameters
    properties = members(schema, "properties", dict)
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    for name, value in arguments.items():
        if is_closed and name not in properties:
            return f"There is no argument `{name[:200]}`. The tool takes: {', '.join(properties) or 'none'}."
        types = _types_of(properties.get(name))
        if types and not any(_might_become(value, each) for each in types):
            return f"The argument `{name[:200]}` must be of type {' or '.join(types)}."
    for name in members(schema, "required", list):
        if isinstance(name, str) and name not in arguments:
            return f"The argument `{name[:200]}` is missing."
    return None


def types_only(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A much smaller schema, which has only the type of each argument."""
    found = {name: _types_of(each) for name, each in members(schema, "properties", dict).items()}
    return {"properties": {name: {"type": types} for name, types in found.items() if types}}


def _types_of(schema: Any) -> list[str]:
    """The types that the schema allows. Empty unless it, or each of its alternatives, names them itself."""
    named = [
        members(each, "type", list) or [members(each, "type", str)]
        for each in members(schema, "anyOf", list) or [schema]
    ]
    types = [name for names in named for name in names]
    return list(dict.fromkeys(types)) if all(name and isinstance(name, str) for name in types) else []


def _might_become(value: Any, type_name: str) -> bool:
    if value is None:  # It may stand for the default.
        return True
    match type_name:
        case "null":
            return False
        case "integer" | "number":
            return isinstance(value, int | float) or _spells_number(value)
        case "string" | "boolean":
            return not isinstance(value, list | dict)
        case "array":
            return isinstance(value, list | str)  # Some MCP servers parse a string as JSON.
        case "object":
            return isinstance(value, dict | str)
    return True


def _spells_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True
