"""Reads the JSON that a model wrote, within the limits that the ledger can store and read back."""

import math
from typing import Any

from pydantic_core import from_json

from toolcell_proto.limits import MAX_ARGUMENTS_BYTES, MAX_JSON_DEPTH


def parse_json(text: str) -> Any:
    """Raises ValueError, in words for the model."""
    encoded = text.encode(errors="surrogatepass")
    if len(encoded) > MAX_ARGUMENTS_BYTES:
        raise ValueError(f"longer than {MAX_ARGUMENTS_BYTES} bytes")
    try:
        value = from_json(encoded, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        if any(isinstance(item, float) and math.isinf(item) for item in level):
            raise ValueError("not valid JSON: a number is too large")
        level = [child for item in level for child in children(item)]
        if not level:
            return value
    raise ValueError(f"nested more than {MAX_JSON_DEPTH} deep")


def parse_arguments(text: str) -> dict[str, Any]:
    arguments = parse_json(text) if text.strip() else {}
    if not isinstance(arguments, dict):
        raise ValueError("not a JSON object")
    return arguments


def children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
