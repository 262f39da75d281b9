"""An invisible character that keeps a marker in quoted text from being read as one.

It goes after the marker's first character when a prompt is rendered. It is taken out of a call's arguments
again, so that a model which copies guarded text hands the tool the original.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

GUARD = "\N{WORD JOINER}"

# Always guarded: any model's token of the form `<|name|>`, and a bracket that already has a guard after it.
_ALWAYS = rf"<(?=/?[|｜]\S)|<(?=\w{{1,40}}\|>)|[<\[](?={GUARD})"
_GUARDED = re.compile(rf"(?<=[<\[]){GUARD}")


def guard(value: Any, markers: Iterable[str]) -> Any:
    """The value, with every one of the markers in its strings made inert."""
    starts = (f"{re.escape(marker[0])}(?={re.escape(marker[1:])})" for marker in sorted(markers))
    pattern = re.compile("|".join([_ALWAYS, *starts]))
    return _map_strings(value, lambda text: pattern.sub(rf"\g<0>{GUARD}", text))


def unguard(value: Any) -> Any:
    return _map_strings(value, lambda text: _GUARDED.sub("", text) if GUARD in text else text)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return value
