"""How a family of models describes its markup: a list of markers, and what each one means."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from toolcell.formats.reply import Reply
from toolcell.formats.scanner import Reading, Scanner

Reader = Callable[[Scanner, Reply], Reading[None]]
"""Reads what follows a marker. It raises `Declined`, before any effect, if that is not its grammar."""


class Means(Enum):
    CALL = auto()  # A call follows, and is malformed if no reader takes it.
    MAYBE_CALL = auto()  # Ordinary text has this too, and stays text if no reader takes it.
    STRUCTURE = auto()  # Its reader decides, inside reasoning as well.
    OWN_HEADER = auto()  # Opens the model's own message. Skipped at the start; later it acts as END.
    END = auto()  # The reply is over, and whatever follows is invented.
    RESULT = auto()  # The same, but an argument may well quote it, so a server must not stop there.
    REASONING = auto()
    REASONING_END = auto()
    NOTHING = auto()  # Left over from a call, and dropped.


@dataclass(frozen=True)
class Rule:
    marker: str
    means: Means
    read: Reader | None = None
    is_generic: bool = False
    """Any model writes this marker if it is asked to, so it says little about the family."""
    looks_back: bool = False
    """The tool's name comes before the marker."""


@dataclass(frozen=True)
class Family:
    name: str
    file_names: str
    """A pattern for its models' names, in lower case."""
    rules: tuple[Rule, ...]
    borrowed: tuple[Rule, ...] = ()
    """Other families' rules that apply to it as well."""
    inner_markers: tuple[str, ...] = ()
    """Markers that only its readers look for."""


def rules(means: Means, *markers: str, read: Reader | None = None) -> tuple[Rule, ...]:
    return tuple(Rule(marker, means, read) for marker in markers)
