"""What the reducers share."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

Reducer = Callable[[Any], Any]
"""Gives what `__reduce__` would, or None for the usual way."""


def refuse(obj: Any) -> NoReturn:
    raise pickle.PicklingError(f"A {type(obj).__name__} cannot outlive its process.")


def set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
