"""Finds the spellings of secrets in text, data and streams, and replaces them."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from toolcell_workers.spellings import Spelling
from toolcell_workers.unparsed import UnparsedJson

MARK = "[redacted]"
CONTEXT_LENGTH = 16  # A stream keeps this much earlier text, since a pattern may look behind.
MIN_LENGTH_IN_BINARY = 4  # A shorter match would occur in binary data by chance.

_OWN_FIELDS = {"kind", "trace_id", "id", "parent_id", "start_ns", "end_ns"}
"""Fields that hold no text of a tool's, and that a short secret must not spoil."""

Value = TypeVar("Value")


class Redactor:
    def __init__(self, spellings: Iterable[Spelling]) -> None:
        self._patterns: dict[str, str] = {}
        # The longest text matches first. Of two patterns for one text, the shorter asks less of its context.
        for text, pattern, _ in sorted(spellings, key=lambda each: (-len(each.text), len(each.pattern))):
            self._patterns.setdefault(text, pattern)
        # With a point added, since a stream cannot judge "1234." until it sees whether a digit follows.
        self._sorted = sorted(f"{text}." for text in self._patterns)
        self._longest = max(map(len, self._sorted), default=0)

    def find(self, text: str, start: int = 0) -> Iterator[re.Match[str]]:
        # Searching for each is many times faster than one pattern, and most texts hold none.
        if found := [pattern for spelling, pattern in self._patterns.items() if spelling in text]:
            matches = re.compile("|".join([*found, re.escape(MARK)])).finditer(text, start)
            # An earlier mark is passed over whole, so redacting twice changes nothing more.
            yield from (match for match in matches if match[0] != MARK)

    def unfinished_from(self, text: str) -> int:
        """The start of the tail that a stream must hold back, since more text decides whether it matches."""
        for position in range(max(0, len(text) - self._longest), len(text)):
            index = bisect_left(self._sorted, ending := text[position:])
            if index < len(self._sorted) and self._sorted[index].startswith(ending):
                return position
        return len(text)

    def redact(self, value: Value) -> Value:
        """A copy of text, JSON data or a message, with every match replaced."""
        return self._redact(value) if self._patterns else value

    def _redact(self, value: Any) -> Any:
        if type(value) is str:
            return RedactedStream(self).add(value, final=True)
        if type(value) in (int, float):
            return MARK if str(value) in self._patterns else value
        if isinstance(value, bytes):
            return os.fsencode(self._redact(os.fsdecode(value)))
        if isinstance(value, UnparsedJson):
            return value.replace_scalars(
                lambda text: any(each in text for each in self._patterns), self._redact
            )
        if isinstance(value, list | tuple):
            return type(value)(map(self._redact, value))
        if isinstance(value, dict):
            return {self._redact(key): self._redact(item) for key, item in value.items()}
        if isinstance(value, BaseModel):
            free = {name: self._redact(item) for name, item in value if name not in _OWN_FIELDS}
            return value.model_copy(update=free)
        return value


class RedactedStream:
    """Redacts text that arrives in pieces, as if it had come whole. `replace` gives each match's new text."""

    def __init__(self, redactor: Redactor, replace: Callable[[re.Match[str]], str] = lambda _: MARK) -> None:
        self.unfinished = ""
        self._context = ""
        self._redactor = redactor
        self._replace = replace

    def add(self, text: str, final: bool = False) -> str:
        text, start, pieces = self._context + self.unfinished + text, len(self._context), []
        settled = len(text) if final else self._redactor.unfinished_from(text)
        for match in self._redactor.find(text, start):
            if match.start() >= settled:
                break
            pieces += [text[start : match.start()], self._replace(match)]
            start = match.end()
        end = max(start, settled)
        self._context, self.unfinished = text[max(0, end - CONTEXT_LENGTH) : end], text[end:]
        return "".join(pieces) + text[start:end]
