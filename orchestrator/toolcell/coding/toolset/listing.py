"""Lists a folder so that the project's own files fit, whatever else it holds."""

import heapq
from collections import Counter
from pathlib import Path

from .paths import shown

_MAX_LISTED = 500
_NAMES_PER_ROUND = 20
_MAX_FOLDERS_NAMED = 20
_GENERATED_NAMES = {
    *(".git", ".hg", ".svn", "node_modules", "__pycache__", ".ipynb_checkpoints"),
    *(".cache", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox", ".venv"),
}
_GENERATED_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def list_folder(top: Path, root: Path) -> str:
    # Each folder gives a few names in each round, shallow folders first. So a large one cannot hide the rest.
    waiting = [(0, 0, child) for child in sorted(top.iterdir())]
    lines: list[str] = []
    while waiting and len(lines) < _MAX_LISTED:
        _, depth, path = heapq.heappop(waiting)
        try:
            remark, children = _examine(path)
        except FileNotFoundError:  # A background process has removed it.
            continue
        except OSError as error:
            remark, children = f" (not opened: {error.strerror})", []
        lines.append(f"{shown(path, root)}{remark}")
        for position, child in enumerate(children):
            heapq.heappush(waiting, (position // _NAMES_PER_ROUND, depth + 1, child))
    lines.sort()
    if waiting:
        counts = Counter(path.parent for *_, path in waiting).most_common(_MAX_FOLDERS_NAMED)
        where = ", ".join(f"{count} in {shown(folder, root)}/" for folder, count in counts)
        lines.append(
            f"[At least {len(waiting)} names are left out: {where}. List one folder, or use run_shell.]"
        )
    return "\n".join(lines) or "[There are no files.]"


def _examine(path: Path) -> tuple[str, list[Path]]:
    """What follows its name, and what to list within it."""
    if path.is_symlink():
        return f" -> {path.readlink()}", []
    if not path.is_dir():
        return f" ({path.stat().st_size} bytes)", []
    if is_generated(path):
        return "/ (not opened: give it as the path to see inside)", []
    return "/", sorted(path.iterdir())


def is_generated(folder: Path) -> bool:
    return folder.name in _GENERATED_NAMES or any((folder / mark).exists() for mark in _GENERATED_MARKS)
