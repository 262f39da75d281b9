"""Reshaping a tool's JSON Schema for others to read. It is untrusted, and may be no valid schema at all.

A reshaped schema may admit more than the original, which is what the sandbox checks against.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from pydantic_core import to_json

MAX_INLINED_BYTES = 128 * 1024  # Thirty definitions that each use the next twice would make gigabytes.

_MAX_DEPTH = 40
_MAX_REPEATS = 2  # Of a definition inside itself.
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_NOWHERE: Mapping[str, Any] = {}


def as_object(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with a plain object at its root, which is all that providers take."""
    root = _follow(schema, schema)
    branches = [_follow(branch, schema) for key in _COMBINATORS for branch in members(root, key, list)]
    properties = {
        name: value for part in [*branches, root] for name, value in members(part, "properties", dict).items()
    }
    plain = {key: value for key, value in root.items() if key not in _COMBINATORS}
    return {**plain, "type": "object", "properties": properties}


def inline_references(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with no `$ref`. Of what is endless or too large to write out, only the type is left."""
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

        target = _resolve(node["$ref"], schema)
        beside = inline({key: value for key, value in node.items() if key != "$ref"}, within, depth)
        size = sizes[id(target)] = sizes.get(id(target)) or len(to_json(target))
        if size > room or depth > _MAX_DEPTH or within.count(id(target)) >= _MAX_REPEATS:
            return {"type": target["type"], **beside} if target.get("type") in ("object", "array") else beside
        room -= size
        return inline(target, (*within, id(target)), depth + 1) | beside

    top = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
    inlined: dict[str, Any] = inline(top, (), 0)
    return inlined


def members(schema: Any, keyword: str, kind: type[Any]) -> Any:
    """A keyword's list or mapping, which is empty if the schema has something else there."""
    value = schema.get(keyword) if isinstance(schema, Mapping) else None
    return value if isinstance(value, kind) else kind()


def _follow(node: Any, root: Mapping[str, Any]) -> Any:
    if not (isinstance(node, Mapping) and isinstance(node.get("$ref"), str)):
        return node
    return {key: value for key, value in {**_resolve(node["$ref"], root), **node}.items() if key != "$ref"}


def _resolve(reference: str, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only within the schema: nothing is ever fetched."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        try:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return _NOWHERE
    return node if isinstance(node, Mapping) else _NOWHERE
