"""Decides whether a script may use the packages that were imported ahead of its call.

They were imported before its first line and outside its workspace, so it may only if neither could have
changed those imports. When in doubt it gets a new interpreter, which costs only time.
"""

import ast
import os
import re
import sys
import warnings

# What an import depends on. A change counts even below the imports, as one library may import another later.
_IMPORT_STATE = re.compile(r"\b(environb?|putenv|sys\.path)\b")
_SETTINGS_SUFFIXES = ("rc", ".env", ".toml", ".ini", ".cfg", ".yaml", ".yml")


class Imports:
    """The modules that a script imports from outside the standard library, by their top-level names."""

    def __init__(self, code: str) -> None:
        self.names: set[str] = set()
        self.are_prepared = bool(_IMPORT_STATE.search(code))
        """Whether the script may change something that affects one of those imports."""
        is_opening = True
        for statement in _parse(code):
            is_opening &= isinstance(statement, ast.Import | ast.ImportFrom) or _is_docstring(statement)
            new = _imported_by(statement) - self.names
            self.are_prepared |= bool(new) and not is_opening
            self.names |= new


def can_use_preloaded(imports: Imports) -> bool:
    modules = sys.modules.keys() | imports.names
    return not imports.are_prepared and not any(
        name.partition(".")[0] in modules or name.startswith(".") or name.endswith(_SETTINGS_SUFFIXES)
        for name in os.listdir()  # noqa: PTH208
    )


def _parse(code: str) -> list[ast.stmt]:
    try:  # The script's own run reports its mistakes.
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code.removeprefix("\ufeff")).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _imported_by(statement: ast.stmt) -> set[str]:
    modules = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
