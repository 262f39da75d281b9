"""Reading a toolset's files from an untrusted archive, in memory and within the bundle's limits."""

import gzip
import io
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from toolcell_proto.errors import LoadError
from toolcell_proto.limits import MAX_BUNDLE_BYTES
from toolcell_runtime.bundles.contents import ENVIRONMENT_MARKERS, Contents, check_size, is_build_output
from toolcell_runtime.bundles.packages import levels_above
from toolcell_runtime.bundles.projects.project import BUILD_FILES

# zipfile raises RuntimeError for a password, and ValueError for offsets that make no sense.
_UNREADABLE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)

_Member = tuple[str, int, IO[bytes], int]
"""A name, a size, the content and a mode."""


def read_upload(name: str, upload: bytes) -> Contents:
    check_size(name, 1, len(upload))
    contents = Contents(name)
    if name.endswith(".py"):
        contents.add(name, len(upload), io.BytesIO(upload))
        return contents
    try:
        for member in (_zip_members if upload.startswith(b"PK") else _tar_members)(name, upload):
            contents.add(*member)
    except _UNREADABLE as error:
        raise LoadError(f"{name} is not a .py file or a readable zip, tar or tar.gz: {error}") from None
    return _tidy(name, contents)


def _tar_members(name: str, upload: bytes) -> Iterator[_Member]:
    if upload.startswith(b"\x1f\x8b"):
        # Inflated within the limit first, since tarfile reads a header of any size that it is told.
        upload = gzip.GzipFile(fileobj=io.BytesIO(upload)).read(MAX_BUNDLE_BYTES + 1)
        check_size(name, 1, len(upload))
    with tarfile.open(fileobj=io.BytesIO(upload), mode="r:") as tar:
        for count, member in enumerate(tar):
            check_size(name, count, member.size)
            if member.isfile() and (stream := tar.extractfile(member)):
                yield member.name, member.size, stream, member.mode


def _zip_members(name: str, upload: bytes) -> Iterator[_Member]:
    check_size(name, upload.count(b"PK\x01\x02"), 0)  # Count entries before zipfile allocates them.
    with zipfile.ZipFile(io.BytesIO(upload)) as archive:
        for member in archive.infolist():
            mode = member.external_attr >> 16
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(
                    "only deflate is accepted, as other methods cannot be inflated within a limit"
                )
            if not member.filename.endswith("/") and not stat.S_ISLNK(mode):
                yield member.filename, member.file_size, archive.open(member), mode


def _tidy(name: str, contents: Contents) -> Contents:
    """Drop virtual environments, build output, and the single top folder that most archives have."""
    markers = tuple(f"/{marker}" for marker in ENVIRONMENT_MARKERS)
    environments = tuple(path.partition(m)[0] + "/" for path in contents.files for m in markers if m in path)
    paths = [path for path in contents.files if not path.startswith(environments)]
    projects = {
        path.removesuffix(each) for path in paths for each in BUILD_FILES if f"/{path}".endswith(f"/{each}")
    }
    paths = [
        path
        for path in paths
        if not any(path[:end] in projects and is_build_output(path[end:]) for end in _starts_of_names(path))
    ]
    tops = {path.partition("/")[0] if "/" in path else "" for path in paths}
    top = f"{min(tops)}/" if len(tops) == 1 and "" not in tops else ""
    inside = {path.removeprefix(top): contents.files[path] for path in paths}
    if top and levels_above(inside, [top[:-1]], lambda _, path: contents.files.get(path), is_folder=True):
        top = ""  # It is a package, which its files know by name.
    tidy = Contents(name)
    for path in paths:
        data, mode = contents.files[path], 0o755 if path in contents.executables else 0o644
        tidy.add(path.removeprefix(top), len(data), io.BytesIO(data), mode)
    return tidy


def _starts_of_names(path: str) -> list[int]:
    return [0, *(index + 1 for index, character in enumerate(path) if character == "/")]
