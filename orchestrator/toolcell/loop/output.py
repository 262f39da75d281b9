"""A final answer that must fit a JSON Schema. The model gives it by calling a tool that never runs."""

import re
from typing import Any

from toolcell.loop.validation import check_schema, find_flaws, string_formats
from toolcell.loop.values import parse_arguments, parse_json
from toolcell.models.exchange import OfferedTool
from toolcell_proto.json_schema import relocate

OUTPUT_TOOL = "final_result"
OUTPUT_INSTRUCTION = f"When you are done, give your answer by calling `{OUTPUT_TOOL}`, alone."
_SUBJECT = "The output schema"
_WRAPPER = "result"
_FENCE = re.compile(r"\A```\w*\n|\n```\Z")


def output_tool(schema: dict[str, Any]) -> OfferedTool:
    if not _is_object(schema):  # A tool's arguments must be an object.
        inner = relocate(schema, f"#/properties/{_WRAPPER}", unmoved=("#/$defs/",))
        definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
        schema = {"properties": {_WRAPPER: inner}, "required": [_WRAPPER], **definitions}
    return OfferedTool(
        OUTPUT_TOOL, "Give the final answer. This ends the conversation.", schema, is_output=True
    )


def output_from_call(schema: dict[str, Any], arguments: str) -> Any:
    """Raises ValueError, in words for the model."""
    value = parse_arguments(arguments, output_tool(schema).parameters)
    if _is_object(schema):
        return _validated(schema, value)
    if _WRAPPER not in value:
        raise ValueError(f"missing {_WRAPPER!r}")
    return _validated(schema, value[_WRAPPER])


def output_from_text(schema: dict[str, Any], text: str) -> Any:
    """Many models write the JSON as their reply, and not every model can be forced to call."""
    return _validated(schema, parse_json(_FENCE.sub("", text.strip()), schema))


def check_output_schema(schema: dict[str, Any]) -> None:
    check_schema(schema, _SUBJECT)


def _is_object(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "object"


def _validated(schema: dict[str, Any], value: Any) -> Any:
    if flaws := find_flaws(schema, value, _SUBJECT, format_checker=string_formats()):
        raise ValueError(f"not as the schema asks: {'; '.join(flaws)}")
    return value
