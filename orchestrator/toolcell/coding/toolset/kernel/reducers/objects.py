"""Other objects of the standard library."""

import gc
import operator
import re
from collections.abc import Callable
from types import (
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
)
from typing import Any

from .base import Reducer, refuse


def _reduce_exception(error: BaseException) -> Any:
    """The usual way passes `args` to `__init__`, which may have made them from other arguments."""
    kind = type(error)
    is_usual = isinstance(kind.__reduce__, MethodDescriptorType) and not getattr(kind, "__slots__", ())
    if not (is_usual and isinstance(kind.__init__, FunctionType)):
        return None
    reduced = error.__reduce__()
    return _make_exception, reduced[:2], *reduced[2:]


def _make_exception(kind: Any, arguments: tuple[Any, ...]) -> Any:
    error = kind.__new__(kind, *arguments)
    native = next(base for base in kind.__mro__ if not isinstance(base.__init__, FunctionType))
    native.__init__(error, *arguments)
    return error


def _view_of_mapping(make: Callable[[Any], Any]) -> Reducer:
    """cloudpickle would make it a view of a copy."""
    return lambda view: (make, (gc.get_referents(view)[0],))


def _reduce_match(match: re.Match[Any]) -> Any:
    for method in (match.re.match, match.re.fullmatch):
        arguments = (match.string, match.start(), match.endpos)
        if (again := method(*arguments)) and again.regs == match.regs:
            return method, arguments
    return None


REDUCERS: dict[str, Reducer] = {
    "builtins.BaseException": _reduce_exception,
    "builtins.dict_keys": _view_of_mapping(operator.methodcaller("keys")),
    "builtins.dict_values": _view_of_mapping(operator.methodcaller("values")),
    "builtins.dict_items": _view_of_mapping(operator.methodcaller("items")),
    "builtins.mappingproxy": _view_of_mapping(MappingProxyType),
    "builtins.memoryview": refuse,
    "builtins.generator": lambda generator: refuse(generator) if generator.gi_frame else (iter, ((),)),
    "re.Match": _reduce_match,
    "weakref.WeakKeyDictionary": lambda mapping: (type(mapping), (dict(mapping),)),
}
