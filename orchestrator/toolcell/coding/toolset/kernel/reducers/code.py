"""Functions, classes and modules."""

import functools
import importlib
import marshal
import pickle
import sys
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from itertools import product
from types import (
    CellType,
    CodeType,
    FunctionType,
    ModuleType,
    resolve_bases,
)
from typing import Any

from cloudpickle import cloudpickle

from .base import Reducer, set_attributes

by_value: set[str] = set()
"""The modules whose code a save holds, so that a restore need not run them: the cells' and the user's own."""

_FUNCTION_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")


def _reduce_function(function: FunctionType) -> Any:
    """By value, but with its module's live globals, and with the cells that it shares with other closures."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if getattr(home, "__dict__", None) is not function.__globals__ or _is_importable(function):
        return None
    state = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES if name != "__type_params__"}
    arguments = (function.__code__, function.__globals__["__name__"], function.__closure__)
    return _make_function, arguments, state, None, None, set_attributes


def _is_importable(function: Any) -> bool:
    with suppress(KeyError, AttributeError):
        found = functools.reduce(getattr, function.__qualname__.split("."), sys.modules[function.__module__])
        return found is function and function.__module__ not in by_value
    return False


def _make_function(code: CodeType, module: str, closure: Any) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _reduce_cell(cell: CellType) -> Any:
    with suppress(ValueError):  # It is empty.
        return CellType, (), {"cell_contents": cell.cell_contents}, None, None, set_attributes
    return CellType, ()


def _load_code(python_version: bytes, data: bytes) -> Any:
    if python_version != MAGIC_NUMBER:
        raise pickle.UnpicklingError("The code was compiled by another version of Python.")
    return marshal.loads(data)


def _reduce_cached_function(function: Any) -> Any:
    if _is_importable(function):
        return None
    attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return _make_cached_function, (function.__wrapped__, function.cache_parameters()), attributes


def _make_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_class(kind: type) -> Any:
    """cloudpickle sorts the attributes, and drops the qualified name."""
    if kind.__module__ not in by_value:
        return None
    _, arguments, (attributes, slots), *rest = cloudpickle._dynamic_class_reduce(kind)
    ordered = {name: None for name in vars(kind) if name in attributes} | attributes
    return _make_class, arguments, (ordered | {"__qualname__": kind.__qualname__}, slots), *rest


def _make_class(metaclass: type, name: str, bases: tuple[Any, ...], *rest: Any) -> Any:
    """Without the user's own hooks for new classes: what they did the first time is in the save."""
    if metaclass.__name__ == "_TypedDictMeta":  # It adds this base itself, and refuses to be given it.
        bases = tuple(base for base in bases if base is not dict)
    parents = [each for base in resolve_bases(bases) for each in base.__mro__]
    places = [*product(parents, ["__init_subclass__"]), *product(metaclass.__mro__, ["__new__", "__init__"])]
    hooks = {
        (owner, hook): vars(owner)[hook]
        for owner, hook in places
        if hook in vars(owner) and owner in cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
    }
    for owner, hook in hooks:
        delattr(owner, hook)
    try:
        return cloudpickle._make_skeleton_class(metaclass, name, bases, *rest)
    finally:
        for (owner, hook), function in hooks.items():
            setattr(owner, hook, function)


def _reduce_type_variable(variable: Any) -> Any:
    if variable.__module__ not in by_value:
        return None
    return cloudpickle._make_typevar, cloudpickle._decompose_typevar(variable)


def _reduce_enum(kind: Any) -> Any:
    """cloudpickle drops the members' own attributes, and their aliases."""
    if _is_importable(kind):
        return None
    make, arguments, state, _, _, set_state = cloudpickle._dynamic_class_reduce(kind)
    members = kind.__members__
    values = {name: member.value for name, member in members.items()}
    state = {name: value for name, value in state[0].items() if name not in members}, state[1]
    parts = set_state, state, {name: vars(member) for name, member in members.items()}
    return make, (*arguments[:3], values, *arguments[4:]), parts, None, None, _fill_enum


def _fill_enum(kind: Any, parts: Any) -> None:
    set_state, state, members = parts
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)
    set_state(kind, state)


def _reduce_module(module: ModuleType) -> Any:
    name = module.__name__
    if sys.modules.get(name) is not module:
        return None
    submodules = [each for each in list(sys.modules) if each.startswith(f"{name}.") and "._" not in each]
    return _import, (name, sorted(submodules))


def _import(name: str, submodules: list[str]) -> ModuleType:
    module = importlib.import_module(name)
    for submodule in submodules:
        with suppress(Exception):
            importlib.import_module(submodule)
    return module


REDUCERS: dict[str, Reducer] = {
    "builtins.function": _reduce_function,
    "builtins.type": _reduce_class,
    "builtins.cell": _reduce_cell,
    "builtins.code": lambda code: (_load_code, (MAGIC_NUMBER, marshal.dumps(code))),
    "builtins.module": _reduce_module,
    "enum.EnumType": _reduce_enum,
    "functools._lru_cache_wrapper": _reduce_cached_function,
    "functools.cached_property": lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    "typing.NewType": lambda it: None if _is_importable(it) else (type(it), ("", None), vars(it)),
    "typing.TypeVar": _reduce_type_variable,
    "typing.ParamSpec": lambda it: (
        (type(it), (it.__name__,), vars(it)) if it.__module__ in by_value else None
    ),
}
