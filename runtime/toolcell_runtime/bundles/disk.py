"""Reading a toolset's files from the caller's disk."""

import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.contents import (
    ENVIRONMENT_MARKERS,
    Contents,
    check_size,
    is_build_output,
    is_left_out,
)
from toolcell_runtime.bundles.layout import Layout
from toolcell_runtime.bundles.packages import levels_above
from toolcell_runtime.bundles.projects.installed import INSTALL_FOLDERS, as_project
from toolcell_runtime.bundles.projects.project import BUILD_FILES, MANIFESTS, Project
from toolcell_runtime.bundles.projects.tree import Tree
from toolcell_runtime.bundles.python import find_module, imported_names, without_tests
from toolcell_runtime.home import expand_home


def read_alone(path: Path) -> Contents:
    """A folder whole, or one file."""
    contents = Contents(str(path))
    if path.is_dir():
        _add(contents, path.resolve(), path.resolve())
        return contents
    with path.open("rb") as stream:
        contents.add(path.name, path.stat().st_size, stream)
    if not contents.files:
        raise LoadError(f"{path} is named like a file of credentials, which is never bundled. Rename it.")
    return contents


def read_path(path: Path, depth: int = 0) -> Layout:
    """A folder whole, or a file with the modules that it imports. Either brings the package that it is in."""
    is_folder = path.is_dir()
    folder = path.resolve() if is_folder else path.resolve().parent
    installed_in = next((each for each in (folder, *folder.parents) if each.name in INSTALL_FOLDERS), None)
    contents = read_alone(path)
    if not is_folder:
        _follow_imports(contents, [] if folder == installed_in else [folder])

    around = list(_folders_around(folder))
    levels = levels_above(
        contents.files,
        [each.name for each in around if not _holds_unrelated_files(each)],
        lambda level, name: _read(around[level - 1].parent / name),
        is_folder=is_folder,
    )
    levels = max(levels, min(depth, len(around)))
    base = around[levels - 1].parent if levels else folder
    if levels:
        contents = Contents(str(path))
        _add(contents, around[levels - 1], around[levels - 1], named_from=base)
    start = path.resolve().relative_to(base).as_posix() if levels or is_folder else path.name

    if installed_in:
        tree = as_project(installed_in, (folder / path.name).relative_to(installed_in).parts[0])
        return Layout(contents, tree, start=start)
    home = next((each for each in around if any((each / name).is_file() for name in MANIFESTS)), folder)
    workspace = next((each for each in around if home in Project(Tree(each), each).members()), home)
    # A project may depend on others in its repository.
    is_tracked = (around[-1] / ".git").exists() and not is_left_out(home.relative_to(around[-1]).as_posix())
    tree = Tree(around[-1] if is_tracked else workspace)
    # A script beside a package imports its other neighbours by their bare names.
    beside = [folder] if levels else []
    is_namesake = not levels and _imports(contents, folder.name)
    follow = partial(_follow_imports, contents, beside=beside, skipped=folder if is_namesake else None)
    whole_folder = folder if is_folder and not levels else None
    return Layout(contents, tree, home, workspace, whole_folder, start, follow)


def _folders_around(folder: Path) -> Iterator[Path]:
    """The folder and those above it, as far as a project could reach."""
    yield folder
    for inner, outer in pairwise([folder, *folder.parents]):
        if (inner / ".git").exists() or _holds_unrelated_files(inner) or _holds_unrelated_files(outer):
            return
        yield outer


def _holds_unrelated_files(folder: Path) -> bool:
    """As a home folder does, or one such as /tmp, where anyone could have put a file."""
    is_shared = folder.stat().st_mode & stat.S_ISVTX or folder.name in INSTALL_FOLDERS
    return bool(is_shared) or folder in (expand_home("~").resolve(), folder.parent)


def _imports(contents: Contents, package: str) -> bool:
    sources = {
        path: data for path, data in without_tests(contents.files).items() if os.fsencode(package) in data
    }
    names = (name for path, source in sources.items() for name in imported_names(path, source))
    return any(name.partition(".")[0] == package for name in names)


def _read(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _follow_imports(
    contents: Contents,
    roots: Sequence[Path],
    is_provided: Callable[[str], bool] | None = None,
    beside: Sequence[Path] = (),
    skipped: Path | None = None,
) -> None:
    """Add what the files import from these folders, directly or not, at the top of the bundle.

    `skipped` is a folder of scripts, which only shares its name with a library that they import.
    """
    searched: set[str] = set()
    roots = [*beside, *roots]
    while roots and (sources := {path for path in contents.files if path.endswith(".py")} - searched):
        searched |= sources
        names = {name for path in sources for name in imported_names(path, contents.files[path])}
        for name in sorted(names):
            top = name.partition(".")[0]
            is_elsewhere = is_provided and (top in sys.stdlib_module_names or is_provided(name))
            if top == "toolcell" or is_elsewhere or find_module(name, contents.files.__contains__):
                continue
            for root in roots:
                found = find_module(name, lambda file: (root / file).is_file())  # noqa: B023
                if found and root / found != skipped:
                    _add(contents, root, root / found)
                    break


def _add(contents: Contents, root: Path, start: Path, named_from: Path | None = None) -> None:
    """Add `start` and all beneath it. Links must stay inside `root`, where names begin by default."""
    # Measured first, so that the wrong folder is refused before any of it is read.
    files, size = [], 0
    for count, path in enumerate(_walk(root, start, frozenset())):
        if path.is_file():
            files.append((path, status := path.stat()))
            size += status.st_size
        check_size(str(start), count, size)
    for path, status in files:
        with path.open("rb") as stream:
            name = path.relative_to(named_from or root).as_posix()
            contents.add(name, status.st_size, stream, status.st_mode)


def _walk(root: Path, path: Path, ancestors: frozenset[Path], project: Path | None = None) -> Iterator[Path]:
    """The path and all beneath it. A link stands for its target, if that could be bundled itself."""
    if path.is_symlink():
        if not path.exists():
            return
        target = path.resolve()
        if not target.is_relative_to(root):
            raise LoadError(
                f"{path} is a link to {target}, outside the toolset. Copy that in, or remove the link."
            )
        if is_left_out(target.relative_to(root).as_posix()):
            return
    yield path
    if path.is_dir() and (folder := path.resolve()) not in ancestors:
        project = path if any((path / name).is_file() for name in BUILD_FILES) else project
        for child in path.iterdir():
            if project and is_build_output(child.relative_to(project).as_posix()):
                continue
            if not is_left_out(child.name) and not any(
                (child / name).exists() for name in ENVIRONMENT_MARKERS
            ):
                yield from _walk(root, child, ancestors | {folder}, project)
