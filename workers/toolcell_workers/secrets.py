"""The operator's secrets: read for one call, and taken out of whatever that call sends back."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from toolcell_proto.errors import UsageError

_PREFIX = "TOOLCELL_SECRET_"
_MARK = "[redacted]"

Value = TypeVar("Value")


class Secrets:
    def __init__(self, names: Sequence[str]) -> None:
        self.values = {name: os.environ.get(_PREFIX + name, "") for name in names}
        if missing := [name for name, value in self.values.items() if not value.strip()]:
            raise UsageError(
                f"The tool needs the secret {missing[0]}, which the worker does not have. "
                f"Set {_PREFIX}{missing[0]} in the worker's environment."
            )
        # A traceback shows a string as its repr, and a print often shows it inside JSON.
        spellings = {
            spelling
            for value in self.values.values()
            for spelling in (value, value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1])
        }
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._spellings))) if names else None

    def redact(self, value: Value) -> Value:
        """A copy of text, JSON data or a message, with every exact match replaced."""
        return self._redact(value, self._pattern) if self._pattern else value

    def split_unfinished(self, text: str) -> tuple[str, str]:
        """Split text that will be continued, before any ending that could grow into a secret."""
        if not self._pattern:
            return text, ""
        matches = [match.span() for match in self._pattern.finditer(text)]
        for position in range(max(0, len(text) - len(self._spellings[0])), len(text)):
            ending = text[position:]
            if any(each != ending and each.startswith(ending) for each in self._spellings) and not any(
                start < position < end for start, end in matches
            ):
                return text[:position], ending
        return text, ""

    def _redact(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if type(value) is str:
            return pattern.sub(_MARK, value)
        if type(value) in (int, float):
            return _MARK if str(value) in self._spellings else value
        if isinstance(value, bytes):
            for spelling in self._spellings:
                value = value.replace(os.fsencode(spelling), _MARK.encode())
            return value
        if isinstance(value, list | tuple):
            return type(value)(self._redact(item, pattern) for item in value)
        if isinstance(value, dict):
            return {self._redact(key, pattern): self._redact(item, pattern) for key, item in value.items()}
        if isinstance(value, BaseModel):
            free = {name: self._redact(item, pattern) for name, item in value if name in _FREE_FIELDS}
            return value.model_copy(update=free)
        return value


_FREE_FIELDS = {
    *("output", "error", "images", "files"),  # Of a result, whose prints are redacted as they arrive.
    *("message", "code", "details", "data", "path"),
    *("name", "attributes"),
}
"""The fields of messages whose content a tool chooses. A short secret must not spoil an id or a count."""
