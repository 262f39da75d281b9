"""Gives text the type that a tool's JSON Schema asks for. What does not fit is left for validation."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from toolcell.formats.literals import Json, Python, TooDeep, read_literal
from toolcell.formats.scanner import Malformed
from toolcell_proto.json_schema import members, resolve

_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Hand-written schemas often use Python's names.
_ALIASES = {python_type.__name__: name for python_type, name in _TYPE_OF.items()}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


class Schema:
    """What may stand at one place in a tool's arguments: every branch that applies there."""

    def __init__(self, root: Any, *nodes: Any) -> None:
        self._root = root
        self._branches: list[Mapping[str, Any]] = []
        self._children: dict[str | int, Schema] = {}
        pending, seen = list(nodes), set()
        while pending:
            node = pending.pop()
            if isinstance(node, Mapping) and id(node) not in seen:  # References may form a loop.
                seen.add(id(node))
                self._branches.append(node)
                pending += [part for key in ("anyOf", "oneOf", "allOf") for part in members(node, key, list)]
                if reference := members(node, "$ref", str):
                    pending.append(resolve(reference, root))
        self._choices = [choice for node in self._branches for choice in members(node, "enum", list)]
        self._choices += [node["const"] for node in self._branches if "const" in node]
        self.types = {_TYPE_OF.get(type(choice), "") for choice in self._choices}
        for node in self._branches:
            self.types |= _types_named_by(node)

    def declares(self, key: str) -> bool:
        return any(key in members(node, "properties", dict) for node in self._branches)

    def child(self, key: str | int) -> "Schema":
        """The schema of an object's member, or of an array's item."""
        if isinstance(key, int):  # All items after `prefixItems` have one schema, so they share an entry.
            key = min(
                key, max((len(members(node, "prefixItems", list)) for node in self._branches), default=0)
            )
        if key not in self._children:
            self._children[key] = Schema(self._root, *(_child(node, key) for node in self._branches))
        return self._children[key]

    def convert(self, text: str, *, guess: bool) -> Any:
        """The value that the text stands for. Where no type is given, `guess` reads it as JSON if it is."""
        if not self.types and not guess:
            return text
        if text in self._choices or self.types == {"string"}:
            return text
        # If a string is allowed, only an exact literal is converted. So `007` stays a string.
        could_be_text = not self.types or "string" in self.types
        try:
            value = _read_exact(text) if could_be_text else _read_loose(text)
        except Malformed as error:
            if isinstance(error, TooDeep) and "string" not in self.types:
                raise
            return text
        kind = _TYPE_OF[type(value)]
        if kind == "number" and "number" not in self.types and "integer" in self.types and not could_be_text:
            whole, _, fraction = text.strip().partition(".")
            with suppress(ValueError):
                return int(whole) if not fraction.strip("0") else text
        fits = not self.types or kind in self.types or (kind == "integer" and "number" in self.types)
        return value if fits and kind != "string" else text


def _read_exact(text: str) -> Any:
    return Python.constants[text] if text in Python.constants else read_literal(text, Json)


def _read_loose(text: str) -> Any:
    if (word := text.strip().lower()) in _CONSTANTS:
        return _CONSTANTS[word]
    with suppress(Malformed):
        return read_literal(text, Json)
    return read_literal(text, Python)


def _types_named_by(node: Mapping[str, Any]) -> set[str]:
    names = members(node, "type", list) or [node.get("type")]
    types = {_ALIASES.get(name, name) for name in names if isinstance(name, str)}
    if types and node.get("nullable") is True:
        types.add("null")
    return types or {
        name for keyword, name in (("properties", "object"), ("items", "array")) if keyword in node
    }


def _child(node: Mapping[str, Any], key: str | int) -> Any:
    if isinstance(key, str):
        return members(node, "properties", dict).get(key, node.get("additionalProperties"))
    leading = members(node, "prefixItems", list)
    return leading[key] if key < len(leading) else node.get("items")
