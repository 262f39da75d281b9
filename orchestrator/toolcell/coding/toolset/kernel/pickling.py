"""How objects are pickled, where cloudpickle would bring back something that is subtly different."""

import functools
import gc
import importlib
import io
import marshal
import mmap
import operator
import os
import pickle
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import MAGIC_NUMBER
from itertools import product
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    ModuleType,
    resolve_bases,
)
from typing import Any, NoReturn

from cloudpickle import cloudpickle

from . import interrupts

by_value: set[str] = set()
"""The modules whose code a save holds, so that a restore need not run them: the cells' and the user's own."""

# A copy of one of these would no longer control its library. `settings` saves their state.
_SINGLETONS = (
    ("os", "environ"),
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("matplotlib", "rcParams"),
    ("pandas", "options"),
    ("dataclasses", "MISSING"),
    ("dataclasses", "_HAS_DEFAULT_FACTORY"),
)
# The same for lists and dicts. No reducer is asked about those, so they are put in the memo beforehand.
_IN_MEMO = (("__main__", "__dict__"), ("sys", "path"), ("sys", "modules"))
MEMO_PRELUDE = b"\x80\x05%b." % b"".join(
    f"c{module}\n{name}\n".encode() + b"\x94" for module, name in _IN_MEMO
)
_CODE = (type, FunctionType)
_SLICE_BYTES = 16 * 1024 * 1024
_FUNCTION_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`arrays` has, for each root array, the id of the only array seen to use it, or None if several do.

    A save's trial fills it in, so that the real pass knows at the first view whether to keep it one.
    """

    def __init__(
        self, file: Any, buffer_callback: Callable[[Any], bool], arrays: dict[int, int | None]
    ) -> None:
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)  # Its ChainMap is slow to search.
        super().__init__(file, 5, buffer_callback)
        known = [getattr(sys.modules[module], name) for module, name in _IN_MEMO]
        self.memo = {id(each): (index, each) for index, each in enumerate(known)}
        self._reducers: dict[type, Any] = {}
        self._arrays, self._array_type = arrays, getattr(sys.modules.get("numpy"), "ndarray", None)
        self._singletons = {
            id(each): f"{module}:{name}"
            for module, name in _SINGLETONS
            if module not in by_value and (each := getattr(sys.modules.get(module), name, None)) is not None
        }

    def reducer_override(self, obj: Any) -> Any:
        interrupts.check()
        kind = type(obj)
        if kind not in self._reducers:
            names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
            self._reducers[kind] = next(filter(None, map(_REDUCERS.get, names)), None)
        if name := self._singletons.get(id(obj)) or (kind is object and self._sentinels.get(id(obj))):
            return pkgutil.resolve_name, (name,)
        if kind is self._array_type and self._is_shared_view(obj) and (view := _reduce_view(obj)):
            return view
        if (reducer := self._reducers[kind]) and (reduced := reducer(obj)):
            return reduced
        if kind is FunctionType and obj.__module__ in by_value:  # Generated, with globals of its own.
            return self._dynamic_function_reduce(obj)
        return super().reducer_override(obj) if issubclass(kind, _CODE) else NotImplemented

    @functools.cached_property
    def _sentinels(self) -> dict[int, str]:
        """Where libraries keep each bare `object()`, which they compare by identity."""
        return {
            id(value): f"{module_name}:{name}"
            for module_name, module in sys.modules.copy().items()
            if module_name not in by_value and type(module) is ModuleType and module.__name__ == module_name
            for name, value in vars(module).copy().items()
            if type(value) is object
        }

    def _is_shared_view(self, array: Any) -> bool:
        root = _root(array)
        if is_shared := self._arrays.setdefault(id(root), id(array)) != id(array):
            self._arrays[id(root)] = None
        return is_shared and array is not root


def _refuse(obj: Any) -> NoReturn:
    raise pickle.PicklingError(f"A {type(obj).__name__} cannot outlive its process.")


# Code


def _reduce_function(function: FunctionType) -> Any:
    """By value, but with its module's live globals, and with the cells that it shares with other closures."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if getattr(home, "__dict__", None) is not function.__globals__ or _is_importable(function):
        return None
    state = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES if name != "__type_params__"}
    arguments = (function.__code__, function.__globals__["__name__"], function.__closure__)
    return _make_function, arguments, state, None, None, _set_attributes


def _is_importable(function: Any) -> bool:
    with suppress(KeyError, AttributeError):
        found = functools.reduce(getattr, function.__qualname__.split("."), sys.modules[function.__module__])
        return found is function and function.__module__ not in by_value
    return False


def _make_function(code: CodeType, module: str, closure: Any) -> FunctionType:
    return FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _reduce_cell(cell: CellType) -> Any:
    with suppress(ValueError):  # It is empty.
        return CellType, (), {"cell_contents": cell.cell_contents}, None, None, _set_attributes
    return CellType, ()


def _load_code(python_version: bytes, data: bytes) -> Any:
    if python_version != MAGIC_NUMBER:
        raise pickle.UnpicklingError("The code was compiled by another version of Python.")
    return marshal.loads(data)


def _reduce_cached_function(function: Any) -> Any:
    if _is_importable(function):
        return None
    return _make_cached_function, (function.__wrapped__, function.cache_parameters())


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


def _view_of_mapping(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """cloudpickle would make it a view of a copy."""
    return lambda view: (make, (gc.get_referents(view)[0],))


def _reduce_match(match: re.Match[Any]) -> Any:
    for method in (match.re.match, match.re.fullmatch):
        arguments = (match.string, match.start(), match.endpos)
        if (again := method(*arguments)) and again.regs == match.regs:
            return method, arguments
    return None


# Arrays and frames


def _root(array: Any) -> Any:
    while isinstance(array.base, sys.modules["numpy"].ndarray):
        array = array.base
    return array


def _is_plain(array: Any) -> bool:
    """Whether it is one dense block of memory that holds no pointers."""
    is_dense = array.flags.forc or array.flags.owndata
    is_exact = type(array) is sys.modules["numpy"].ndarray
    return bool(is_exact and is_dense and array.nbytes and not array.dtype.hasobject)


def _reduce_array(array: Any) -> Any:
    """numpy itself would copy dates, and arrays whose axes are in an unusual order."""
    if isinstance(_root(array).base, mmap.mmap):
        _refuse(array)
    if not _is_plain(array):
        return None
    memory = pickle.PickleBuffer(array.ravel("K").view("u1"))
    return type(array), (array.shape, array.dtype, memory, 0, array.strides)


def _reduce_view(view: Any) -> Any:
    if not (view.size and _is_plain(root := _root(view))):
        return None
    offset = view.__array_interface__["data"][0] - root.__array_interface__["data"][0]
    return _make_view, (root, view.shape, view.dtype, offset, view.strides, view.flags.writeable)


def _make_view(root: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool) -> Any:
    view = type(root)(shape, dtype, root.ravel("K").view("u1"), offset, strides)
    view.flags.writeable &= is_writable
    return view


def _reduce_masked_array(array: Any) -> Any:
    """numpy would copy its data."""
    if type(array) is not sys.modules["numpy.ma"].MaskedArray:
        return None
    options = {"fill_value": array._fill_value, "hard_mask": array.hardmask}
    kind: Any = type(array)
    return functools.partial(kind, **options), (array.data, array._mask)


def _reduce_frame(frame: Any) -> Any:
    """pandas drops the attributes that the user has added."""
    added = {
        name: each for name, each in vars(frame).items() if name[0] != "_" and not hasattr(type(frame), name)
    }
    return (object.__new__, (type(frame),), frame.__getstate__() | added) if added else None


def _reduce_blocks(manager: Any) -> Any:
    """Frames share columns until one is written to. Restored ones would not know, and change together."""
    shared = [block.refs.has_reference() for block in manager.blocks]
    if not any(shared):
        return None
    twin = manager.copy(deep=False)
    for block, is_shared in zip(twin.blocks, shared, strict=True):
        if is_shared:  # `as_strided` copies nothing, but hides the root, so the data is written out again.
            numpy, values = sys.modules["numpy"], block.values
            is_array = type(values) is numpy.ndarray
            block.values = numpy.lib.stride_tricks.as_strided(values) if is_array else values.copy()
    return twin.__reduce_ex__(5)


def _reduce_arrow_column(column: Any) -> Any:
    """pandas would copy it, which pays only if it is made of slices: each is pickled with all its buffers."""
    if sum(chunk.get_total_buffer_size() for chunk in column._pa_array.chunks) > 2 * column.nbytes:
        return None
    return object.__new__, (type(column),), vars(column), None, None, _set_attributes


def _reduce_polars_frame(frame: Any) -> Any:
    """In slices, since polars pickles a frame by making a copy of it."""
    if (count := int(frame.estimated_size()) // _SLICE_BYTES) < 2:
        return None
    return _join_slices, ([_Slice(part) for part in frame.iter_slices(frame.height // count + 1)],)


class _Slice:
    """Its bytes are pickled as a list's item, which unlike an argument is not kept alive by the memo."""

    def __init__(self, frame: Any = None) -> None:
        self.frame = frame

    def __reduce__(self) -> Any:
        return _Slice, (), None, iter([pickle.PickleBuffer(self.frame.serialize())])

    def append(self, data: Any) -> None:
        self.frame = importlib.import_module("polars").DataFrame.deserialize(io.BytesIO(data))


def _join_slices(slices: list[_Slice]) -> Any:
    return sys.modules["polars"].concat([each.frame for each in slices], rechunk=False)


# Files and connections. A `with` block leaves a closed one behind, which is no loss worth reporting.


class Closed:
    closed = True

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<closed {self._kind}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ValueError(f"The {self._kind} is closed.")

    def close(self) -> None:
        pass


def _if_closed(is_closed: Callable[[Any], object]) -> Callable[[Any], Any]:
    return lambda obj: (Closed, (type(obj).__name__,)) if is_closed(obj) else _refuse(obj)


def _reduce_file(file: Any) -> Any:
    if file.closed:
        return _make_closed_file, (getattr(file, "name", None), isinstance(file, io.TextIOBase))
    if isinstance(file, io.TextIOWrapper) and file not in (sys.stdout, sys.stderr):
        _refuse(file)  # cloudpickle would make a StringIO of it.
    return None


def _make_closed_file(name: Any, is_text: bool) -> Any:
    with io.FileIO(os.devnull) as file:
        file.name = name
        return io.TextIOWrapper(file, "utf-8") if is_text else file


def _is_disconnected(connection: Any) -> bool:
    with suppress(sys.modules["sqlite3"].ProgrammingError):
        return connection.total_changes < 0  # type: ignore[no-any-return]
    return True


def _has_closed_file(reader_or_writer: Any) -> bool:
    files = (getattr(part, "__self__", part) for part in gc.get_referents(reader_or_writer))
    return any(isinstance(file, io.IOBase) and file.closed for file in files)


# By package and class, so that no library has to be imported. Each applies to subclasses too.
_REDUCERS: dict[str, Callable[[Any], Any]] = {
    "builtins.function": _reduce_function,
    "builtins.type": _reduce_class,
    "builtins.BaseException": _reduce_exception,
    "builtins.dict_keys": _view_of_mapping(operator.methodcaller("keys")),
    "builtins.dict_values": _view_of_mapping(operator.methodcaller("values")),
    "builtins.dict_items": _view_of_mapping(operator.methodcaller("items")),
    "builtins.mappingproxy": _view_of_mapping(MappingProxyType),
    "builtins.cell": _reduce_cell,
    "builtins.code": lambda code: (_load_code, (MAGIC_NUMBER, marshal.dumps(code))),
    "builtins.module": _reduce_module,
    "builtins.memoryview": _refuse,
    "builtins.generator": lambda generator: _refuse(generator) if generator.gi_frame else (iter, ((),)),
    "enum.EnumType": _reduce_enum,
    "functools._lru_cache_wrapper": _reduce_cached_function,
    "functools.cached_property": lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    "typing.NewType": lambda it: None if _is_importable(it) else (type(it), ("", None), vars(it)),
    "typing.TypeVar": _reduce_type_variable,
    "typing.ParamSpec": lambda it: (
        (type(it), (it.__name__,), vars(it)) if it.__module__ in by_value else None
    ),
    "re.Match": _reduce_match,
    "weakref.WeakKeyDictionary": lambda mapping: (type(mapping), (dict(mapping),)),
    "numpy.ndarray": _reduce_array,
    "numpy.MaskedArray": _reduce_masked_array,
    "pandas.NDFrame": _reduce_frame,
    "pandas.BaseBlockManager": _reduce_blocks,
    "pandas.ArrowExtensionArray": _reduce_arrow_column,
    "polars.DataFrame": _reduce_polars_frame,
    "pandas.ExcelWriter": _if_closed(lambda writer: writer._handles.handle.closed),
    "_io._IOBase": _reduce_file,
    "tempfile._TemporaryFileWrapper": _reduce_file,
    "_csv.reader": _if_closed(_has_closed_file),
    "_csv.writer": _if_closed(_has_closed_file),
    "zipfile.ZipFile": _if_closed(lambda archive: not archive.fp),
    "socket.socket": _if_closed(lambda socket: socket.fileno() < 0),
    "sqlite3.Connection": _if_closed(_is_disconnected),
    "sqlite3.Cursor": _if_closed(lambda cursor: _is_disconnected(cursor.connection)),
    "concurrent.ThreadPoolExecutor": _if_closed(lambda executor: executor._shutdown),
    "concurrent.ProcessPoolExecutor": _if_closed(lambda executor: executor._shutdown_thread),
    "multiprocessing.Pool": _if_closed(lambda pool: pool._state != "RUN"),
}
