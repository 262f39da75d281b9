"""What can be learnt about Python files by reading them: which define tools, and what they import."""

import ast
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import decode_source
from pathlib import PurePosixPath
from typing import Literal

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MB
from toolcell_proto.wire.project import import_path

_Kind = Literal["required", "optional", "typing"]

_MAX_PARSED_BYTES = 1 * MB  # A syntax tree takes a hundred times the memory of its source.
_PARSING = threading.Lock()  # Two threads in `catch_warnings` could leave warnings off for good.
_TEST_FILE = re.compile(r"(^|/)(tests?/|conftest\.py$|test_[^/]*$|[^/]*_test\.py$)")


def check_encodings(files: Mapping[str, bytes]) -> None:
    """Refuse a Python file that is neither UTF-8 nor in the encoding that its coding line names."""
    for path in (path for path in files if path.endswith(".py")):
        try:
            is_text = "\0" not in decode_source(files[path])  # NULs are UTF-16 with no byte order mark.
        except (SyntaxError, UnicodeError, LookupError):
            is_text = False
        if not is_text:
            raise LoadError(f"{path} is not UTF-8 text, or its coding line is wrong. Save it as UTF-8.")


def without_tests(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The Python files that are not tests."""
    return {
        path: data for path, data in files.items() if path.endswith(".py") and not _TEST_FILE.search(path)
    }


def find_tool_modules(files: Mapping[str, bytes], roots: Sequence[str] = ()) -> tuple[str, ...]:
    """The files that use toolcell's `tool`, or a decorator from a file that has it. Never tests."""
    sources = without_tests(files)
    check_encodings(sources)  # The tools in a file that cannot be read would be missed.
    tool_files, decorator_modules = set(), {"toolcell"}
    for path, source in sources.items():
        if b"toolcell" not in source:
            continue
        tree = _parse(source)
        # The sandbox's Python may be newer than this one. If not, it reports the syntax error.
        if tree is None or "toolcell.tool" in _origins(path, tree, _nodes(tree)):
            tool_files.add(path)
        decorator_modules |= {_module_name(path), _module_name(import_path(path, roots))}
    for path, source in sources.items():
        if path not in tool_files and b"@" in source and (tree := _parse(source)):
            decorators = (
                decorator.func if isinstance(decorator, ast.Call) else decorator
                for node in _nodes(tree)
                for decorator in getattr(node, "decorator_list", ())
            )
            if any(
                origin.rpartition(".")[0] in decorator_modules for origin in _origins(path, tree, decorators)
            ):
                tool_files.add(path)
    return tuple(sorted(tool_files))


def imported_names(path: str, source: bytes) -> set[str]:
    """The dotted name of all that the file imports: `from a import b` gives `a.b`."""
    return {_absolute(path, name) for name, _ in _read_imports(source)}


def required_imports(source: bytes, *, with_optional: bool = False) -> set[str]:
    """As `imported_names`, but as written: a relative one keeps its dots.

    It skips those that only a type checker reads. An optional one has a handler for its absence.
    """
    wanted = ("required", "optional") if with_optional else ("required",)
    return {name for name, kind in _read_imports(source) if kind in wanted}


@contextmanager
def remembering_imports() -> Iterator[None]:
    """Packing asks for each file's imports many times. Afterwards, a server must not keep the files."""
    try:
        yield
    finally:
        _read_imports.cache_clear()


def find_module(name: str, is_file: Callable[[str], bool]) -> str | None:
    """The file or the folder, at the top of an import root, that importing a dotted name would enter."""
    top, *rest = name.split(".")
    if not is_file(f"{top}/__init__.py") and is_file(f"{top}.py"):
        return f"{top}.py"
    stems = ["/".join([top, *rest[:length]]) for length in range(len(rest) + 1)]  # For a namespace package.
    return top if any(is_file(f"{stem}/__init__.py") or is_file(f"{stem}.py") for stem in stems) else None


def with_imported(
    sources: Mapping[str, bytes], modules: Iterable[str], roots: Sequence[str] = ()
) -> list[str]:
    """The modules, and the other files of the bundle that they import, directly or not."""
    paths = {_module_name(import_path(path, roots)): path for path in sources if path.endswith(".py")}
    reached = list(modules)
    unreached = {name: path for name, path in paths.items() if path not in reached}
    for path in reached:
        seen_as = import_path(path, roots)
        # Its own name leads to the packages around it.
        for name in (
            sorted({_module_name(seen_as), *imported_names(seen_as, sources[path])}) if unreached else ()
        ):
            while name:
                if name in unreached:
                    reached.append(unreached.pop(name))
                name = name.rpartition(".")[0]
    return reached


@cache
def _read_imports(source: bytes) -> set[tuple[str, _Kind]]:
    found: set[tuple[str, _Kind]] = set()
    pending: list[tuple[Iterable[ast.AST], _Kind]] = (
        [(tree.body, "required")] if (tree := _parse(source)) else []
    )
    for nodes, kind in pending:
        for node in nodes:
            match node:
                case ast.Import() | ast.ImportFrom():
                    found.update((name, kind) for _, name in _as_written(node))
                case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
                    pending.append((node.orelse, kind))
                case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                    pending += [(node.body, "typing"), (node.orelse, kind)]
                case ast.Try() if kind == "required" and any(map(_catches_missing_module, node.handlers)):
                    pending.append((ast.iter_child_nodes(node), "optional"))
                case ast.stmt() | ast.excepthandler() | ast.match_case():
                    pending.append((ast.iter_child_nodes(node), kind))
    return found


def _as_written(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Each name that the statement binds, with the dotted name of what it imports."""
    start = ""
    if isinstance(node, ast.ImportFrom):
        start = "." * node.level + (f"{node.module}." if node.module else "")
    for alias in node.names:
        name = "tool" if alias.name == "*" else alias.name
        yield alias.asname or name, start + name


def _absolute(path: str, name: str) -> str:
    level = len(name) - len(name.lstrip("."))
    return ".".join([*path.split("/")[:-level], name[level:]]) if level else name


def _catches_missing_module(handler: ast.ExceptHandler) -> bool:
    return not handler.type or bool(re.search("ImportError|ModuleNotFoundError", ast.unparse(handler.type)))


def _parse(source: bytes) -> ast.Module | None:
    if len(source) > _MAX_PARSED_BYTES:
        return None
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _nodes(tree: ast.Module) -> Iterator[ast.AST]:
    """All but what stands under `if __name__ == "__main__"`, which a sandbox never runs."""
    for statement in tree.body:
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
                for other in statement.orelse:
                    yield from ast.walk(other)
            case _:
                yield from ast.walk(statement)


def _origins(path: str, tree: ast.Module, nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The full dotted name of each node that refers to something imported."""
    statements = (node for node in _nodes(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    imports = {bound: _absolute(path, name) for node in statements for bound, name in _as_written(node)}
    for node in nodes:
        match node:
            case ast.Name(id=name) if name in imports:
                yield imports[name]
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name in imports:
                yield f"{imports[name]}.{attribute}"


def _module_name(path: str) -> str:
    return ".".join(PurePosixPath(path).with_suffix("").parts).removesuffix(".__init__")
