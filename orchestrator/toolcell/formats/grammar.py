"""The rules in force for one format, or for all of them when the format is not known."""

import re
from collections.abc import Iterable
from functools import cache
from os import PathLike, fspath

from toolcell.formats.families import FAMILIES
from toolcell.formats.family import Family, Means, Rule
from toolcell.formats.scanner import Markers

_STANDARD = FAMILIES["standard"]


class Grammar:
    def __init__(self, rules: Iterable[tuple[Rule, str]]) -> None:
        self.rules: dict[str, list[tuple[Rule, str]]] = {}
        """For each marker its rules, those with a reader first, and the family that each points to."""
        ordered = sorted(rules, key=lambda pair: pair[0].read is None)
        for rule, family in ordered:
            self.rules.setdefault(rule.marker, []).append((rule, family))
        self.markers = Markers(*self.rules)
        self.sure_markers = Markers(*(rule.marker for rule, _ in ordered if rule.means != Means.MAYBE_CALL))
        self.looks_back = any(rule.looks_back for rule, _ in ordered)


@cache
def grammar_for(format: str | None) -> Grammar:
    if format is None:
        return Grammar((rule, family.name) for family in FAMILIES.values() for rule in family.rules)
    family = family_named(format)
    # Any model can be prompted into the standard form.
    return Grammar((rule, format) for rule in dict.fromkeys(family.rules + family.borrowed + _STANDARD.rules))


def family_named(format: str) -> Family:
    if format not in FAMILIES:
        raise ValueError(f"There is no format {format!r}. Choose one of: {', '.join(FAMILIES)}.")
    return FAMILIES[format]


def stop_markers(format: str | None = None, end_of_turn: str | Iterable[str] = ()) -> list[str]:
    """Where a server should stop generating: the model's own end-of-turn strings, then the format's."""
    family = family_named(format or "standard")
    own = [end_of_turn] if isinstance(end_of_turn, str) else list(end_of_turn)
    meanings = {rule.marker: rule.means for rule in family.rules + family.borrowed}
    if Means.END not in meanings.values():
        meanings = {rule.marker: rule.means for rule in _STANDARD.rules}
    # GPT-OSS files list `<|end|>` as an end of turn, but it only closes one message of several.
    markers = [marker for marker in own if marker and meanings.get(marker) != Means.STRUCTURE]
    markers += [marker for marker, means in meanings.items() if means == Means.END]
    return list(dict.fromkeys(markers))


def special_markers(format: str | None) -> set[str]:
    """The markers of a format that a tokenizer may hold as special tokens."""
    families = [family_named(format)] if format else FAMILIES.values()
    markers = {marker for family in families for marker in family.inner_markers}
    for marker, rules in grammar_for(format).rules.items():
        if rules[0][0].means != Means.MAYBE_CALL:
            markers.add(marker)
    return {marker for marker in markers if not marker.startswith("`")}


def detect_format_from_path(path: str | PathLike[str]) -> str | None:
    """The format that a model's name suggests: its file's name, or else its folder's.

    The first family named wins, since a derived model puts its own name before its base's.
    """
    for part in reversed(re.split(r"[/\\]", fspath(path).lower())):
        found = [
            (match.start(), -match.end(), family.name)
            for family in FAMILIES.values()
            if (match := re.search(family.file_names, part))
        ]
        if found:
            return min(found)[2]
    return None
