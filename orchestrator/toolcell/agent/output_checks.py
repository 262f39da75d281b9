"""Finds the checks of an `output_type` that its JSON Schema leaves out, so that only Python can make them."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter

from toolcell.loop.validation import linear_matcher

_NOT_CHECKS = {"metadata", "serialization", "default", "expected", "python_schema", "config"}
_TIMES = {"date", "datetime", "time", "timedelta"}
_TIME_LIMITS = {"gt", "ge", "lt", "le", "now_op", "tz_constraint"}


def python_only_check(output_type: Any) -> str | None:
    """The first one, in words."""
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
    if kind in _TIMES and schema.keys() & _TIME_LIMITS:
        return f"a limit on a {kind}"
    if kind in ("decimal", "complex", "json"):
        return f"a {kind} value"
    if pattern := schema.get("pattern"):
        return None if linear_matcher(getattr(pattern, "pattern", pattern)) else "a pattern with look-arounds"
    return None


def _only_sets_private(schema: Mapping[str, Any]) -> bool:
    """pydantic gives a `model_post_init` of its own to a model that has private attributes."""
    method = getattr(schema["cls"], "model_post_init", None)
    return getattr(method, "__module__", "").startswith("pydantic.")
