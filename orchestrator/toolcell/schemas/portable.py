"""Reshaping a tool's JSON Schema for others to read. It is untrusted, and may be no valid schema at all.

A reshaped schema may admit more than the original, which is what the sandbox checks against.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import to_json

from toolcell_proto.json_schema import members, objects_in, resolve

MAX_INLINED_BYTES = 128 * 1024  # Thirty definitions that each use the next twice would make gigabytes.

_MAX_DEPTH = 40
_MAX_REPEATS = 2  # How many times a recursive definition is written out.
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")
_ARRAY_KEYWORDS = ("items", "prefixItems", "additionalItems", "contains")
# The keywords whose value is a schema or a list of schemas, and those that map names to schemas.
_HOLD_SCHEMAS = {*_COMBINATORS, *_ARRAY_KEYWORDS, "additionalProperties", "not", "if", "then", "else"}
_NAME_SCHEMAS = {*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas"}


def portable(schema: Mapping[str, Any], *, keep_references: bool = True) -> dict[str, Any]:
    """The schema in a form that every provider takes.

    Ollama drops `$ref`, and many chat templates do not show `$defs`, so local servers get neither.
    """
    # Reshaping moves parts, so only a reference to a whole definition is sure to stay right.
    references = (part["$ref"] for part in objects_in(schema) if isinstance(part.get("$ref"), str))
    if not (keep_references and all(map(_PLAIN_REFERENCE.fullmatch, references))):
        schema = inline_references(schema)
    return as_object(map_schemas(schema, _portable_part))


def map_schemas(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `change` to a copy of each schema inside this one, innermost first. Defaults are left alone."""
    if isinstance(schema, list):
        return [map_schemas(item, change) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            copy[keyword] = map_schemas(value, change)
        elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: map_schemas(part, change) for name, part in value.items()}
    return change(copy)


def as_object(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with a plain object at its root, which is all that providers take."""
    root = _follow(schema, schema)
    branches = [_follow(branch, schema) for key in _COMBINATORS for branch in members(root, key, list)]
    properties = {
        name: value for part in [*branches, root] for name, value in members(part, "properties", dict).items()
    }
    plain = {key: value for key, value in root.items() if key not in (*_COMBINATORS, "not", "enum")}
    return {**plain, "type": "object", "properties": properties}


def inline_references(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with no `$ref`. A definition that is endless or too large is reduced to its type."""
    room = MAX_INLINED_BYTES
    sizes: dict[int, int] = {}

    def inline(node: Any, within: tuple[int, ...], depth: int) -> Any:
        nonlocal room
        if isinstance(node, list):
            return [inline(item, within, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("$ref"), str):
            return {key: inline(value, within, depth + 1) for key, value in node.items()}

        target = resolve(node["$ref"], schema)
        beside = inline({key: value for key, value in node.items() if key != "$ref"}, within, depth)
        size = sizes[id(target)] = sizes.get(id(target)) or len(to_json(target))
        if size > room or depth > _MAX_DEPTH or within.count(id(target)) >= _MAX_REPEATS:
            return {"type": target["type"], **beside} if target.get("type") in ("object", "array") else beside
        room -= size
        return inline(target, (*within, id(target)), depth + 1) | beside

    top = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
    inlined: dict[str, Any] = inline(top, (), 0)
    return inlined


def _portable_part(schema: dict[str, Any]) -> dict[str, Any]:
    match schema.get("allOf"):
        case [dict() as only] if not only.keys() & schema.keys() - {"title", "description"}:
            del schema["allOf"]  # Only a wrapper, which Ollama would drop with all that is in it.
            schema = only | schema
    if properties := members(schema, "properties", dict):
        schema["properties"] = {name: {} if part is True else part for name, part in properties.items()}
    if schema.get("type") == "array" or "array" in members(schema, "type", list):
        _give_items(schema)
    return schema


def _give_items(array: dict[str, Any]) -> None:
    """OpenAI refuses an array with no schema in `items`, which is how a tuple is written."""
    if isinstance(array.get("items"), list):  # A tuple in draft 7, which Anthropic refuses too.
        array["prefixItems"], array["items"] = array["items"], array.pop("additionalItems", True)
    positions = members(array, "prefixItems", list)
    if array.get("items") is False:
        array.setdefault("maxItems", len(positions))
    if not isinstance(array.get("items"), dict):
        array["items"] = {}
    if not positions or array.get("maxItems") != len(positions):
        return
    if isinstance(positions[0], dict) and all(position == positions[0] for position in positions):
        array["items"] = array.pop("prefixItems")[0]
    elif all(kinds := dict.fromkeys(members(position, "type", str) for position in positions)):
        # Only the types: whole copies would double the schema at each level of nested tuples.
        array["items"] = {"anyOf": [_portable_part({"type": kind}) for kind in kinds]}


def _follow(node: Any, root: Mapping[str, Any]) -> Any:
    if not (isinstance(node, Mapping) and isinstance(node.get("$ref"), str)):
        return node
    return {key: value for key, value in {**resolve(node["$ref"], root), **node}.items() if key != "$ref"}
