"""Imports what a toolset's files import, without executing them, so that a child finds it loaded.

A library may read the environment or the path while it is imported. Variables that a file sets to constants
are set here too. After any other preparation, imports are left to each call, which keeps the written order.
"""

import ast
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from toolcell_proto.wire.project import import_path
from toolcell_runner.authoring.loading import project_roots
from toolcell_runner.template.effects import (
    Effects,
    Variable,
    constant_variable,
    has_side_effect,
    reached_nodes,
)
from toolcell_runner.template.secrets import stopping_at_secrets

Import = tuple[str, list[str]]
"""A module, and the names taken from it."""

_NEVER = {"__main__", "antigravity", "this", "toolcell"}
_SMALL_TOOLSET_BYTES = 500_000
_LIST_OF_IMPORTS = "ahead.py"  # Never executed. The code tools name their packages in it.


def find_files(root: Path) -> dict[str, Path]:
    """The Python files, by their paths from the folders on the import path."""
    roots = project_roots(str(root)) or ()
    return {import_path(str(file.relative_to(root)), roots): file for file in sorted(root.rglob("*.py"))}


def parse_files(files: Mapping[str, Path], modules: Sequence[str]) -> dict[str, ast.Module]:
    """All of a small toolset's. Trees take much memory, so of a large one only what `modules` may import."""
    is_small = sum(file.stat().st_size for file in files.values()) <= _SMALL_TOOLSET_BYTES
    pending = [*files] if is_small else [*files.keys() & {_LIST_OF_IMPORTS}]
    pending += [path for module in modules for path in _files_of(_parts_of(module), files)]
    trees = {}
    for path in pending:
        if path not in trees:
            with suppress(SyntaxError, ValueError, RecursionError, OSError):  # Reported if the file is used.
                trees[path] = ast.parse(files[path].read_bytes())
                nodes = () if is_small else reached_nodes(trees[path], in_functions=True)
                pending += [sibling for node in nodes for sibling in _siblings(path, node, files)]
    return trees


def import_dependencies(steps: Sequence[Import | Variable], secret_names: Collection[str]) -> None:
    replaced: dict[str, str | None] = {}
    for step in steps:
        if not isinstance(step, Variable):
            _import(*step, secret_names)
        elif step.overwrites or step.name not in os.environ:
            replaced.setdefault(step.name, os.environ.get(step.name))
            with suppress(ValueError, OSError):
                os.environ[step.name] = step.value
    for name, value in replaced.items():  # The file will set them again, each at its own line.
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    if "opentelemetry.trace" in sys.modules:
        with suppress(ImportError):  # With the API and no SDK, a tool's spans are no-ops.
            __import__("toolcell_runner.template.spans")


def _import(module: str, names: list[str], secret_names: Collection[str]) -> None:
    # If the tool needs it, the child fails in the same way, and with the tool's own traceback.
    with stopping_at_secrets(secret_names) as asked, suppress(BaseException):
        __import__(module, fromlist=names)
    if asked:  # The parts of a package that was stopped halfway must be imported again with it.
        for name in sorted(sys.modules):
            if "." in name and name.rpartition(".")[0] not in sys.modules:
                del sys.modules[name]


def find_imports(trees: Mapping[str, ast.Module], modules: Sequence[str]) -> list[Import | Variable]:
    """What can be imported ahead for a toolset that executes `modules`, in their order."""
    return _Planner(trees).plan(modules)


class _Planner:
    def __init__(self, trees: Mapping[str, ast.Module]) -> None:
        self._trees = trees
        self._own = {PurePath(path).parts[0].removesuffix(".py") for path in trees} | _NEVER
        self._nodes = {path: list(reached_nodes(tree, in_functions=True)) for path, tree in trees.items()}
        self._effects = Effects([node for nodes in self._nodes.values() for node in nodes])
        self._followed: dict[str, bool] = {}
        """For each file that has been visited, whether it has a side effect."""
        self._is_stopped = False
        """From here on only the standard library is imported ahead, as the toolset may affect others."""
        self._steps: list[Import | Variable] = []
        self._replayed: set[ast.AST] = set()

    def plan(self, modules: Sequence[str]) -> list[Import | Variable]:
        for module in modules:
            for path in _files_of(_parts_of(module), self._trees):
                self._follow(path, is_prepared=False)
        # The rest are in functions, or in files that only functions or nothing at all import.
        everything = [(path, node) for path, nodes in self._nodes.items() for node in nodes]
        imports = [(path, node) for path, node in everything if isinstance(node, ast.Import | ast.ImportFrom)]
        may_change = any(
            self._effects.changes_process(node) for _, node in everything if node not in self._replayed
        )
        for path, node in imports:
            is_list = path == _LIST_OF_IMPORTS and path not in self._followed
            is_prepared = self._is_stopped or (may_change and not is_list)
            for each in self._libraries(node):
                if each not in self._steps and (_is_standard(each) or not is_prepared):
                    self._steps.append(each)
        return self._steps

    def _follow(self, path: str, is_prepared: bool) -> bool:
        """Visit a file in Python's order. `is_prepared` says that a side effect came before it."""
        if path in self._followed:
            return self._followed[path]
        self._followed[path] = False
        for statement in self._trees[path].body:
            if variable := constant_variable(statement):
                self._steps.append(variable)
                self._replayed.update(ast.walk(statement))
                continue
            for node in reached_nodes(statement, in_functions=False):
                self._is_stopped |= self._effects.changes_process(node)
                self._followed[path] |= has_side_effect(node)
                for sibling in _siblings(path, node, self._trees):
                    self._followed[path] |= self._follow(sibling, is_prepared or self._followed[path])
                for each in self._libraries(node):
                    self._add(each, is_prepared or self._followed[path])
        return self._followed[path]

    def _add(self, each: Import, is_prepared: bool) -> None:
        if each not in self._steps:
            # Once one library has to wait, so do all later ones, since they may import it.
            self._is_stopped |= is_prepared and not _is_standard(each)
            if _is_standard(each) or not self._is_stopped:
                self._steps.append(each)

    def _libraries(self, node: ast.AST) -> list[Import]:
        imports: list[Import] = []
        if isinstance(node, ast.Import):
            imports = [(alias.name, []) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imports = [(node.module, [alias.name for alias in node.names])]
        return [each for each in imports if each[0].partition(".")[0] not in self._own]


def _siblings(path: str, node: ast.AST, files: Collection[str]) -> Iterator[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        package: tuple[str, ...] = ()
        if isinstance(node, ast.ImportFrom):
            package = (
                *PurePath(path).parts[: -node.level],
                *filter(None, (node.module or "").split(".")),
            )
        for alias in node.names:
            yield from _files_of((*package, *alias.name.split(".")), files)


def _files_of(parts: Sequence[str], files: Collection[str]) -> Iterator[str]:
    """The toolset's files that importing a dotted name executes."""
    for length in range(len(parts) + 1):
        stem = PurePath(*parts[:length])
        yield from filter(files.__contains__, (str(stem / "__init__.py"), f"{stem}.py"))


def _parts_of(module: str) -> tuple[str, ...]:
    return PurePath(module.removesuffix(".py")).parts


def _is_standard(each: Import) -> bool:
    """pydantic counts, since the runner has imported it already."""
    return each[0].partition(".")[0] in sys.stdlib_module_names or each[0] == "pydantic"
