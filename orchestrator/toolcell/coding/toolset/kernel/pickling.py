"""The pickler of a save. What a library or another variable shares stays shared after a restore."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import (
    FunctionType,
    ModuleType,
)
from typing import Any

from cloudpickle import cloudpickle

from . import interrupts
from .reducers import find_reducer
from .reducers.arrays import reduce_view, root_of
from .reducers.code import by_value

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


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """`arrays` has, for each root array, the id of the only array seen to use it, or None if several do.

    A save's trial pass fills it in. The real pass then knows, even at the first view of a root, whether to
    save it as a view or as a copy.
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
            self._reducers[kind] = find_reducer(kind)
        if name := self._singletons.get(id(obj)) or (kind is object and self._sentinels.get(id(obj))):
            return pkgutil.resolve_name, (name,)
        if kind is self._array_type and self._is_shared_view(obj) and (view := reduce_view(obj)):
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
        root = root_of(array)
        if is_shared := self._arrays.setdefault(id(root), id(array)) != id(array):
            self._arrays[id(root)] = None
        return is_shared and array is not root
