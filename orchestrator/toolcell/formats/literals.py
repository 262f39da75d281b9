"""Values written as JSON or as Python literals. They are read, never evaluated, and never completed."""

import json
import math
import re
from typing import Any, ClassVar

from toolcell.formats.scanner import Malformed, Markers, Reading, Scanner

MAX_DEPTH = 100

_WORD = re.compile(r"[\w.+-]*")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?")
_ANY_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_STRING_ENDS = {quote: Markers(quote, "\\\\", "\\" + quote[0]) for quote in ('"', "'", '"""', "'''")}
_ESCAPE = re.compile(
    r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[0-7]{1,3}|.)", re.S
)
_ESCAPED = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_JSON_STRINGS = json.JSONDecoder(strict=False)  # Models put raw newlines in strings.


class TooDeep(Malformed):
    def __init__(self) -> None:
        super().__init__(f"its values are nested more than {MAX_DEPTH} deep")


class Json:
    """Reads one value from a scanner. Other notations override the parts in which they differ."""

    brackets: ClassVar = {"[": "]"}
    constants: ClassVar[dict[str, Any]] = {"true": True, "false": False, "null": None}
    numbers = _JSON_NUMBER
    allows_trailing_comma = False

    def __init__(self, scan: Scanner) -> None:
        self.scan = scan
        self.objects: list[dict[str, Any]] = []
        """The objects that are still open, outermost first. After an error they hold what had been read."""

    def value(self, depth: int = 0) -> Reading[Any]:
        first = yield from self.scan.next_visible()
        if first != "{" and first not in self.brackets:
            return (yield from self.scalar(first))
        if depth >= MAX_DEPTH:
            raise TooDeep
        self.scan.step()
        if first == "{":
            return (yield from self.members("}", ":", depth + 1))
        items: list[Any] = []
        while (yield from self.continues(self.brackets[first], bool(items))):
            items.append((yield from self.value(depth + 1)))
            if first == "(" and len(items) == 1 and (yield from self.scan.accept(")")):
                return items[0]  # With no comma it is not a tuple.
        return items

    def object(self) -> Reading[dict[str, Any]]:
        yield from self.scan.expect("{")
        return (yield from self.members("}", ":", 1))

    def members(self, closer: str, separator: str, depth: int) -> Reading[dict[str, Any]]:
        members: dict[str, Any] = {}
        self.objects.append(members)
        while (yield from self.continues(closer, bool(members))):
            key = yield from self.key(separator)
            yield from self.scan.expect(separator)
            members[key] = {}  # Shows that the key was reached, should its value fail.
            members[key] = yield from self.value(depth)
        return self.objects.pop()

    def continues(self, closer: str, after_item: bool) -> Reading[bool]:
        """Read what lies between items, and say whether another follows."""
        character = yield from self.scan.next_visible()
        if after_item and character != closer:
            if character != ",":
                raise Malformed(f"a comma or {closer} was expected")
            self.scan.step()
            if not self.allows_trailing_comma:
                return True
            character = yield from self.scan.next_visible()
        if character == closer:
            self.scan.step()
        return character != closer

    def key(self, separator: str) -> Reading[str]:
        yield from self.scan.expect('"')
        return (yield from self.string('"'))

    def scalar(self, first: str) -> Reading[Any]:
        if first == '"':
            self.scan.step()
            return (yield from self.string(first))
        return self.word((yield from self.scan.span(_WORD)))

    def string(self, quote: str) -> Reading[str]:
        return self.unescape((yield from self.quoted(quote)))

    def quoted(self, quote: str) -> Reading[str]:
        """The text up to the closing quote, as it is written."""
        pieces: list[str] = []
        while (marker := (yield from self.scan.pour(_STRING_ENDS[quote], pieces.append))) != quote:
            if not marker:
                raise Malformed("a string never ends")
            pieces.append(marker)
        return "".join(pieces)

    def unescape(self, text: str) -> str:
        try:
            return str(_JSON_STRINGS.decode(f'"{text}"')) if "\\" in text else text
        except ValueError:
            raise Malformed("a string holds an escape that JSON does not have") from None

    @classmethod
    def word(cls, text: str) -> Any:
        """A constant or a number. An integer never passes through a float."""
        if text in cls.constants:
            return cls.constants[text]
        if cls.numbers.fullmatch(text) and len(text) <= 4000:  # Converting more digits takes quadratic time.
            if text.lstrip("+-").isdigit():
                return int(text)
            if math.isfinite(number := float(text)):
                return number
        raise Malformed("a value is not a literal")


class Python(Json):
    """Python's literals, and JSON's too, since models mix them."""

    brackets: ClassVar = {"[": "]", "(": ")"}
    constants: ClassVar[dict[str, Any]] = Json.constants | {"True": True, "False": False, "None": None}
    numbers = _ANY_NUMBER
    allows_trailing_comma = True

    def keywords(self) -> Reading[dict[str, Any]]:
        """The arguments of a call, after its opening parenthesis."""
        return (yield from self.members(")", "=", 1))

    def key(self, separator: str) -> Reading[str]:
        first = yield from self.scan.next_visible()
        key = yield from self.scan.span(_WORD) if separator == "=" else self.scalar(first)
        if separator == "=" and not key:
            raise Malformed("its arguments must be given by keyword")
        return key if isinstance(key, str) else json.dumps(key)

    def scalar(self, first: str) -> Reading[Any]:
        if first in ("'", '"'):
            return (yield from self.string((yield from self.scan.take(first * 3, first))))
        if first == "r" and (opener := (yield from self.scan.take('r"""', "r'''", 'r"', "r'"))):
            return (yield from self.quoted(opener[1:]))
        return (yield from super().scalar(first))

    def unescape(self, text: str) -> str:
        text = _ESCAPE.sub(_unescape_one, text)
        # Joins the halves of a character that was escaped the JSON way.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _unescape_one(match: re.Match[str]) -> str:
    code = match[1]
    if code in "xuU":  # Python refuses it too. It is probably a Windows path, which would be garbled.
        raise Malformed("a string holds a broken escape")
    if code[0] in "01234567":
        return chr(int(code, 8))
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, match[0])


def read_literal(text: str, notation: type[Json]) -> Any:
    """The value that the whole text spells."""
    scan = Scanner()
    scan.feed(text.strip())
    scan.closed = True
    try:
        next(notation(scan).value())  # A reader never waits on a closed scanner, so this ends it.
    except StopIteration as finished:
        if scan.exhausted:
            return finished.value
    raise Malformed("text follows a value")
