"""The folder in which a project's own files are looked up, on disk or in an upload."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from toolcell_proto.errors import LoadError, UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.bundles.contents import is_left_out
from toolcell_runtime.settings import parse_file

_MAX_FILE_BYTES = 16 * MB


class Tree:
    """Paths are absolute. Nothing outside `root` can be read, nor anything that a bundle leaves out."""

    def __init__(self, root: Path, files: Mapping[str, bytes] | None = None) -> None:
        """With `files`, it is in memory, and the disk is never touched."""
        self.root = root
        self._files = files

    def locate(self, folder: Path, relative: str) -> Path | None:
        """Where a path that was written in `folder` leads, unless that is outside."""
        path = Path(os.path.normpath(folder / relative.replace("\\", "/").replace("\0", "")))
        path = Path(os.path.realpath(path)) if self._files is None else path
        return path if path.is_relative_to(self.root) and not is_left_out(self.name(path)) else None

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def has(self, path: Path) -> bool:
        if not self.locate(path, "."):
            return False
        return os.path.isfile(path) if self._files is None else self.name(path) in self._files  # noqa: PTH113

    def read(self, path: Path) -> bytes:
        """Empty if there is no such file."""
        if not self.has(path):
            return b""
        if (
            path.stat().st_size if self._files is None else len(self._files[self.name(path)])
        ) > _MAX_FILE_BYTES:
            raise LoadError(
                f"{self.name(path)} is over {_MAX_FILE_BYTES // MB} MB, the limit for such a file."
            )
        return path.read_bytes() if self._files is None else self._files[self.name(path)]

    def read_toml(self, path: Path) -> dict[str, Any]:
        if not (data := self.read(path)):
            return {}
        try:
            return parse_file(Path(self.name(path)), data)
        except UsageError as error:
            raise LoadError(str(error)) from None

    def glob(self, folder: Path, pattern: str) -> list[Path]:
        """The files that match, where `*` stands within one name."""
        if not (wanted := self.locate(folder, pattern)) or wanted == self.root:
            return []
        if self._files is None:
            return sorted(filter(self.has, self.root.glob(self.name(wanted).replace("**", "*"))))
        parts = self.name(wanted).split("/")
        return sorted(
            self.root / name
            for name in self._files
            if name.count("/") == len(parts) - 1 and all(map(fnmatchcase, name.split("/"), parts))
        )
