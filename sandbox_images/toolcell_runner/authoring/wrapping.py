"""Finds a tool's function beneath `functools.partial` and decorators."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any


def split_partial(function: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The function beneath any partials, with the positional and the named arguments that they fix."""
    positional: tuple[Any, ...] = ()
    named: dict[str, Any] = {}
    while isinstance(inner := inspect.unwrap(function, stop=_has_own_signature), functools.partial):
        function, positional, named = inner.func, inner.args + positional, inner.keywords | named
    return function, positional, named


def globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals of the file where the function was written."""
    inner = inspect.unwrap(split_partial(function)[0])
    return getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__globals__", {})


def outermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as its file calls it: with any decorators that are written above `@tool`."""
    name = getattr(function, "__name__", "")
    own_globals: dict[str, object] = getattr(function, "__globals__", {})
    if own_globals.get(name) is function:  # The usual case, which needs no unwrapping.
        return function
    named = globals_of(function).get(name)
    return named if callable(named) and _wraps(named, function, set()) else function


def _has_own_signature(function: Callable[..., Any]) -> bool:
    return isinstance(function, functools.partial) or hasattr(function, "__signature__")


def _wraps(outer: Any, function: Callable[..., Any], seen: set[int]) -> bool:
    if outer is function or not callable(outer) or id(outer) in seen:
        return outer is function
    seen.add(id(outer))
    inside = [inspect.getattr_static(outer, "__wrapped__", None)]
    if isinstance(outer, FunctionType):  # A decorator without `functools.wraps` leaves only its closure.
        for cell in outer.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                inside.append(cell.cell_contents)
    return any(_wraps(each, function, seen) for each in inside)
