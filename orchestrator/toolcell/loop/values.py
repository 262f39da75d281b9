"""Reads the JSON that a model wrote, within the limits that the ledger can store and read back."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from toolcell_proto.limits import MAX_ARGUMENTS_BYTES, MAX_JSON_DEPTH, is_too_deep
from toolcell_runner.authoring.conforming import keep_digits


def parse_json(text: str, schema: Mapping[str, Any] | None = None) -> Any:
    """Raises ValueError, in words for the model.

    A number keeps the digits that a float would lose, if its place in `schema` can hold them.
    """
    value = _parse(text)
    if schema:
        # A tool's schema comes from a sandbox, and may be malformed.
        with suppress(AttributeError, TypeError):
            if (exact := keep_digits(text, lambda: dict(schema))) is not text:
                return _parse(exact)
    return value


def parse_arguments(text: str, schema: Mapping[str, Any] | None = None) -> dict[str, Any]:
    arguments = parse_json(text, schema) if text.strip() else {}
    if not isinstance(arguments, dict):
        raise ValueError("not a JSON object")
    return arguments


def _parse(text: str) -> Any:
    encoded = text.encode(errors="surrogatepass")
    if len(encoded) > MAX_ARGUMENTS_BYTES:
        raise ValueError(f"longer than {MAX_ARGUMENTS_BYTES} bytes")
    try:
        value = from_json(encoded, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if is_too_deep(value):
        raise ValueError(f"nested more than {MAX_JSON_DEPTH} deep")
    try:
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity.
    except ValueError:
        raise ValueError("not valid JSON: a number is too large") from None
    return value
