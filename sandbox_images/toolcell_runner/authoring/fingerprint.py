"""Digests of the state that a tool can reach, taken in the same way by a host program and by a sandbox.

The walk follows the names in the program's own code, and calls none of its functions. The two sides may have
different versions of a library, so a library's object counts only by its type, unless `_READERS` knows it.
"""

import functools
import hashlib
import importlib
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from toolcell_proto.errors import LoadError
from toolcell_runner.authoring.bytecode import names_read
from toolcell_runner.authoring.loading import forget_modules, load_tools
from toolcell_runner.authoring.origin import Program, attributes_of, module_of
from toolcell_runner.authoring.tools import Tool
from toolcell_runner.authoring.wrapping import outermost

Address = tuple[str, ...]
"""A file, a global in it, and then attributes and `[keys]`."""

BUNDLED = "bundled"
"""Beside its digests, a sandbox sends the top-level names of its files under this key."""

_MAX_ITEMS = 20_000  # Of one variable.
_MAX_DEPTH = 20
_MAX_SEPARATE_ITEMS = 50  # A larger container has one digest for all that it holds.
_UNSET = type("Unset", (), {})()
_CACHED_FUNCTION = type(functools.cache(len))
_METHODS = (FunctionType, _CACHED_FUNCTION, classmethod, staticmethod, property, functools.cached_property)
_RECORDS = ("SimpleNamespace", "Namespace", "Permissions")
_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("NoneType", "float", "complex", "str", "Decimal", "Fraction", "UUID", "range"), str),
    **dict.fromkeys(("date", "time", "timedelta", "PurePath"), str),
    **dict.fromkeys(("bytes", "bytearray"), lambda data: hashlib.sha256(data).hexdigest()),
    **dict.fromkeys(("DataFrame", "Series"), lambda frame: (frame.shape, frame.head(1000).to_numpy())),
    "int": hex,
    "Enum": lambda member: member._value_,
    "Pattern": lambda pattern: pattern.pattern,
    "RawConfigParser": lambda parser: {name: dict(parser.items(name, raw=True)) for name in parser},
    "Connection": lambda sqlite: sqlite.total_changes,
    "ndarray": lambda array: (array.shape, array.flat[:_MAX_ITEMS].tolist()),
}
"""By the name of a class, what its instances hold."""


class Variable(NamedTuple):
    value: Any
    digests: list[str]
    """Two values are alike if they share one."""
    is_opaque: bool


class Fingerprint:
    def __init__(self, tool: Tool, program: Program, *, may_import: bool = False) -> None:
        self.variables: dict[Address, Variable] = {}
        self.functions: set[str] = set()
        """The names of those that the tool may run."""
        self._program = program
        self._may_import = may_import
        folder = program.path.parent
        self._folders = [("file", str(folder)), ("file", str(folder.resolve())), ("cwd", str(Path.cwd()))]
        self._folders += [(name, os.getenv(name) or "/tmp") for name in ("HOME", "TMPDIR")]
        self._visited: set[tuple[int, int]] = set()
        self._steps: list[Callable[[], None]] = []
        self._named: set[str] = set()
        self._steps_if_named: dict[str, list[Callable[[], None]]] = defaultdict(list)
        """The methods of an object that was passed on whole. Each counts once some code has its name."""
        for option, value in tool.options.items():
            self._read(("", f"@{option}"), value)
        self._read(("", tool.name), outermost(tool.function))
        for step in self._steps:
            step()
            for name in [name for name in self._steps_if_named if name in self._named or _is_special(name)]:
                self._steps += self._steps_if_named.pop(name)

    def _read(self, address: Address, value: Any, *attributes: str) -> None:
        """Note what `value.first.second` depends on."""
        self._note((*address, "__class__"), None, self._kind(value))
        if attributes and self._is_open(value):
            name, (fields, methods) = attributes[0], self._members(value)
            if name in methods:
                return self._read_method((*address, name), methods[name], address, value)
            self._read((*address, name), fields.get(name, _UNSET), *attributes[1:])
            if name in fields:  # If not, a library's method or `__getattr__` may read any of the object.
                return None
        if attributes and type(value) is dict and (key := attributes[0][1:-1]) and attributes[0][0] == "[":
            return self._read((*address, f"[str {key}]"), value.get(key, _UNSET), *attributes[1:])
        if address not in self.variables and not _only_adds(value, attributes):
            self._budget, self._seen = _MAX_ITEMS, set[int]()
            self._describe(address, value, is_separate=True)
        return None

    def _read_method(self, address: Address, method: Any, *owner: Any) -> None:
        inner = (getattr(method, name) for name in ("fget", "func", "__func__") if hasattr(method, name))
        function = next(inner, method)
        self._read(address, function)
        if type(method) is staticmethod:
            return
        if self._is_own_function(function) and function.__code__.co_argcount:
            self._steps.append(functools.partial(self._visit, address, function, owner))
        else:
            self._read(*owner)

    def _visit(self, address: Address, function: FunctionType, owner: tuple[Any, ...] = ()) -> None:
        """Read what a function's code reads. `owner` is the address and the value of a method's `self`."""
        code, key = function.__code__, (id(function), id(owner and owner[1]))
        if key in self._visited or code.co_filename.startswith("<"):  # Generated, as by `dataclass`.
            return
        self._visited.add(key)
        self.functions.add(code.co_name)
        local = {code.co_varnames[0]: owner} if owner else {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                local[name] = (*address, name), cell.cell_contents
        for scope, name, *attributes in names_read(code):
            self._named.update(attributes)
            if name == "super" and owner:
                self._read(*owner)
            elif scope == "global" and not _is_special(name):
                self._read(
                    (Path(code.co_filename).name, name), function.__globals__.get(name, _UNSET), *attributes
                )
            elif scope == "local" and name in local:
                self._read(*local[name], *attributes)
            elif scope == "environment":
                self._read(("", f"${name}"), os.environ.get(name))
            elif scope == "import" and name.partition(".")[0] in (self._program.bundled or ()):
                with suppress(Exception):
                    module = importlib.import_module(name) if self._may_import else sys.modules[name]
                    self._read((f"{name}.py",), module)

    def _describe(self, address: Address, value: Any, *, is_separate: bool) -> str:
        """The value as text. If it `is_separate`, it gets digests of its own, and so may its parts."""
        self._budget -= 1
        is_skipped = len(address) > _MAX_DEPTH or self._budget < 0 or id(value) in self._seen
        text, parts = self._kind(value), "" if is_skipped else self._parts(address, value)
        if isinstance(parts, str):
            text += f" {parts}"
        elif parts:
            if type(value) is not tuple:  # Python shares equal tuples as it sees fit.
                self._seen.add(id(value))
            split, texts = is_separate and len(parts) <= _MAX_SEPARATE_ITEMS, []
            for name, part in islice(parts.items(), max(self._budget, 0)):
                described = self._describe((*address, name), part, is_separate=split)
                texts.append(name if split else f"{name}={described}")
            text += f"({','.join(sorted(texts))})"
        if is_separate:
            self._note(address, value, text, is_opaque=parts is None and value is not _UNSET)
        return text

    def _parts(self, address: Address, value: Any) -> Mapping[str, Any] | str | None:
        """What a value holds: other values, plain text, or nothing that can be compared."""
        kind = type(value)  # `isinstance` would make a lazy proxy load its object.
        inline = functools.partial(self._describe, address, is_separate=False)
        for base in kind.__mro__:
            if base.__name__ in _READERS and not self._program.owns(base.__module__):
                with suppress(Exception):  # Another library's class has the same name.
                    return data if type(data := _READERS[base.__name__](value)) is str else inline(data)
        if issubclass(kind, dict | list | tuple | deque | set | frozenset):
            items = list(islice(value.items() if issubclass(kind, dict) else value, _MAX_ITEMS))
            if issubclass(kind, set | frozenset):  # Order varies by process, so compare all or none.
                members = sorted(map(inline, items))
                return ",".join(members) if self._budget > 0 else str(len(value))
            if kind is defaultdict:  # Reading one adds empty values to it.
                return {f"[{inline(key)}]": each for key, each in items if not _is_empty(each)}
            pairs = (
                ((inline(key), each) for key, each in items) if issubclass(kind, dict) else enumerate(items)
            )
            return {"__len__": len(value)} | {f"[{key}]": each for key, each in pairs}
        if kind is MethodType:
            method, owner = (*address, "__func__"), (*address, "__self__")
            self._steps.append(functools.partial(self._read_method, method, value, owner, value.__self__))
            return ""
        if kind is functools.partial:
            return {"__func__": value.func, "args": value.args, **value.keywords}
        parts = {name: each for name, each in attributes_of(value).items() if name == "__wrapped__"}
        if kind is _CACHED_FUNCTION:  # Its entries cannot be read.
            return parts | {"__cached__": value.cache_info().currsize}
        if self._is_own_function(value):
            self._steps.append(functools.partial(self._visit, address, value))
            names = reversed(value.__code__.co_varnames[: value.__code__.co_argcount])
            defaults = dict(zip(names, reversed(value.__defaults__ or ()), strict=False))
            return parts | self._members(value)[0] | defaults | (value.__kwdefaults__ or {})
        if not self._is_open(value):
            return parts or None
        fields, methods = self._members(value)
        for name in fields if kind is ModuleType else methods:
            self._steps_if_named[name].append(functools.partial(self._read, address, value, name))
        return {} if kind is ModuleType else parts | fields

    def _members(self, value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The data and the methods of an object, with those of its classes that are the program's."""
        is_class = issubclass(type(value), type)
        fields, methods = {}, {}
        for base in reversed((value if is_class else type(value)).__mro__):
            for name, member in vars(base).items() if self._program.owns(base.__module__) else ():
                if issubclass(type(member), _METHODS):
                    methods[name] = member
                elif type(member) is MemberDescriptorType:  # A slot.
                    with suppress(AttributeError, TypeError):
                        fields[name] = member.__get__(value)
                else:
                    fields[name] = member
        fields |= {} if is_class else attributes_of(value)
        return {
            name: each for name, each in fields.items() if not (_is_special(name) or name in methods)
        }, methods

    def _kind(self, value: Any) -> str:
        if self._is_own_function(value):
            return f"{value.__code__.co_qualname} {self._program.position_of(value.__code__)}"
        is_named = issubclass(type(value), type) or type(value) in (FunctionType, type(len))
        return str((value if is_named else type(value)).__name__)

    def _is_own_function(self, value: Any) -> bool:
        return type(value) is FunctionType and self._program.owns(module_of(value))

    def _is_open(self, value: Any) -> bool:
        """Whether it is one of the program's modules, classes or objects, or a plain record."""
        is_own = type(value) is not FunctionType and self._program.owns(module_of(value))
        return is_own or type(value).__name__ in _RECORDS

    def _note(self, address: Address, value: Any, text: str, *, is_opaque: bool = False) -> None:
        # A path is the same on both sides if it is the same relative to one of these folders.
        spellings = {text, *(text.replace(folder, f"<{name}>") for name, folder in self._folders)}
        self.variables.setdefault(address, Variable(value, sorted(map(digest, spellings)), is_opaque))


def observe(tools: dict[str, Tool], root: Path, file: str, name: str, again: bool) -> dict[str, list[str]]:
    """A sandbox's digests for one tool. `again` asks for an import that has other values for the secrets."""
    if again and (secrets := {each for tool in tools.values() for each in tool.spec.permissions.secrets}):
        forget_modules(root)
        os.environ.update(dict.fromkeys(secrets, "1"))
        try:
            tools = load_tools(root, [file])
        except LoadError:  # The file inspects a secret, so any value may depend on it.
            return {}
    modules = map(attributes_of, list(sys.modules.values()))
    program = Program(root / file, next(each for each in modules if each.get("__file__") == str(root / file)))
    program.bundled = sorted({path.name.removesuffix(".py") for path in root.iterdir()})
    program.remember()
    variables = Fingerprint(tools[name], program, may_import=True).variables
    digests = {digest(address): variable.digests for address, variable in variables.items()}
    return digests | {BUNDLED: list(program.bundled)}


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _only_adds(value: Any, attributes: tuple[str, ...]) -> bool:
    """Whether it is used as a log is, which is written and not read."""
    if attributes in (("add",), ("extend",), ("update",)):
        return issubclass(type(value), dict | list | set | deque)
    return attributes[-1:] == ("append",) and all(each.startswith("[") for each in attributes[:-1])


def _is_special(name: object) -> bool:
    return str(name).startswith("_") and str(name).endswith("_")


def _is_empty(value: Any) -> bool:
    return type(value) in (int, float, str, list, dict, set) and not value
