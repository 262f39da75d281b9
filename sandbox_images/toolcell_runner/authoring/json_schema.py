"""Checks values against a tool's own `json_schema`, since a sandbox has no library that does.

A keyword is either checked, or a mere annotation, or refused when the toolset is loaded.
"""

import json
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from toolcell_proto.errors import LoadError

Path = tuple[str | int, ...]
Schema = Mapping[str, Any] | bool

_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
# Keyword: the type that it limits, the test, and the complaint. All but numbers are limited by length.
_BOUNDS: dict[str, tuple[str, Callable[[Any, Any], bool], str]] = {
    "minimum": ("number", operator.ge, "Must be at least {}"),
    "maximum": ("number", operator.le, "Must be at most {}"),
    "exclusiveMinimum": ("number", operator.gt, "Must be more than {}"),
    "exclusiveMaximum": ("number", operator.lt, "Must be less than {}"),
    # By their decimal digits, or 0.3 would be no multiple of 0.1.
    "multipleOf": (
        "number",
        lambda a, b: not Fraction(str(a)) % Fraction(str(b)),
        "Must be a multiple of {}",
    ),
    "minLength": ("string", operator.ge, "Must have at least {} characters"),
    "maxLength": ("string", operator.le, "Must have at most {} characters"),
    "minItems": ("array", operator.ge, "Must have at least {} items"),
    "maxItems": ("array", operator.le, "Must have at most {} items"),
    "minProperties": ("object", operator.ge, "Must have at least {} properties"),
    "maxProperties": ("object", operator.le, "Must have at most {} properties"),
}
_HOLD_A_SCHEMA = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_HOLD_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLD_A_MAPPING = {"properties", "patternProperties", "$defs", "definitions"}
_ANNOTATIONS = {
    *("$schema", "$id", "$comment", "title", "description", "default", "example", "examples", "format"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "discriminator"),
    "propertyOrdering",
}
_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_BOUNDS, (int, float)),
    **dict.fromkeys(_HOLD_A_SCHEMA, (dict, bool)),
    **dict.fromkeys([*_HOLD_A_LIST, "enum", "required"], (list, tuple)),
    **dict.fromkeys([*_HOLD_A_MAPPING, "dependentRequired"], (dict,)),
    **dict.fromkeys(["pattern", "$ref"], (str,)),
    **dict.fromkeys(["uniqueItems", "nullable"], (bool,)),
    "type": (str, list, tuple),
}


class Problem(NamedTuple):
    path: Path
    text: str


class JsonSchema:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self.root = root

    def require_checkable(self) -> None:
        """Raises LoadError unless `check` enforces all that the schema says."""
        if not isinstance(self.root, dict) or self.root.get("type") != "object":
            raise LoadError('json_schema must be a dict that describes the arguments, with "type": "object".')
        try:
            json.dumps(self.root, allow_nan=False)
            self._require_known(self.root, seen=set())
        except (TypeError, ValueError, re.error) as error:
            raise LoadError(f"json_schema is not valid: {error}.") from None

    def check(self, value: Any, limit: int) -> list[Problem]:
        return list(islice(self._check(self.root, value, ()), limit))

    def _require_known(self, schema: Any, seen: set[int]) -> None:
        if isinstance(schema, bool) or id(schema) in seen:
            return
        if not isinstance(schema, dict):
            raise ValueError(f"{schema!r} stands where a schema should")
        seen.add(id(schema))
        for keyword, value in schema.items():
            if keyword in _ANNOTATIONS or keyword == "const" or keyword.startswith("x-"):
                continue
            if keyword not in _SHAPES:
                raise LoadError(f"json_schema uses `{keyword}`, which toolcell cannot check. Remove it.")
            if type(value) not in _SHAPES[keyword] or (keyword == "multipleOf" and value <= 0):
                raise ValueError(f"`{keyword}` cannot be {value!r}")
            for inner in self._schemas_in(keyword, value):
                self._require_known(inner, seen)
        if unknown := set(_types_of(schema)) - _TYPES.keys():
            raise ValueError(f"the type {min(unknown)!r} is none of {', '.join(_TYPES)}")
        for pattern in [schema.get("pattern", ""), *schema.get("patternProperties", ())]:
            re.compile(pattern)

    def _schemas_in(self, keyword: str, value: Any) -> list[Any]:
        if keyword == "$ref":
            return [self._resolve(value)]
        if keyword in _HOLD_A_MAPPING:
            return list(value.values())
        return list(value) if keyword in _HOLD_A_LIST else [value] if keyword in _HOLD_A_SCHEMA else []

    def _resolve(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        found: Any = {"#": self.root}
        try:
            for step in [start, *steps]:
                found = found[
                    step.replace("~1", "/").replace("~0", "~") if type(found) is dict else int(step)
                ]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"`$ref` {reference!r} points to nothing inside the schema") from None
        return found

    def _fits(self, schema: Schema, value: Any) -> bool:
        return next(self._check(schema, value, ()), None) is None

    def _check(self, schema: Schema, value: Any, path: Path) -> Iterator[Problem]:
        if isinstance(schema, bool):
            if not schema:
                yield Problem(path, "Is not allowed")
            return
        if value is None and schema.get("nullable"):
            return
        if (types := _types_of(schema)) and not any(_has_type(value, name) for name in types):
            yield Problem(path, f"Must be of type {' or '.join(types)}")
            return
        yield from (Problem(path, text) for text in _check_own_keywords(schema, value))
        yield from self._check_combinations(schema, value, path)
        if isinstance(value, list):
            yield from self._check_items(schema, value, path)
        elif isinstance(value, dict):
            yield from self._check_properties(schema, value, path)

    def _check_combinations(self, schema: Mapping[str, Any], value: Any, path: Path) -> Iterator[Problem]:
        required = list(schema.get("allOf", ()))
        if "$ref" in schema:
            required.append(self._resolve(schema["$ref"]))
        if "if" in schema:
            required.append(schema.get("then" if self._fits(schema["if"], value) else "else", True))
        for inner in required:
            yield from self._check(inner, value, path)
        if "not" in schema and self._fits(schema["not"], value):
            yield Problem(path, f"Must not match {json.dumps(schema['not'])}")
        if "anyOf" in schema and not any(self._fits(inner, value) for inner in schema["anyOf"]):
            yield Problem(path, f"Must match one of {json.dumps(schema['anyOf'])}")
        if "oneOf" in schema and sum(self._fits(inner, value) for inner in schema["oneOf"]) != 1:
            yield Problem(path, f"Must match exactly one of {json.dumps(schema['oneOf'])}")

    def _check_items(self, schema: Mapping[str, Any], items: list[Any], path: Path) -> Iterator[Problem]:
        prefix = schema.get("prefixItems", ())
        for index, item in enumerate(items):
            inner = prefix[index] if index < len(prefix) else schema.get("items", True)
            yield from self._check(inner, item, (*path, index))
        if "contains" in schema and not any(self._fits(schema["contains"], item) for item in items):
            yield Problem(path, f"Must contain an item that matches {json.dumps(schema['contains'])}")

    def _check_properties(
        self, schema: Mapping[str, Any], given: dict[str, Any], path: Path
    ) -> Iterator[Problem]:
        required = list(schema.get("required", ()))
        for name, others in schema.get("dependentRequired", {}).items():
            required += others if name in given else ()
        yield from (Problem((*path, name), "Field required") for name in required if name not in given)
        properties, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        for name, value in given.items():
            yield from self._check(schema.get("propertyNames", True), name, (*path, name))
            schemas = [inner for pattern, inner in patterns.items() if re.search(pattern, name)]
            schemas += [properties[name]] if name in properties else []
            for inner in schemas or [schema.get("additionalProperties", True)]:
                yield from self._check(inner, value, (*path, name))


def _check_own_keywords(schema: Mapping[str, Any], value: Any) -> Iterator[str]:
    for keyword, bound in schema.items():
        if keyword in _BOUNDS:
            type_name, holds, complaint = _BOUNDS[keyword]
            if _has_type(value, type_name) and not holds(
                value if type_name == "number" else len(value), bound
            ):
                yield complaint.format(bound)
    if "const" in schema and _identity(value) != _identity(schema["const"]):
        yield f"Must be {json.dumps(schema['const'])}"
    if "enum" in schema and _identity(value) not in map(_identity, schema["enum"]):
        yield f"Must be one of {json.dumps(schema['enum'], ensure_ascii=False)}"
    if "pattern" in schema and isinstance(value, str) and not re.search(schema["pattern"], value):
        yield f"Must match the pattern {schema['pattern']}"
    if schema.get("uniqueItems") and isinstance(value, list) and len(set(map(_identity, value))) < len(value):
        yield "Must not repeat an item"


def _types_of(schema: Mapping[str, Any]) -> list[str]:
    named = schema.get("type", ())
    return [named] if isinstance(named, str) else list(named)


def _has_type(value: Any, name: str) -> bool:
    return type(value) in _TYPES[name] or (name == "integer" and type(value) is float and value.is_integer())


def _identity(value: Any) -> Hashable:
    """Equal for values that JSON holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ("array", *map(_identity, value))
    return (isinstance(value, bool), value)
