"""Finds the caller's files in a server's arguments and variables, and gives each a path in a workspace."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PurePosixPath

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.layout import WORKSPACE
from toolcell_runtime.credentials import is_git_config
from toolcell_runtime.home import expand_home
from toolcell_runtime.store.folders import is_credential

log = logging.getLogger(__name__)

_LIKE_A_PATH = re.compile(r"(\.{1,2}|~)(/|$)|/|[A-Za-z]:[/\\]")
_NAMES_A_PATH = re.compile(
    r"(path|file|dir|directory|folder|repo|repository|root|db|config)s?=?$", re.IGNORECASE
)
_DATA_FILE = re.compile(r"\.(jsonl?|db|sqlite3?|duckdb|csv|txt|log|md|ya?ml)$")
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_MAX_BYTES = ToolSpec.model_fields["disk_bytes"].default


class Reach:
    """What a file of servers may name: what is in its own project, and what the caller has shared."""

    def __init__(self, project: Path, shared: Iterable[str | os.PathLike[str]]) -> None:
        paths = [shared] if isinstance(shared, str | os.PathLike) else shared
        self._shared = [resolve(Path(), path) for path in paths]
        self._folders = [*self._shared, *([] if holds_home(project) else [project])]

    def check(self, path: Path) -> Path:
        if path in self._shared:
            return path
        folder = next((folder for folder in self._folders if path.is_relative_to(folder)), None)
        if holds_home(path):
            reason = "which holds all your files. Name a smaller folder in the file. If you mean it"
        elif folder is None:
            reason = "which is outside the file's own folder. To let it have a copy"
        elif path.exists() and (
            is_git_config(str(path)) or is_credential(folder, str(path.relative_to(folder)))
        ):
            reason = "which is likely a credential. To let the server and the model read it"
        else:
            return path
        raise UsageError(f"It names {path}, {reason}, pass --share {str(path)!r}, or share=[...] in Python.")


class Places:
    """One server's paths. The workspace stands for `cwd`, and what lies elsewhere goes in by its own name."""

    def __init__(self, server: str, cwd: Path, reach: Reach) -> None:
        self._server, self._cwd, self._reach = server, cwd, reach
        self.roots: dict[str, Path] = {}
        """The caller's files and folders, by their paths in the workspace. The path of `cwd` is empty."""
        self._top_names: dict[str, Path] = {}
        """The original of each name at the top of the workspace, including files that do not exist yet."""

    def rewrite_arguments(self, words: Sequence[str]) -> tuple[str, ...]:
        rewritten = []
        for before, word in zip(("", *words), words, strict=False):
            if option := re.fullmatch(r"(--?[\w-]+=)(.*)", word):
                rewritten.append(option[1] + self.rewrite(option[1], option[2]))
            else:
                rewritten.append(self.rewrite(before if before.startswith("-") else "", word))
        return tuple(rewritten)

    def rewrite(self, name: str, text: str) -> str:
        """The value of an option or a variable, as the server must get it."""
        if not text or re.search(r"://|\$\{|[\n\0]|^/dev/", text):
            return text
        path, is_named = resolve(self._cwd, text), bool(_NAMES_A_PATH.search(name))
        is_spelt = bool(_LIKE_A_PATH.match(text))
        if os.path.exists(path):  # noqa: PTH110 (Path raises for a long name)
            if not (is_spelt or is_named or not name or re.search("[./]", text)):
                return text  # As in `--mode test`, beside a folder of that name.
        elif not (is_spelt or (is_named and _DATA_FILE.search(text))):
            return text
        elif not self._could_be_made(path):
            log.warning("%s: %s is not on this machine, so it is passed on as it is.", self._server, text)
            return text
        place = self._place(self._reach.check(path))
        # A bare word may be a subcommand. If it is a path, it finds the same file in the workspace.
        return text if place == text and not is_named else str(PurePosixPath(WORKSPACE, place))

    def _could_be_made(self, path: Path) -> bool:
        if path.is_relative_to(self._cwd) and not holds_home(self._cwd):
            return True
        return path.parent != path.parent.parent and os.path.isdir(path.parent)  # noqa: PTH112

    def _place(self, path: Path) -> str:
        """Its path in the workspace. It is added to `roots`, unless one of those already holds it."""
        keeps_its_path = False
        if path.is_relative_to(self._cwd):
            top = "".join(path.relative_to(self._cwd).parts[:1])
            keeps_its_path = self._claim(top, self._cwd / top)
        for place, root in self.roots.items():
            if path.is_relative_to(root) and (place or keeps_its_path):
                return "/".join(PurePosixPath(place, path.relative_to(root)).parts)
        if keeps_its_path:
            place = "/".join(path.relative_to(self._cwd).parts)
            self.roots = {  # Those inside it come with it now, unless they had to be renamed.
                at: root
                for at, root in self.roots.items()
                if not (root.is_relative_to(path) and root == self._cwd / at)
            }
        else:
            names = (f"{path.name or 'root'}{f'-{number}' if number > 1 else ''}" for number in count(1))
            free = (name for name in names if not (self._cwd / name).exists())
            place = next(name for name in free if self._claim(name, path))
        self.roots[place] = path
        if path.suffix in _DATABASE_SUFFIXES and not os.path.islink(wal := f"{path}-wal"):  # noqa: PTH114
            self.roots[f"{place}-wal"] = Path(wal)  # SQLite may keep the latest commits there.
        return place

    def _claim(self, name: str, original: Path) -> bool:
        """False if the name already stands for another path."""
        return self._top_names.setdefault(name, original) == original


def resolve(folder: Path, path: str | os.PathLike[str]) -> Path:
    """Links are followed, so that one cannot lead out of a project unseen."""
    try:
        return Path(os.path.realpath(folder / expand_home(path)))
    except ValueError:
        raise UsageError(
            "A value that holds a NUL, or is not valid Unicode, cannot be a path. Correct it."
        ) from None


def check_size(paths: Iterable[Path]) -> None:
    """Refuse the wrong folder before any of it is stored."""
    size = 0
    for path in paths:
        files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
        for file in [path] if path.is_file() else files:
            if (size := size + file.lstat().st_size) > _MAX_BYTES:
                raise UsageError(
                    f"With {path}, its files are over the {_MAX_BYTES // MB} MB that a server's sandbox "
                    "holds. Name a smaller folder, such as a fresh clone."
                )


def holds_home(path: Path) -> bool:
    return Path.home().resolve().is_relative_to(path)
