"""What a build's sandbox leaves. All of it is untrusted, and none of its paths is used on the worker."""

import posixpath
import tarfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import IO, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from toolcell_proto.errors import LoadError

BUILDS_FOLDER = "builds"  # In TOOLCELL_HOME, since /tmp may be in memory.
MAX_BUILD_SECONDS = 900
_MAX_PATH_BYTES = 2048
_MAX_NAME_BYTES = 255
_WHITEOUT = ".wh."  # In a layer, such a name deletes a file.

Recipe = Literal["wheel", "npm"]
"""The tools of a build's sandbox."""


class BuildError(LoadError):
    """The packages' own set-up failed."""


class Entry(BaseModel):
    """It has no owner and no mode, so a build can make no device and no set-uid program."""

    model_config = ConfigDict(defer_build=True)

    path: str
    kind: Literal["folder", "file", "program", "link"]
    size: int = Field(default=0, ge=0)
    target: str = ""


class Output(NamedTuple):
    entries: list[Entry]
    contents: IO[bytes]
    """Those of all the files, end to end."""


class RunBuild(Protocol):
    def __call__(
        self, image: str, recipe: Recipe, packages: Sequence[str], seconds: float, npm_registry: str | None
    ) -> AbstractContextManager[Output]: ...


Build = Callable[[Recipe, Sequence[str], float], AbstractContextManager[Output]]
"""A RunBuild whose image has been chosen."""


def read_output(described: object, contents: IO[bytes]) -> Output:
    """Raises LoadError unless this is a tree of files. Links that lead out of it are left out."""
    try:
        entries = TypeAdapter(list[Entry]).validate_python(described)
    except ValidationError:
        raise LoadError("The build did not say which files it made.") from None
    kinds = {"": "folder"}
    for entry in entries:
        # Each folder comes before what is in it, so nothing is ever written through a link.
        is_placed = kinds.get(posixpath.dirname(entry.path)) == "folder" and entry.path not in kinds
        has_stray_size = entry.size and entry.kind in ("folder", "link")
        if not is_placed or not _is_plain(entry.path) or has_stray_size:
            raise LoadError(f"The build made {entry.path[:200]!r}, which an image cannot hold.")
        kinds[entry.path] = entry.kind
        entry.target = posixpath.normpath(entry.target)  # Or ".." could follow another link.
    if sum(entry.size for entry in entries) != contents.tell():
        raise LoadError("The build's files changed while they were being read.")
    contents.seek(0)
    return Output([entry for entry in entries if entry.kind != "link" or _stays_inside(entry)], contents)


def add_output(archive: tarfile.TarFile, output: Output, folder: str) -> None:
    """Root owns every file, and all can read it."""
    types = {"folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
    for entry in [Entry(path="", kind="folder"), *output.entries]:
        member = tarfile.TarInfo(f"{folder}/{entry.path}")
        member.type = types.get(entry.kind, tarfile.REGTYPE)
        member.mode = 0o644 if entry.kind == "file" else 0o755
        member.size, member.linkname = entry.size, entry.target if member.issym() else ""
        archive.addfile(member, output.contents if member.isfile() else None)


def _stays_inside(link: Entry) -> bool:
    leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(link.path), link.target))
    return _is_plain(leads_to) and len(link.target.encode()) <= _MAX_PATH_BYTES


def _is_plain(path: str) -> bool:
    return (
        "\0" not in path
        and len(path.encode()) <= _MAX_PATH_BYTES
        and all(
            name not in ("", ".", "..")
            and not name.startswith(_WHITEOUT)
            and len(name.encode()) <= _MAX_NAME_BYTES
            for name in path.split("/")
        )
    )
