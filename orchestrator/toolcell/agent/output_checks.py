"""A sub-agent's output is checked only against a JSON Schema, which may leave out checks of its type."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from toolcell.loop.validation import linear_matcher

_NOT_CHECKS = {"metadata", "serialization", "default", "expected", "python_schema", "config"}
# These can be written as strings, to which a JSON Schema applies no bounds.
_WRITTEN_AS_TEXT = {"date", "datetime", "time", "timedelta", "decimal"}
_LIMITS = {"gt", "ge", "lt", "le", "now_op", "tz_constraint", "multiple_of", "max_digits", "decimal_places"}
_DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def schema_for_sub_agent(output_type: Any) -> dict[str, Any]:
    return TypeAdapter(output_type).json_schema(schema_generator=_CheckedDecimals)


class _CheckedDecimals(GenerateJsonSchema):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> dict[str, Any]:
        """pydantic's own schema takes any string."""
        return {"anyOf": [{"type": "number"}, {"type": "string", "pattern": _DECIMAL}]}


def python_only_check(output_type: Any) -> str | None:
    """The first check that the type's schema leaves out, in words."""
    return next(_find(TypeAdapter(output_type).core_schema, ""), None)


def _find(part: Any, field: str) -> Iterator[str]:
    if isinstance(part, list | tuple):
        for each in part:
            yield from _find(each, field)
    elif isinstance(part, Mapping):
        field = part.get("name", field) if part.get("type") == "dataclass-field" else field
        if check := _check_in(part):
            yield f"{check} on `{field}`" if field else check
        for key, child in part.items():
            if key in ("fields", "choices") and isinstance(child, Mapping):  # Their keys are the user's.
                for name, each in child.items():
                    yield from _find(each, name if key == "fields" else field)
            elif key not in _NOT_CHECKS:
                yield from _find(child, field)


def _check_in(schema: Mapping[str, Any]) -> str | None:
    kind = str(schema.get("type"))
    if kind.startswith("function-") or callable(schema.get("discriminator")):
        return "a validator"
    if schema.get("custom_init") or (schema.get("post_init") and not _only_sets_private(schema)):
        return "code that runs when it is made"
    if kind in _WRITTEN_AS_TEXT and schema.keys() & _LIMITS:
        return f"a limit on a {kind}"
    if kind in ("complex", "json"):
        return f"a {kind} value"
    if pattern := schema.get("pattern"):
        return None if linear_matcher(getattr(pattern, "pattern", pattern)) else "a pattern with look-arounds"
    return None


def _only_sets_private(schema: Mapping[str, Any]) -> bool:
    """pydantic gives a `model_post_init` of its own to a model that has private attributes."""
    method = getattr(schema["cls"], "model_post_init", None)
    return getattr(method, "__module__", "").startswith("pydantic.")
