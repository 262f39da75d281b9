"""Notes where a host program declares a tool, and what its files say at that moment."""

import inspect
import os
import re
import sys
from bisect import bisect
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_OURS = ("toolcell", "toolcell_proto", "toolcell_runner", "toolcell_runtime", "toolcell_workers")


class Program:
    """A file that declares tools, with the modules of its project, which go to a sandbox with it."""

    def __init__(self, path: Path, namespace: dict[str, Any]) -> None:
        self.path = path
        self.namespace = namespace
        self.sources: dict[Path, bytes] = {}
        """Each file as it was when first seen."""
        self.objects: dict[int, Any] = {}
        """By `id`, what the globals and their attributes held when a tool was declared."""
        self.observed: dict[tuple[str, str, bool], dict[str, list[str]]] = {}
        """The fingerprints that sandboxes have sent."""
        self.bundled: Collection[str] | None = None
        """The top-level names that a sandbox has. Until they are known, all but libraries count."""

    def owns(self, module: str) -> bool:
        """Whether the module of this name is one of the program's."""
        if module == self.namespace.get("__name__"):
            return True
        top, attributes = module.partition(".")[0], attributes_of(sys.modules.get(module))
        if not (file := attributes.get("__file__") or attributes.get("__path__")) or top in _OURS:
            return False
        if str(file).startswith((f"{self.path.parent / top}.py", f"{self.path.parent / top}{os.sep}")):
            return True
        if top in sys.stdlib_module_names or top == "__main__":
            return False
        if self.bundled is not None:
            return top in self.bundled
        is_its_package = top == str(self.namespace.get("__name__")).partition(".")[0]
        return is_its_package or not re.search(r"\b(site|dist)-packages\b", str(file))

    def remember(self) -> None:
        pending, seen = [self.namespace], {self.namespace.get("__name__")}
        for namespace in pending:
            file = namespace.get("__file__")  # None in a folder that has no __init__.py.
            if file and (path := Path(file).absolute()) not in self.sources:
                with suppress(OSError):
                    self.sources[path] = path.read_bytes()
            for value in list(namespace.values()):
                held = [value] if type(value) is ModuleType else [value, *attributes_of(value).values()]
                self.objects.update(zip(map(id, held), held, strict=True))
                if (module := module_of(value)) not in seen and self.owns(module):
                    pending.append(attributes_of(sys.modules.get(module)))
                seen.add(module)

    def position_of(self, code: CodeType) -> int:
        """Which of the file's functions it is. Unlike a line number, that survives an edit to a comment."""
        source = self.sources[self.path] if Path(code.co_filename).absolute() == self.path else b""
        return bisect(_definition_lines(source), code.co_firstlineno)


class Origin(NamedTuple):
    program: Program
    line: int


_programs: dict[Any, Program] = {}


def record_origin() -> Origin | None:
    """The file whose execution is declaring a tool, even through a factory in another file."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None:
        return None
    execution = frame.f_code, id(frame.f_code)  # A reload executes the file again, as another code object.
    if execution not in _programs:
        _programs[execution] = Program(Path(frame.f_code.co_filename).absolute(), frame.f_globals)
    _programs[execution].remember()
    return Origin(_programs[execution], frame.f_lineno)


def module_of(value: Any) -> str:
    """The name of a module, or of the one that defines a function, a class, or an object's class."""
    if type(value) in (FunctionType, ModuleType):
        return str((vars(value) if type(value) is ModuleType else value.__globals__).get("__name__"))
    return str((value if issubclass(type(value), type) else type(value)).__module__)


def attributes_of(value: Any) -> dict[str, Any]:
    """Like `vars`, but it does not make a lazy proxy or a lazy module load."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except (AttributeError, TypeError):
        return {}


@lru_cache(maxsize=64)
def _definition_lines(source: bytes) -> list[int]:
    lines = enumerate(source.splitlines(), 1)
    return [number for number, line in lines if re.match(rb"[^#]*\b(def|lambda)\b", line)]
