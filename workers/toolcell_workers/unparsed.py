"""Large JSON from a sandbox, which the worker checks, redacts and passes on as text.

As Python objects, small records take forty times the memory of their text, and building them holds the GIL
for as long as a hundred other calls take. So msgspec checks the grammar, and the rest is done piece by piece.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NotRequired, TypedDict

from pydantic_core import from_json, to_json

from toolcell_proto.calls import CallResult
from toolcell_proto.limits import MAX_JSON_DEPTH
from toolcell_proto.message import Message

LARGE_BYTES = 64 * 1024

_PIECE_BYTES = 32 * 1024
# With these two escapes in their long forms, every quote begins or ends a string. The order matters.
_LONG_ESCAPES = ((rb"\\", rb"\u005c"), (rb"\"", rb"\u0022"))
_NUMBER = re.compile(rb"-?[0-9][0-9.eE+-]*")
_SCALAR = re.compile(rb'"[^"]*"|' + _NUMBER.pattern)
_TO_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_TO_ZEROS = bytes.maketrans(b"123456789E+", b"000000000ee")
_TO_SPACES = bytes.maketrans(b'"\n\r\t', b"    ")


@dataclass(frozen=True)
class UnparsedJson:
    """Stands in a result for its `output`, or for its error's `details`. It never leaves the worker."""

    text: bytes = field(repr=False)

    def replace_scalars(
        self, is_suspect: Callable[[str], bool], replace: Callable[[Any], Any]
    ) -> "UnparsedJson":
        """Replace keys, strings and numbers. `is_suspect` gets many at once, as one text without escapes."""
        is_changed = False

        def replace_one(match: re.Match[bytes]) -> bytes:
            nonlocal is_changed
            if (new := replace(old := from_json(match[0]))) == old:
                return match[0]
            is_changed = True
            return to_json(new)

        pieces = [
            _SCALAR.sub(replace_one, piece)
            if is_suspect(from_json(b'"%s"' % piece.translate(_TO_SPACES)))
            else piece
            for piece in _pieces(self.text)
        ]
        return UnparsedJson(b"".join(pieces)) if is_changed else self


def read_fields(answer: bytes) -> dict[str, Any]:
    """The fields of a sandbox's answer. Raises RecursionError if it is too deep, and otherwise ValueError."""
    fields: dict[str, Any] = _decoder()(answer)
    for holder, name in ((fields, "output"), (fields.get("error") or {}, "details")):
        if name in holder:
            _check(text := bytes(holder[name]))
            holder[name] = UnparsedJson(text) if len(text) > LARGE_BYTES else from_json(text)
    return fields


def parsed(value: Any) -> Any:
    return from_json(value.text) if isinstance(value, UnparsedJson) else value


def encode(result: CallResult) -> bytes | None:
    """The result as JSON, if a part of it is unparsed."""
    if isinstance(result.output, UnparsedJson):
        return _dump_with(result, "output", result.output.text)
    if (error := result.error) and isinstance(error.details, UnparsedJson):
        return _dump_with(result, "error", _dump_with(error, "details", error.details.text))
    return None


def as_text(result: CallResult) -> CallResult:
    """For those who only show a result. An unparsed part becomes a string, which holds its JSON."""

    def show(value: UnparsedJson) -> Any:
        return from_json(value.text) if value.text.startswith(b'"') else value.text.decode()

    if isinstance(result.output, UnparsedJson):
        return result.model_copy(update={"output": show(result.output)})
    if (error := result.error) and isinstance(error.details, UnparsedJson):
        return result.model_copy(update={"error": error.model_copy(update={"details": show(error.details)})})
    return result


def _dump_with(message: Message, name: str, value: bytes) -> bytes:
    rest = message.model_dump_json(exclude_defaults=True, exclude={name}).encode()
    return b"".join([b'{"%s":' % name.encode(), value, b"" if rest == b"{}" else b",", rest[1:]])


@cache
def _decoder() -> Callable[[bytes], Any]:
    from msgspec import Raw, json  # Here, so that it does not slow a worker's start.

    class Picture(TypedDict):
        data: str
        media_type: NotRequired[str]

    class Error(TypedDict, total=False):
        kind: str
        message: str
        code: str | None
        details: Raw
        retryable: bool

    class Answer(TypedDict, total=False):
        output: Raw
        message: str | None
        images: list[Picture]
        error: Error | None
        left_files: bool

    return json.Decoder(Answer).decode


def _check(text: bytes) -> None:
    """What a reader would refuse in JSON that msgspec has only skipped: its encoding, numbers and depth."""
    if text.startswith(b'"'):  # One string has neither numbers nor depth.
        text.decode()
        return
    depth = 0
    for piece in _pieces(text):
        piece.decode()
        zeros = piece.translate(_TO_ZEROS)
        if b"e000" in zeros or b"0" * 200 in zeros:  # Any other number is below 1e300.
            numbers = from_json(b"[%s]" % b",".join(_NUMBER.findall(_without_strings(piece))))
            if math.inf in map(abs, numbers):
                raise ValueError("A number is infinite.")
        brackets = _without_strings(piece.translate(_TO_SQUARE, _NOT_STRUCTURE).replace(b'""', b""))
        brackets = b"[" * depth + brackets
        depth = 2 * brackets.count(b"[") - len(brackets)
        brackets += b"]" * depth
        for _ in range(MAX_JSON_DEPTH):  # Each round removes the innermost level.
            if not (brackets := brackets.replace(b"[]", b"")):
                break
        else:
            raise RecursionError


def _pieces(text: bytes) -> Iterator[bytes]:
    """Valid JSON, with its long escapes, in pieces that cut no string and no number."""
    start, open_string = 0, list[bytes]()
    while start < len(text):
        end = text.find(b",", start + _PIECE_BYTES) + 1 or len(text)  # No escape or character holds a comma.
        piece, start = text[start:end], end
        if b"\\" in piece:
            for short, long in _LONG_ESCAPES:
                piece = piece.replace(short, long)
        is_cut = (piece.count(b'"') + bool(open_string)) % 2
        if (last := piece.rfind(b'"') if is_cut else len(piece)) < 0:
            open_string.append(piece)
        else:
            yield b"".join([*open_string, piece[:last]])
            open_string = [piece[last:]] if is_cut else []
        time.sleep(0)  # Or another call's thread would wait 5 ms each time that it needs the GIL.


def _without_strings(piece: bytes) -> bytes:
    return b"".join(piece.split(b'"')[::2])
