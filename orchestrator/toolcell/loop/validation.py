"""Checks a value against a caller's JSON Schema.

This happens outside any sandbox, so the schema may neither fetch a reference nor take long.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial, reduce
from itertools import islice
from operator import getitem
from typing import Any, cast

from pydantic_core import SchemaError, SchemaValidator, core_schema, to_json

from toolcell.loop.values import parse_json
from toolcell_proto.errors import UsageError
from toolcell_proto.json_schema import objects_in

MAX_SCHEMA_BYTES = 256 * 1024
MAX_VALIDATION_SECONDS = 2

_MAX_FLAWS = 10
_MAX_UNQUOTED = 1000
_MAX_SCALAR_CHARS = 100

# These are refused, because one can take hours and the deadline is checked only between keywords.
# Each maps to the keyword to use instead.
_UNBOUNDED = {
    "patternProperties": "propertyNames",
    "unevaluatedProperties": "additionalProperties",
    "unevaluatedItems": "items",
}


def check_schema(schema: dict[str, Any], subject: str) -> None:
    """`subject` names the schema, as the first words of an error."""
    from jsonschema import Draft202012Validator as Dialect

    if len(to_json(schema)) > MAX_SCHEMA_BYTES:
        raise UsageError(f"{subject} is over {MAX_SCHEMA_BYTES // 1024} KB. Simplify it.")
    if flaws := find_flaws(Dialect.META_SCHEMA, schema, subject, format_checker=Dialect.FORMAT_CHECKER):
        raise UsageError(f"{subject} is not valid at {flaws[0]}")
    for part in objects_in(schema):
        for reference in (part.get("$ref"), part.get("$dynamicRef")):
            if isinstance(reference, str) and not reference.startswith("#"):
                raise UsageError(f"{subject} refers to {reference!r}. Put that schema in its $defs.")
        for keyword in _UNBOUNDED.keys() & part.keys():
            raise UsageError(f"{subject} cannot use {keyword}. Use {_UNBOUNDED[keyword]} instead.")


def find_flaws(schema: Any, value: Any, subject: str, **options: Any) -> list[str]:
    errors = _find_errors(schema, value, subject, _MAX_FLAWS, **options)
    return [f"{error.json_path}: {error.message[:300]}" for error in errors]


def unquote_scalars(schema: Any, arguments: dict[str, Any], subject: str) -> dict[str, Any]:
    """A copy with 3 for "3" and true for "true", wherever the schema refuses a string."""
    arguments = deepcopy(arguments)
    errors = _find_errors(schema, arguments, subject, _MAX_UNQUOTED)
    while errors:
        error = errors.pop()
        errors += error.context  # Why each branch of an `anyOf` failed.
        if error.validator == "type" and isinstance(text := error.instance, str) and error.absolute_path:
            with suppress(ValueError):
                if len(text) <= _MAX_SCALAR_CHARS and isinstance(scalar := parse_json(text), int | float):
                    *path, last = error.absolute_path
                    holder = reduce(getitem, path, arguments)
                    if holder[last] == text:  # With `propertyNames`, the text is a key.
                        holder[last] = scalar
    return arguments


def _find_errors(schema: Any, value: Any, subject: str, limit: int, **options: Any) -> list[Any]:
    import attrs
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    deadline = time.monotonic() + MAX_VALIDATION_SECONDS
    linear: dict[str, Callable[..., Any]] = {"pattern": _linear_pattern, "uniqueItems": _linear_unique}
    keywords = Draft202012Validator.VALIDATORS | linear
    timed = {name: _before(deadline, keyword, subject) for name, keyword in keywords.items()}
    limited = validators.extend(Draft202012Validator, timed)  # type: ignore[no-untyped-call]
    # At a nested `$schema`, jsonschema's own `evolve` would switch to a validator without these limits.
    limited.evolve = attrs.evolve
    try:
        return list(islice(limited(schema, registry=Registry(), **options).iter_errors(value), limit))
    except Unresolvable as error:
        raise UsageError(f"{subject} refers to {error.ref!r}, which it does not define.") from None
    except RecursionError:
        raise UsageError(f"{subject} goes too deep to be checked. Simplify it.") from None


@cache
def string_formats() -> Any:
    """A `format_checker` that accepts what pydantic does, so an answer that fits its type fits its schema."""
    from jsonschema import FormatChecker

    schemas = {
        "date": core_schema.date_schema(),
        "date-time": core_schema.datetime_schema(),
        "time": core_schema.time_schema(),
        "duration": core_schema.timedelta_schema(),
        "uri": core_schema.url_schema(),
        "uuid": core_schema.uuid_schema(),
        **{f"uuid{version}": {"type": "uuid", "version": version} for version in (1, 3, 4, 5, 6, 7, 8)},
    }
    checker = FormatChecker(["email", "ipv4", "ipv6"])
    for name, schema in schemas.items():
        checker.checks(name)(partial(_has_format, SchemaValidator(cast(Any, schema))))
    return checker


def _has_format(validator: SchemaValidator, value: object) -> bool:
    return not isinstance(value, str) or validator.isinstance_python(value)


def linear_matcher(pattern: str) -> SchemaValidator | None:
    """A matcher that takes linear time, or None for a pattern with look-arounds or back-references.

    Python's `re` has those, but it can backtrack for years while it holds the GIL.
    """
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return None


def _before(deadline: float, keyword: Callable[..., Any], subject: str) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        if time.monotonic() > deadline:
            raise UsageError(f"{subject} took over {MAX_VALIDATION_SECONDS} s to check. Simplify it.")
        return keyword(*arguments)

    return timed


def _linear_pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Any]:
    from jsonschema import ValidationError

    if (
        isinstance(value, str)
        and (matcher := linear_matcher(pattern))
        and not matcher.isinstance_python(value)
    ):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _linear_unique(_validator: Any, unique: bool, value: Any, _schema: Any) -> Iterator[Any]:
    """jsonschema's own check takes quadratic time."""
    from jsonschema import ValidationError

    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("has repeated items")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(child)) for key, child in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    # As text, because `True == 1`, and because numbers can be chosen so that their hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
