"""Loads what can be loaded of a save that fails somewhere, such as at a package that is gone.

A step that fails leaves a broken placeholder, so the stack and the memo stay aligned. Whatever holds a broken
object is broken too, and no code is called with it. This is far slower than the usual unpickler.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from .tracebacks import summarize

_ATOMS = (str, bytes, int, float, bool, type(None))
_TO_MARK = 0
# How many objects each step takes from the stack. These make a new object of them...
_MAKERS = {
    pickle.STACK_GLOBAL: 2,
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
    pickle.TUPLE1: 1,
    pickle.TUPLE2: 2,
    pickle.TUPLE3: 3,
    pickle.TUPLE: _TO_MARK,
    pickle.FROZENSET: _TO_MARK,
}
# ...and these put them into the object beneath.
_FILLERS = {
    pickle.BUILD: 1,
    pickle.APPEND: 1,
    pickle.SETITEM: 2,
    pickle.APPENDS: _TO_MARK,
    pickle.SETITEMS: _TO_MARK,
    pickle.ADDITEMS: _TO_MARK,
}
_PLAIN_STEPS: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch


def _tolerant(code: bytes) -> Callable[[Any], None]:
    return lambda unpickler: unpickler.step(code)


class Broken(NamedTuple):
    """What `load` returns in place of a broken object."""

    value: Any
    error: str


class TolerantUnpickler(pickle._Unpickler):
    dispatch: ClassVar[Any] = _PLAIN_STEPS | {
        **{code[0]: _tolerant(code) for code in _MAKERS | _FILLERS},
        pickle.POP[0]: lambda unpickler: unpickler.pop(),
    }
    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._broken: dict[int, Broken] = {}
        self._holders: defaultdict[int, list[Any]] = defaultdict(list)
        self._held: list[Any] = []  # Kept alive, so that no id is used again.
        self._last_call: tuple[Any, Any] = (None, None)

    def load(self) -> Any:
        value = super().load()
        return self._broken.get(id(value), value)

    def step(self, code: bytes) -> None:
        fills = code in _FILLERS
        count = _FILLERS[code] if fills else _MAKERS[code]
        stack = self.stack if count else self.metastack[-1]
        depth = len(stack) - count
        parts = self.stack[-count:] if count else self.stack.copy()
        involved = [*parts, stack[depth - 1]] if fills else parts
        errors = [self._broken[id(each)].error for each in involved if id(each) in self._broken]
        if code == pickle.TUPLE2 or not errors:  # A tuple runs no code, and `pop` needs to see what it holds.
            try:
                _PLAIN_STEPS[code[0]](self)
                errors = []
            except BaseException as error:
                errors = [summarize(error)]
        if errors:
            if self.stack is not stack:
                self.pop_mark()  # type: ignore[attr-defined]
            stack[depth:] = [] if fills else [object()]
            self._break(stack[-1], errors[0])
        self._link(parts, stack[-1])
        self._last_call = (parts[1], stack[-1]) if code == pickle.REDUCE else (None, None)

    def pop(self) -> None:
        """A call whose result is dropped is `set_state(target, state)`, which fills its first argument."""
        arguments, result = self._last_call
        if self.stack and self.stack[-1] is result and type(arguments) is tuple and len(arguments) == 2:
            self._link([arguments[1], result], arguments[0])
        _PLAIN_STEPS[pickle.POP[0]](self)

    def _link(self, parts: list[Any], holder: Any) -> None:
        if type(holder) not in _ATOMS:
            for part in parts:
                if id(part) in self._broken:
                    self._break(holder, self._broken[id(part)].error)
                elif type(part) not in _ATOMS:  # In a cycle, it may break later.
                    self._holders[id(part)].append(holder)
                    self._held.append(part)

    def _break(self, first: Any, error: str) -> None:
        pending = [first]
        while pending:
            each = pending.pop()
            self._broken.setdefault(id(each), Broken(each, error))
            pending += self._holders.pop(id(each), ())
