"""Checks arguments against a tool's own `json_schema`. `jsonschema` is slow to import, so import this late.

The library ignores a keyword that it does not know, so a misspelt limit would limit nothing. Here a keyword
is either checked, or a mere annotation, or refused when the toolset is loaded.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from toolcell_proto.errors import LoadError

_KEYWORDS = {
    *Draft202012Validator.VALIDATORS,
    *("then", "else", "minContains", "maxContains", "nullable"),
    *("$schema", "$id", "$anchor", "$dynamicAnchor", "$defs", "definitions", "$comment", "$vocabulary"),
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator", "propertyOrdering"),
}
_TYPES = "null, boolean, integer, number, string, array, object"
# The library's messages begin with the whole value, which may be so long that the reason is cut off.
_COMPLAINTS = {
    "minimum": "Must be at least {}",
    "maximum": "Must be at most {}",
    "exclusiveMinimum": "Must be more than {}",
    "exclusiveMaximum": "Must be less than {}",
    "minLength": "Must have at least {} characters",
    "maxLength": "Must have at most {} characters",
    "minItems": "Must have at least {} items",
    "maxItems": "Must have at most {} items",
    "minProperties": "Must have at least {} properties",
    "maxProperties": "Must have at most {} properties",
    "const": "Must be {}",
    "enum": "Must be one of {}",
    "uniqueItems": "Must not repeat an item",
    "contains": "Must contain an item that matches {}",
    "not": "Must not match {}",
    "anyOf": "Must match one of {}",
    "oneOf": "Must match exactly one of {}",
}

Check = Callable[[Any, Any, Any, Any], Iterable[ValidationError]]
"""A keyword, called with the validator, the keyword's value, the instance and the schema."""


def _multiple_of(validator: Any, step: Any, instance: Any, _: Any) -> Iterator[ValidationError]:
    """Goes by decimal digits. In binary, 0.3 is no multiple of 0.1."""
    if not validator.is_type(instance, "number"):
        return
    if abs(instance) == math.inf or Fraction(str(instance)) % Fraction(str(step)):  # 1e999 is read as inf.
        yield ValidationError(f"Must be a multiple of {step}")


def _unless_nullable(check: Check) -> Check:
    """OpenAPI's `nullable` admits null, whatever the keywords beside it say."""
    return lambda validator, value, instance, schema: (
        () if instance is None and schema.get("nullable") else check(validator, value, instance, schema)
    )


_CHECKS: dict[str, Any] = {**Draft202012Validator.VALIDATORS, "multipleOf": _multiple_of}
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {keyword: _unless_nullable(check) for keyword, check in _CHECKS.items()}
)


class JsonSchema:
    def __init__(self, root: Mapping[str, Any]) -> None:
        if not isinstance(root, dict) or root.get("type") != "object":
            raise LoadError('json_schema must be a dict that describes the arguments, with "type": "object".')
        self.root = root
        try:
            self._schema = json.loads(json.dumps(root, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise LoadError(f"json_schema is not valid: {error}.") from None
        # `$schema` would make the library switch to a validator without `nullable`.
        self._schema.pop("$schema", None)
        # With no registry given, the library would download what a `$ref` names.
        self._validator = _Validator(self._schema, registry=Registry())

    def require_checkable(self) -> None:
        """Raises LoadError unless `check` enforces all that the schema says."""
        try:
            Draft202012Validator.check_schema(self._schema)
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self._schema))
            _require_known(self._schema, resolver, seen=set())
        except SchemaError as error:
            raise LoadError(f"json_schema is not valid: {_explain_schema(error)}.") from None

    def check(self, value: Any, limit: int) -> list[tuple[tuple[str | int, ...], str]]:
        """The place and the text of each problem."""
        try:
            errors = [best_match([error]) for error in islice(self._validator.iter_errors(value), limit)]
        except RecursionError:
            return [((), "Nested too deeply to be checked")]
        return [(tuple(error.absolute_path), _explain(error)) for error in errors]


def _require_known(schema: Any, resolver: Any, seen: set[int]) -> None:
    if isinstance(schema, bool) or id(schema) in seen:
        return
    seen.add(id(schema))
    for keyword, value in schema.items():
        if keyword not in _KEYWORDS and not keyword.startswith("x-"):
            raise LoadError(f"json_schema uses `{keyword}`, which JSON Schema 2020-12 lacks. Remove it.")
        if keyword == "nullable" and not isinstance(value, bool):
            raise SchemaError("", path=[keyword], instance=value)
        if keyword in ("$ref", "$dynamicRef"):
            try:
                target = resolver.lookup(value)
            except (Unresolvable, TypeError, ValueError):
                raise LoadError(f"json_schema's `{keyword}` {value!r} points to nothing inside it.") from None
            if id(target.contents) not in seen:  # It may lie under an annotation, which nothing has checked.
                Draft202012Validator.check_schema(target.contents)
                _require_known(target.contents, target.resolver, seen)
    for inner in DRAFT202012.create_resource(schema).subresources():
        _require_known(inner.contents, resolver.in_subresource(inner), seen)


def _explain_schema(error: SchemaError) -> str:
    if error.validator_value == ["object", "boolean"]:
        return f"{error.instance!r} stands where a schema should"
    keyword = next((step for step in reversed(error.absolute_path) if isinstance(step, str)), "")
    if keyword == "type":
        return f"the type {error.instance!r} is none of {_TYPES}"
    return f"`{keyword}` cannot be {error.instance!r}"


def _explain(error: ValidationError) -> str:
    keyword, expected = str(error.validator), error.validator_value
    if error.validator is None:
        return f"{json.dumps(error.instance)[:60]} is not allowed"
    if keyword == "type":
        return f"Must be of type {' or '.join(expected) if isinstance(expected, list) else expected}"
    if keyword == "pattern":
        return f"Must match the pattern {expected}"
    if keyword in _COMPLAINTS:
        return _COMPLAINTS[keyword].format(json.dumps(expected, ensure_ascii=False))
    return error.message
