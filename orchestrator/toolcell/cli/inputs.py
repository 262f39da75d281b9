"""Reads the files and values that options name. Each mistake says which one it is about."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_PROMPT_BYTES, MB


def read_bytes(path: Path, max_bytes: int = MAX_PROMPT_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path} is over {max_bytes // MB} MB. Make it smaller.")
    return data


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path, kind: type = object, max_bytes: int = MAX_PROMPT_BYTES) -> Any:
    return parse_json(read_bytes(path, max_bytes).removeprefix(BOM_UTF8), str(path), kind)


def parse_json(text: str | bytes, subject: str, kind: type = object) -> Any:
    """`kind` is `dict` for what has to be a JSON object."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise UsageError(f"{subject} is not JSON in UTF-8: {error}.") from None
    if not isinstance(value, kind):
        raise UsageError(f'{subject} must be a JSON object, as in {{"name": "value"}}.')
    return value
