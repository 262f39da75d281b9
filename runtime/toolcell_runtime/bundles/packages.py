"""Tells whether a toolset's files are part of a package, and so need the folders above them."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from toolcell_proto.errors import LoadError
from toolcell_runtime.bundles.metadata import read_blocks
from toolcell_runtime.bundles.projects.project import canonical, name_in
from toolcell_runtime.bundles.python import find_module, imported_names, required_imports, without_tests

Reader = Callable[[int, str], bytes | None]
"""Reads a path that starts so many levels above the files. None says that there is no such file."""

_BY_NAME = re.compile(
    rb"""\b(?:files|import_module|get_data|read_text|read_binary|PackageLoader)\(\s*["']([\w.]+)"""
)


def levels_above(files: Mapping[str, bytes], folders: Sequence[str], read: Reader, *, is_folder: bool) -> int:
    """How far up the import root is. `folders` are the names of the files' own folder and those above it.

    Files that never refer to a package are left as the scripts that they are, with 0.
    """
    sources = without_tests(files)
    names = {name for path, source in sources.items() for name in imported_names(path, source)}
    names |= {name.decode() for source in sources.values() for name in _BY_NAME.findall(source)}
    names = {name for name in names if not find_module(name, files.__contains__)}
    for level, folder in enumerate(folders, 1):
        own = [name for name in names if name.partition(".")[0] == folder]
        is_package = any(_is_found(each, level, read) for each in own)
        if is_package and not _is_namesake(sources, folders[:level], read):
            return level

    levels = max((_levels_climbed(path, source) for path, source in sources.items()), default=0)
    if levels <= 0 or levels > len(folders):
        return 0
    packages = [read(level, f"{name}/__init__.py") is not None for level, name in enumerate(folders, 1)]
    while levels < len(folders) and packages[levels]:
        levels += 1
    if "src" in folders[levels:]:  # The folders between are namespace packages.
        return folders.index("src", levels)
    return 0 if levels == 1 and is_folder and packages[0] else levels  # A sandbox imports that one as it is.


def _is_namesake(sources: Mapping[str, bytes], folders: Sequence[str], read: Reader) -> bool:
    """Whether the last of `folders` only shares its name with the package that the files import."""
    level, top = len(folders), folders[-1]
    if top in sys.stdlib_module_names:
        return True
    if read(level, f"{top}/__init__.py") is None and any(
        read(level, f"{top}/{root}{top}/__init__.py") is not None for root in ("", "src/")
    ):
        return True  # It is the repository around that package.
    for path, source in sources.items():
        module = ".".join([*reversed(folders), *path.removesuffix(".py").split("/")])
        if top.encode() in source and any(each.startswith(f"{module}.") for each in required_imports(source)):
            return True  # No module imports from itself.
        with suppress(LoadError):  # It is reported if the file is used.
            if canonical(top) in map(name_in, read_blocks(sources, [path])[0] or ()):
                return True
    return False


def _is_found(name: str, level: int, read: Reader) -> bool:
    """A folder that is named after a library, and imports it, does not have what it takes from that."""
    top, *rest = name.split(".")
    if not rest:
        return bool(read(level, f"{top}/__init__.py"))
    if re.search(rb"\b%b\b" % re.escape(rest[0].encode()), _without_own_imports(top, level, read)):
        return True
    return bool(
        find_module(name, lambda path: path != f"{top}/__init__.py" and read(level, path) is not None)
    )


def _without_own_imports(package: str, level: int, read: Reader) -> bytes:
    source = read(level, f"{package}/__init__.py") or b""
    return re.sub(rb"(?m)^from %b import .*" % re.escape(package.encode()), b"", source)


def _levels_climbed(path: str, source: bytes) -> int:
    if not re.search(rb"from\s+\.", source):
        return 0
    dots = (len(name) - len(name.lstrip(".")) for name in required_imports(source))
    return max(dots, default=0) - path.count("/")
