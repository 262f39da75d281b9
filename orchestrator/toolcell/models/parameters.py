"""A tool's schema with a root that every provider accepts. The sandbox still checks the original."""

from collections.abc import Mapping
from typing import Any

_COMBINATORS = ("anyOf", "oneOf", "allOf")


def as_plain_object(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A root that refers to a definition becomes it, and one with alternatives offers all their properties."""
    definitions = schema.get("$defs", {})

    def resolved(part: Mapping[str, Any]) -> dict[str, Any]:
        target = definitions.get(part.get("$ref", "").removeprefix("#/$defs/"))
        return {**target, **{key: part[key] for key in part if key != "$ref"}} if target else dict(part)

    root = resolved(schema)
    branches = [
        resolved(part) for key in _COMBINATORS for part in root.pop(key, ()) if isinstance(part, dict)
    ]
    properties = {
        name: value for part in [*branches, root] for name, value in part.get("properties", {}).items()
    }
    return root | {"type": "object", "properties": properties}
