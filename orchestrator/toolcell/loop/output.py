"""A final answer that must fit a JSON Schema. The model gives it by calling a tool that never runs.

The schema is a caller's and is checked here, outside any sandbox, so it may neither fetch a reference
nor take long.
"""

import re
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from toolcell.loop.values import children, parse_arguments, parse_json
from toolcell.models.exchange import OfferedTool
from toolcell_proto.errors import UsageError

OUTPUT_TOOL = "final_result"
OUTPUT_INSTRUCTION = f"When you are done, give your answer by calling `{OUTPUT_TOOL}`, alone."
MAX_VALIDATION_SECONDS = 2

_WRAPPER = "result"
_FENCE = re.compile(r"\A```\w*\n|\n```\Z")


def output_tool(schema: dict[str, Any]) -> OfferedTool:
    if not _is_object(schema):  # A tool's arguments must be one.
        definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        inner = {key: value for key, value in schema.items() if key != "$defs"}
        schema = {"properties": {_WRAPPER: inner}, "required": [_WRAPPER], **definitions}
    return OfferedTool(OUTPUT_TOOL, "Give the final answer. This ends the conversation.", schema)


def output_from_call(schema: dict[str, Any], arguments: str) -> Any:
    """Raises ValueError, in words for the model."""
    value = parse_arguments(arguments)
    if _is_object(schema):
        return _validated(schema, value)
    if _WRAPPER not in value:
        raise ValueError(f"missing {_WRAPPER!r}")
    return _validated(schema, value[_WRAPPER])


def output_from_text(schema: dict[str, Any], text: str) -> Any:
    """Many models write the JSON as their reply, and not every model can be forced to call."""
    return _validated(schema, parse_json(_FENCE.sub("", text.strip())))


def check_output_schema(schema: dict[str, Any]) -> None:
    from jsonschema import Draft202012Validator, exceptions

    for part in _mappings(schema):
        for reference in (part.get("$ref"), part.get("$dynamicRef")):
            if isinstance(reference, str) and not reference.startswith("#"):
                raise UsageError(f"The output schema refers to {reference!r}. Put that schema in its $defs.")
        if "patternProperties" in part:
            raise UsageError("An output schema cannot use patternProperties. Use propertyNames instead.")
    try:
        Draft202012Validator.check_schema(schema)
    except exceptions.SchemaError as error:
        raise UsageError(f"The output schema is not valid at {error.json_path}: {error.message}") from None


def _is_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object"


def _mappings(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for child in children(value):
        yield from _mappings(child)


def _validated(schema: dict[str, Any], value: Any) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    deadline = time.monotonic() + MAX_VALIDATION_SECONDS
    keywords = Draft202012Validator.VALIDATORS | {"pattern": _linear_pattern}
    timed = {name: _before(deadline, keyword) for name, keyword in keywords.items()}
    validator = validators.extend(Draft202012Validator, timed)(_one_dialect(schema), registry=Registry())  # type: ignore[no-untyped-call]
    try:
        flaws = [
            f"{flaw.json_path}: {flaw.message[:300]}" for flaw in islice(validator.iter_errors(value), 10)
        ]
    except Unresolvable as error:
        raise UsageError(f"The output schema refers to {error.ref!r}, which it does not define.") from None
    if flaws:
        raise ValueError(f"not as the schema asks: {'; '.join(flaws)}")
    return value


def _one_dialect(value: Any) -> Any:
    """Without `$schema`, at which jsonschema would change to a validator that has none of our limits."""
    if isinstance(value, dict):
        return {key: _one_dialect(child) for key, child in value.items() if key != "$schema"}
    return [_one_dialect(child) for child in value] if isinstance(value, list) else value


def _before(deadline: float, keyword: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        if time.monotonic() > deadline:
            raise UsageError(
                f"Checking the answer took over {MAX_VALIDATION_SECONDS} s. Simplify its schema."
            )
        return keyword(*arguments)

    return timed


def _linear_pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Any]:
    """Python's `re` can backtrack for years, holding the GIL. Look-arounds need it, so they go unchecked."""
    from jsonschema import ValidationError

    try:
        matcher = SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError:
        return
    if isinstance(value, str) and not matcher.isinstance_python(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")
