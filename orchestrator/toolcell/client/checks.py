"""Checks on what callers pass, made before anything is sent."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from toolcell.models.image_headers import read_header
from toolcell_proto.calls import Image
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.limits import MAX_KEY_LENGTH, MAX_PROMPT_BYTES, MB

Prompt = str | Sequence[str | Image]

MAX_PROMPT_PARTS = 1000
_ID = re.compile("[0-9a-f]{20}")


def check_id(noun: str, id: str) -> str:
    if not (isinstance(id, str) and _ID.fullmatch(id)):
        raise NotFoundError(f"There is no {noun} {str(id)[:40]!r}: an id is 20 hexadecimal digits.")
    return id


def check_label(noun: str, label: str) -> str:
    if not (isinstance(label, str) and 0 < len(label) <= MAX_KEY_LENGTH and label.isprintable()):
        raise UsageError(f"A {noun} is a line of text of 1 to {MAX_KEY_LENGTH} characters.")
    return label


def check_context(context: Mapping[str, Any] | None, noun: str = "context") -> dict[str, Any]:
    """The caller's values as a tool will see them."""
    if not context:
        return {}
    try:
        values: dict[str, Any] = from_json(to_json(dict(context)))
    except (PydanticSerializationError, TypeError, ValueError) as error:
        raise UsageError(f"The {noun} must be a mapping that JSON can hold: {error}") from None
    check_fields("", [(noun, values)])
    return values


def check_prompt(prompt: Prompt) -> tuple[str, tuple[str | Image, ...]]:
    """The prompt's text and, if it has images, all its parts."""
    given: Sequence[Any] = prompt if isinstance(prompt, list | tuple) else [prompt]
    if len(given) > MAX_PROMPT_PARTS:
        raise UsageError(f"A prompt may have at most {MAX_PROMPT_PARTS} texts and images.")
    if any(isinstance(part, Mapping) and ("role" in part or "parts" in part) for part in given):
        raise UsageError("The prompt is what the user says now. Give earlier messages as history=.")
    parts = tuple(part for part in given if not isinstance(part, str) or part.strip())
    if not parts or not all(isinstance(part, str | Image) for part in parts):
        raise UsageError("The prompt must be some text, or a list of texts and toolcell.Image(data=...).")
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    check_fields("", [("prompt", text)])
    if not (images := [part.data for part in parts if isinstance(part, Image)]):
        return text, ()
    if len(text.encode()) + sum(map(len, images)) > MAX_PROMPT_BYTES:
        raise UsageError(
            f"The prompt cannot be over {MAX_PROMPT_BYTES // MB} MB with its images. Scale them down."
        )
    for number, data in enumerate(images, 1):
        if read_header(data) is None:
            raise UsageError(
                f"The prompt's image {number} is not a whole PNG, JPEG, GIF or WebP image. "
                "Its data must be the file's own bytes."
            )
    return text or "[No text, only images.]", parts
