"""The limit on every field of what callers and toolsets bring.

It is checked as a value enters, and not as a message is parsed, so that what is already stored still opens.
"""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import (
    MAX_COLLECTION_BYTES,
    MAX_FIELD_BYTES,
    MAX_JSON_DEPTH,
    MAX_TEXT_BYTES,
    MB,
    is_too_deep,
)


def check_fields(owner: str, fields: Iterable[tuple[str, Any]]) -> None:
    """Raise UsageError for the first that is past its limit. `fields` is a message, or names with values."""
    for name, value in fields:
        if isinstance(value, BaseModel):
            check_fields(name, value)
        elif value is not None:
            _check_field(owner, name, value)


def _check_field(owner: str, name: str, value: Any) -> None:
    subject = f"The {owner}'s {name}" if owner else f"The {name}"
    is_collection = isinstance(value, list | tuple | dict)
    limit = MAX_FIELD_BYTES.get(name, MAX_COLLECTION_BYTES if is_collection else MAX_TEXT_BYTES)
    if _size(subject, value, limit) > limit:
        stated = f"{limit // MB} MB" if limit >= MB else f"{limit // 1024} kB"
        remedy = "Shorten it, and pass large data as files." if limit >= MB else "Shorten it."
        raise UsageError(f"{subject} cannot be over {stated}. {remedy}")
    if is_too_deep(value):
        raise UsageError(f"{subject} cannot be nested more than {MAX_JSON_DEPTH} levels deep.")


def _size(subject: str, value: Any, limit: int) -> int:
    """The bytes of a text in UTF-8, or of anything else as JSON. Counting a text stops past the limit."""
    try:
        return len(value[: limit + 1].encode() if isinstance(value, str) else to_json(value))
    except UnicodeEncodeError as error:
        raise UsageError(f"{subject} is not valid Unicode at character {error.start + 1}.") from None
    except (PydanticSerializationError, ValueError) as error:
        raise UsageError(f"{subject} must be something that JSON can hold: {error}") from None
