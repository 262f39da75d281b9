"""What may go into a bundle, and how much."""

import fnmatch
import re
from pathlib import PurePosixPath
from typing import IO

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MAX_BUNDLE_BYTES, MB
from toolcell_runtime.credentials import is_credential_file, is_credential_name

MAX_BUNDLE_FILES = 10_000

_CLUTTER = (
    ".git .hg .svn .venv .tox .nox node_modules __pycache__ *.pyc .cache .*_cache .hypothesis "
    ".ipynb_checkpoints .eggs __pypackages__ .pixi .DS_Store __MACOSX ._*"
)
_LEFT_OUT = re.compile("|".join(map(fnmatch.translate, _CLUTTER.split())), re.IGNORECASE)

ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
"""A folder that holds one of these is a virtual environment, whatever its name."""

_BUILD_OUTPUT = re.compile(
    r"(build/(lib|bdist|temp|scripts)([.-][^/]*)?|dist/[^/]*\.(whl|tar\.gz)|docs?/_?build|htmlcov"
    r"|target/(debug|release)|(src/)?[^/]*\.egg-info)(/|$)"
)

_NAMES_INDEXES = re.compile(
    r"(^|/)(pyproject\.toml|uv\.toml|pip\.(conf|ini)|setup\.cfg|tox\.ini|Pipfile|[^/]*\.lock"
    r"|[^/]*(requirements|constraints)[^/]*(/[^/]*)?\.(txt|in))$"
)
_LOGIN = re.compile(rb"""(:\0?/\0?/)[^/\s"']*@""")  # The NULs are those of UTF-16.


def is_build_output(path: str) -> bool:
    """`path` starts in the folder of a project that can be built."""
    return bool(_BUILD_OUTPUT.match(path))


def is_left_out(path: str) -> bool:
    return any(_LEFT_OUT.match(name) or is_credential_name(name) for name in path.split("/"))


def check_size(toolset: str, file_count: int, size: int) -> None:
    if size > MAX_BUNDLE_BYTES or file_count > MAX_BUNDLE_FILES:
        raise LoadError(
            f"{toolset} holds more than a toolset may: {MAX_BUNDLE_BYTES // MB} MB in "
            f"{MAX_BUNDLE_FILES:,} files. Give the tools a folder of their own, and pass large data "
            "as workspace files (--file, or files=)."
        )


class Contents:
    """The files of a bundle. Every source of files adds them here, so the same rules hold for all."""

    def __init__(self, toolset: str) -> None:
        self.files: dict[str, bytes] = {}
        self.executables: set[str] = set()
        self._toolset = toolset
        self._size = 0

    def add(self, name: str, size: int, stream: IO[bytes], mode: int = 0) -> None:
        parsed = PurePosixPath(name)
        if parsed.is_absolute() or ".." in parsed.parts or not parsed.parts or "\0" in name:
            raise LoadError(
                f"{name!r} is not a path inside {self._toolset}. Use relative paths, without '..'."
            )
        path = str(parsed)
        if is_left_out(path):
            return
        self._size += size
        check_size(self._toolset, len(self.files) + 1, self._size)
        data = stream.read(size)
        if is_credential_file(path, data):
            return
        self.files[path] = _LOGIN.sub(rb"\1", data) if _NAMES_INDEXES.search(path) else data
        if mode & 0o100:
            self.executables.add(path)
