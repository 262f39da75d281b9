"""Checks on what callers pass, made before anything is sent."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.limits import MAX_KEY_LENGTH

_ID = re.compile("[0-9a-f]{20}")


def check_id(noun: str, id: str) -> str:
    if not (isinstance(id, str) and _ID.fullmatch(id)):
        raise NotFoundError(f"There is no {noun} {str(id)[:40]!r}: an id is 20 hexadecimal digits.")
    return id


def check_label(noun: str, label: str) -> str:
    if not (isinstance(label, str) and 0 < len(label) <= MAX_KEY_LENGTH and label.isprintable()):
        raise UsageError(f"A {noun} is a line of text of 1 to {MAX_KEY_LENGTH} characters.")
    return label


def check_context(context: Mapping[str, Any] | None) -> dict[str, Any]:
    """The caller's values as a tool will see them."""
    if not context:
        return {}
    try:
        values: dict[str, Any] = from_json(to_json(dict(context)))
    except (PydanticSerializationError, TypeError, ValueError) as error:
        raise UsageError(f"The context must be a mapping that JSON can hold: {error}") from None
    check_fields("", [("context", values)])
    return values


def check_prompt(prompt: str) -> None:
    if not isinstance(prompt, str) or not prompt.strip():
        raise UsageError("The prompt must be some text.")
    check_fields("", [("prompt", prompt)])
