"""Shows tools to a model as typed Python functions. A schema is untrusted, so this text is never executed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from toolcell.schemas.names import BUILTINS, function_name, identifier
from toolcell.schemas.portable import as_object
from toolcell_proto.calls import MAX_CALLS_PER_CELL
from toolcell_proto.json_schema import members, objects_in, resolve
from toolcell_proto.tools import ToolSpec

_INTRODUCTION = (
    "These tools are already defined as Python functions. Your code can call them, in loops or threads, "
    f"up to {MAX_CALLS_PER_CELL:,} times in one run. They are not async, and they take and return plain JSON "
    "data. You see only what your code prints. A call that fails or is denied raises ToolError, whose "
    "`.error` has `kind`, `message` and `may_have_run`."
)
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_CONSTRAINTS = """
    format pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    minLength maxLength minItems maxItems
""".split()  # noqa: SIM905
_RESERVED = ("ToolError", "Any", "Literal", "NotRequired", "TypedDict", *BUILTINS)
_MAX_DEPTH = 20


class Stubs(NamedTuple):
    text: str = ""
    """For the description of `run_python`."""
    functions: str = "[]"
    """As JSON, what `toolset/calls.py` makes the functions from."""
    classes: tuple[str, ...] = ()


def write_stubs(tools: Sequence[ToolSpec]) -> Stubs:
    taken = set(_RESERVED)
    names = _identifiers([tool.name for tool in tools], taken, function_name)
    types = _Types(taken)
    texts, functions = zip(*(_write_function(tool, names[tool.name], types) for tool in tools), strict=True)
    code = "\n\n".join([*types.classes.values(), *texts])
    return Stubs(
        f"\n\n{_INTRODUCTION}\n\n```python\n{code}\n```", json.dumps(functions), tuple(types.classes)
    )


def _write_function(tool: ToolSpec, name: str, types: "_Types") -> tuple[str, dict[str, Any]]:
    schema = as_object(tool.parameters)
    properties = schema["properties"]
    required = [each for each in properties if each in members(schema, "required", list)]
    taken: set[str] = set()
    names = _identifiers([*required, *(each for each in properties if each not in required)], taken)
    parameters, notes = [], []
    for real, python in names.items():
        part = properties[real]
        default = "" if real in required else f" = {_default_of(part)}"
        parameters.append(f"{python}: {types.of(part, tool.parameters, real)}{default}")
        notes += [f"    {python}: {note}"] if (note := _note_on(part)) else []
    is_open = schema.get("additionalProperties", "properties" not in tool.parameters and not properties)
    rest = _spare("arguments", taken) if is_open else None
    returns = "" if tool.returns is None else f" -> {types.of(tool.returns, tool.returns, f'{name} result')}"
    sections = [tool.description.strip(), "\n".join(["Args:", *notes]) if notes else ""]
    doc = "\n\n".join(filter(None, sections))
    body = _indent(f'"""{doc}\n"""' if "\n" in doc else f'"""{doc}"""') if doc else "    ..."
    text = f"def {name}({', '.join([*parameters, *([f'**{rest}'] if rest else [])])}){returns}:\n{body}"
    function = {"name": name, "tool": tool.name, "parameters": names, "required": len(required)}
    return text, function | {"rest": rest, "doc": doc}


class _Types:
    """Writes type hints, and a TypedDict for each object that has properties."""

    def __init__(self, taken: set[str]) -> None:
        self.classes: dict[str, str] = {}
        self._taken = taken
        self._names: dict[str, str] = {}
        self._followed: set[tuple[int, str]] = set()
        self._scopes: dict[int, str | None] = {}

    def of(self, schema: Any, root: Mapping[str, Any], hint: str, depth: int = 0) -> str:
        """`hint` names a class that has no title."""
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return "Any"
        if reference := members(schema, "$ref", str):
            return self._follow(reference, root, depth)
        if choices := [schema["const"]] if "const" in schema else members(schema, "enum", list):
            return f"Literal[{', '.join(map(_literal, choices))}]"
        branches = [*members(schema, "anyOf", list), *members(schema, "oneOf", list)]
        branches += [{**schema, "type": kind} for kind in members(schema, "type", list)[:7]]
        if len(wrapped := members(schema, "allOf", list)) == 1:
            branches += wrapped
        if branches:
            return " | ".join(dict.fromkeys(self.of(each, root, hint, depth + 1) for each in branches))
        kind = members(schema, "type", str)
        if kind == "array":
            if positions := members(schema, "prefixItems", list):
                return f"tuple[{', '.join(self.of(each, root, hint, depth + 1) for each in positions)}]"
            return f"list[{self.of(schema.get('items'), root, f'{hint} item', depth + 1)}]"
        if members(schema, "properties", dict):
            return self._class_for(schema, root, hint, depth)
        if kind == "object":
            return f"dict[str, {self.of(schema.get('additionalProperties'), root, hint, depth + 1)}]"
        return _SCALARS.get(kind, "Any")

    def _follow(self, reference: str, root: Mapping[str, Any], depth: int) -> str:
        target, hint = resolve(reference, root), reference.rpartition("/")[2]
        if members(target, "properties", dict):
            return self._class_for(target, root, hint, depth)
        # Definitions that each use the next twice would otherwise take for ever to write out.
        if depth > 4 and (id(root), reference) in self._followed:
            return "Any"
        self._followed.add((id(root), reference))
        return self.of(target, root, hint, depth + 1)

    def _scope_of(self, root: Mapping[str, Any], schema: Mapping[str, Any]) -> str:
        """A key for what its references mean: a digest of `$defs` if all lead there, else the root's id."""
        if id(root) not in self._scopes:
            definitions = root.get("$defs")
            digest = sha256(json.dumps(definitions).encode()).hexdigest()
            self._scopes[id(root)] = digest if _refers_only_to_definitions(definitions) else None
        shared = self._scopes[id(root)]
        return shared if shared and _refers_only_to_definitions(schema["properties"]) else str(id(root))

    def _class_for(self, schema: Mapping[str, Any], root: Mapping[str, Any], hint: str, depth: int) -> str:
        identity = json.dumps([schema["properties"], schema.get("required")])
        if "$ref" in identity:  # The same reference may mean something else in another tool's schema.
            identity += self._scope_of(root, schema)
        if name := self._names.get(identity):
            return name
        words = re.findall(r"[A-Za-z0-9]+", members(schema, "title", str) or hint)
        title = "".join(word[0].upper() + word[1:] for word in words)[:60]
        name = self._names[identity] = _spare(identifier(title or "Object"), self._taken)
        is_plain = all(key == identifier(key) for key in schema["properties"])
        lines = []
        for key, part in schema["properties"].items():
            kind = self.of(part, root, key, depth + 1)
            kind = kind if key in members(schema, "required", list) else f"NotRequired[{kind}]"
            comment = f"  # {note}" if (note := _note_on(part)) else ""
            lines.append(
                f"    {key}: {kind}{comment}" if is_plain else f"    {_literal(key)}: {kind},{comment}"
            )
        body = "\n".join(lines)
        self.classes[name] = (
            f"class {name}(TypedDict):\n{body}"
            if is_plain
            else f'{name} = TypedDict("{name}", {{\n{body}\n}})'
        )
        return name


def _refers_only_to_definitions(schema: Any) -> bool:
    return all(str(part["$ref"]).startswith("#/$defs/") for part in objects_in(schema) if "$ref" in part)


def _note_on(schema: Any) -> str:
    """On one line, its description and what its type hint leaves out."""
    parts = [each for each in (schema, *members(schema, "anyOf", list)) if isinstance(each, Mapping)]
    limits = ", ".join(f"{key} {part[key]}" for part in parts for key in _CONSTRAINTS if key in part)
    return " ".join(
        [*members(schema, "description", str).split(), *(f"({limits})".split() if limits else ())]
    )


def _default_of(schema: Any) -> str:
    return _literal(schema["default"]) if isinstance(schema, Mapping) and "default" in schema else "..."


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _indent(text: str) -> str:
    return "\n".join(f"    {line}" if line else "" for line in text.splitlines())


def _identifiers(
    names: Sequence[str], taken: set[str], convert: Callable[[str], str] = identifier
) -> dict[str, str]:
    """A Python name for each. Those that are Python names already keep them."""
    kept = {name for name in names if name == convert(name)} - taken
    taken |= kept
    return {name: name if name in kept else _spare(convert(name), taken) for name in names}


def _spare(name: str, taken: set[str]) -> str:
    spare, number = name, 1
    while spare in taken:
        number += 1
        spare = f"{name}_{number}"
    taken.add(spare)
    return spare
