"""Tool names that every provider accepts, those that Python does, and hints for a misspelt name."""

import builtins
import hashlib
import keyword
import re
from collections.abc import Collection
from difflib import get_close_matches

_ACCEPTED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_REJECTED_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")
BUILTINS = frozenset(dir(builtins))


class ToolNames:
    def __init__(self, names: Collection[str]) -> None:
        self._real = {name: name for name in names if _ACCEPTED.fullmatch(name)}
        for name in names:
            if not _ACCEPTED.fullmatch(name):
                self._real[self._spare_name(name)] = name
        self._wire = {real: wire for wire, real in self._real.items()}

    def to_wire(self, name: str) -> str:
        """It also takes a name that the model made up, since a provider checks the names in the history."""
        return self._wire.get(name) or (name if _ACCEPTED.fullmatch(name) else self._spare_name(name))

    def from_wire(self, name: str) -> str:
        return self._real.get(name, name)

    def _spare_name(self, name: str) -> str:
        plain = re.sub(r"^(?![A-Za-z_])", "_", _REJECTED_CHARACTER.sub("_", name))
        while plain in self._real or not _ACCEPTED.fullmatch(plain):
            plain = f"{plain[:55]}_{hashlib.sha256(plain.encode()).hexdigest()[:8]}"
        return plain


def identifier(name: str) -> str:
    plain = (
        name
        if name.isidentifier()
        else re.sub(r"^(?![A-Za-z_])", "_", re.sub(r"\W", "_", name, flags=re.ASCII))
    )
    return f"{plain}_" if keyword.iskeyword(plain) else plain


def function_name(name: str) -> str:
    """The tool's name in a model's code. It must not hide a builtin, so `list` becomes `list_`."""
    plain = identifier(name)
    return f"{plain}_" if plain in BUILTINS else plain


def suggest(word: str, choices: Collection[str]) -> str:
    if close := get_close_matches(word[:256], list(choices), n=1):  # Matching a long word is slow.
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."
