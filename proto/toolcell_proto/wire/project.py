"""The files that a bundle gains if its tools belong to a project. They do what an editable install does."""

from collections.abc import Iterable

INSTALLED = ".toolcell"
"""It holds a `.dist-info` for each project. No file of the caller's is bundled under this name."""
IMPORT_ROOTS = f"{INSTALLED}/roots"
"""The bundle's folders that belong on the import path, such as `src`, one on each line."""
ADVICE = f"{INSTALLED}/advice"
"""What to tell the author if a module is missing."""


def import_path(path: str, roots: Iterable[str]) -> str:
    """The path of a bundle's file from the innermost folder on the import path that holds it."""
    return min((path.removeprefix(f"{root}/") for root in roots), key=len, default=path)
