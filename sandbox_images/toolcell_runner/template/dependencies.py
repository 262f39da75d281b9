"""Imports what a toolset's files import, without executing them, so that a child finds it loaded."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NEVER = {"__main__", "antigravity", "this", "toolcell"}
_UNREACHED = {"__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"}


def import_dependencies(root: Path) -> None:
    files = sorted(root.rglob("*.py"))
    own = {path.relative_to(root).parts[0].removesuffix(".py") for path in files}
    for path in files:
        for module, names in find_imports(path.read_bytes()):
            if module.partition(".")[0] not in own | _NEVER:
                # If the tool needs it, the child fails in the same way, and with the tool's own traceback.
                with suppress(BaseException):
                    __import__(module, fromlist=names)
    if "opentelemetry.trace" in sys.modules:
        with suppress(ImportError):  # With the API and no SDK, a tool's spans are no-ops.
            __import__("toolcell_runner.template.spans")


def find_imports(source: bytes) -> list[tuple[str, list[str]]]:
    """Each absolute import, in functions too, as a module and the names taken from it."""
    try:
        return list(_imports_in(ast.parse(source).body))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _imports_in(statements: list[ast.stmt]) -> Iterator[tuple[str, list[str]]]:
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from ((alias.name, []) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            if statement.module and not statement.level:
                yield statement.module, [alias.name for alias in statement.names]
        elif isinstance(statement, ast.If) and ast.unparse(statement.test) in _UNREACHED:
            yield from _imports_in(statement.orelse)
        else:
            for block in ("body", "orelse", "finalbody", "handlers", "cases"):
                yield from _imports_in(getattr(statement, block, []))
