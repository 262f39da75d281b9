"""A cursor over text that may still be arriving.

Whatever reads from it is a generator, which yields when it needs more text and carries on where it stopped.
So nothing is scanned again when a chunk arrives. No method answers until more text could not change its
answer, which is why every way of chunking gives the same result.
"""

import io
import re
from collections.abc import Callable, Generator, Iterable
from itertools import groupby
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.:/-]*")


class Malformed(Exception):
    """A call began and cannot be read. The message is for the model."""


class Declined(Exception):
    """What follows the marker is not this reader's grammar."""


class Markers:
    """Literal strings to search for. The leftmost wins, and of those the longest."""

    def __init__(self, *markers: str) -> None:
        ordered = sorted(set(markers))
        self.beginnings = {marker[:length] for marker in ordered for length in range(1, len(marker))}
        self.whole = re.compile(_as_tree(ordered, ""))
        self.whole_or_cut = re.compile(_as_tree(ordered, r"|\Z"))


def _as_tree(ordered: Iterable[str], otherwise: str) -> str:
    """A pattern in the form of a prefix tree, so that more markers do not make a search slower."""
    branches = []
    for first, group in groupby(ordered, key=lambda marker: marker[0]):
        rests = [marker[1:] for marker in group]
        pattern = re.escape(first)
        if longer := [rest for rest in rests if rest]:
            pattern += f"(?:{_as_tree(longer, otherwise)}{otherwise}){'?' if '' in rests else ''}"
        branches.append(pattern)
    return "|".join(branches)


class Scanner:
    def __init__(self) -> None:
        self.closed = False
        self._window = ""
        self._cursor = 0
        self._passed = io.StringIO(newline="")  # What lies before the window, kept for going back.
        self._passed_length = 0

    def feed(self, chunk: str) -> None:
        self._passed.seek(self._passed_length)
        self._passed_length += self._passed.write(self._window[: self._cursor])
        self._window, self._cursor = self._window[self._cursor :] + chunk, 0

    @property
    def position(self) -> int:
        return self._passed_length + self._cursor

    @property
    def exhausted(self) -> bool:
        return self.closed and self._cursor == len(self._window)

    def seek(self, position: int) -> None:
        """Return to a position that has been reached before."""
        if position < self._passed_length:
            self._passed.seek(position)
            self._window = self._passed.read(self._passed_length - position) + self._window
            self._passed_length = position
        self._cursor = position - self._passed_length

    def before(self, marker: str) -> str:
        """The character before the marker that was just read, if there is one."""
        position = self.position - len(marker) - 1
        if position < 0:
            return ""
        if position >= self._passed_length:
            return self._window[position - self._passed_length]
        self._passed.seek(position)
        return self._passed.read(1)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._cursor == len(self._window) and not self.closed:
            yield
        return self._window[self._cursor : self._cursor + 1]

    def next_visible(self) -> Reading[str]:
        """Pass over white space, and peek."""
        character = self._window[self._cursor : self._cursor + 1]
        if character and not character.isspace():
            return character
        yield from self.span(_SPACE)
        return self._window[self._cursor : self._cursor + 1]

    def step(self) -> None:
        """Pass the character that was peeked."""
        self._cursor += 1

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Read the longest run of a class of characters, given as `[...]*`."""
        pieces = []
        while match := run.match(self._window, self._cursor):
            pieces.append(match[0])
            self._cursor = match.end()
            if self._cursor < len(self._window) or self.closed:
                break
            yield
        return "".join(pieces)

    def name(self) -> Reading[str]:
        """Read a tool's name, after any white space."""
        yield from self.next_visible()
        return (yield from self.span(_NAME))

    def take(self, *literals: str) -> Reading[str]:
        """Read the first of the literals that comes next, or nothing."""
        for literal in literals:
            while True:
                ahead = self._window[self._cursor : self._cursor + len(literal)]
                if ahead == literal:
                    self._cursor += len(literal)
                    return literal
                if self.closed or not literal.startswith(ahead):
                    break
                yield
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        """As `take`, after white space. The space stays unread when no literal follows it."""
        start = self.position
        yield from self.next_visible()
        found = yield from self.take(*literals)
        if not found:
            self.seek(start)
        return found

    def sees(self, *literals: str) -> Reading[str]:
        """As `accept`, but nothing is read."""
        start = self.position
        found = yield from self.accept(*literals)
        self.seek(start)
        return found

    def expect(self, *literals: str) -> Reading[str]:
        found = yield from self.accept(*literals)
        if not found:
            raise (yield from self.missing(*literals))
        return found

    def missing(self, *literals: str) -> Reading[Malformed]:
        """The error for when none of the literals came next.

        If the text ends partway through one, the cursor moves to the end, so the call counts as cut off.
        """
        yield from self.next_visible()
        for literal in literals:
            if self.closed and literal.startswith(self._window[self._cursor : self._cursor + len(literal)]):
                self._cursor = len(self._window)
        return Malformed(f"{literals[0]} was expected")

    def pour(self, markers: Markers, sink: Callable[[str], object]) -> Reading[str]:
        """Read up to and including the next marker, handing on the text before it as that arrives."""
        while True:
            pattern = markers.whole if self.closed else markers.whole_or_cut
            match = pattern.search(self._window, self._cursor)
            stop = match.start() if match else len(self._window)
            if stop > self._cursor:
                sink(self._window[self._cursor : stop])
            self._cursor = stop
            if match and (
                self.closed or match.end() < len(self._window) or match[0] not in markers.beginnings
            ):
                self._cursor = match.end()
                return match[0]
            if self.closed:
                return ""
            yield

    def until(self, markers: Markers) -> Reading[tuple[str, str]]:
        """The text before the next marker, and that marker, which must come."""
        pieces: list[str] = []
        marker = yield from self.pour(markers, pieces.append)
        if not marker:
            raise Malformed("it never ends")
        return "".join(pieces), marker
