"""A toolset's source and data as one archive, named by its SHA-256.

The archive is a tar.gz of regular files alone, and the same files always give the same bytes.
Nothing here imports or runs the code that it packs.
"""

import gzip
import hashlib
import io
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, Unpack

from toolcell_proto.errors import LoadError
from toolcell_proto.tools import Isolation, ToolsetSource
from toolcell_runtime.bundles.contents import Contents
from toolcell_runtime.bundles.disk import read_file, read_folder
from toolcell_runtime.bundles.environment import check_env
from toolcell_runtime.bundles.metadata import read_requirements
from toolcell_runtime.bundles.python import check_encodings, find_tool_modules

__all__ = ["Packed", "pack", "pack_archive", "pack_files", "pack_program"]

Packed = tuple[ToolsetSource, bytes]


class Options(TypedDict, total=False):
    """The fields of `ToolsetSource` that the caller chooses."""

    image: str | None
    isolation: Isolation
    preload: bool
    env: Mapping[str, str] | None


def pack(path: Path, **options: Unpack[Options]) -> Packed:
    """Bundle a whole folder, or a file with the modules beside it that it imports."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises for an unknown ~user)
    try:
        if path.is_dir():
            contents, name = read_folder(path), path.resolve().name
            return _bundle(name, contents, _modules(name, contents), options)
        if not path.exists():
            raise LoadError(f"{path} does not exist. Name a Python file, or a folder of them.")
        if path.suffix != ".py" or not path.is_file():
            raise LoadError(f"{path} is not a Python file. Name a .py file, or a folder of them.")
        contents = read_file(path)
        check_encodings(contents.files)
        return _bundle(path.name, contents, (path.name,), options)
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def pack_files(name: str, files: Mapping[str, bytes], **options: Unpack[Options]) -> Packed:
    """Bundle files that are in memory. With none, the toolset has no modules, as for an MCP server."""
    contents = Contents(name)
    for path, data in files.items():
        contents.add(path, len(data), io.BytesIO(data))
    return _bundle(name, contents, _modules(name, contents) if files else (), options)


def pack_archive(name: str, upload: bytes, **options: Unpack[Options]) -> Packed:
    """Bundle an untrusted upload: a Python file if `name` ends in .py, or else a zip, tar or tar.gz."""
    from toolcell_runtime.bundles.uploads import read_upload  # Only a server needs its imports.

    contents = read_upload(name, upload)
    return _bundle(name, contents, _modules(name, contents), options)


def _modules(name: str, contents: Contents) -> tuple[str, ...]:
    sources = {path: data for path, data in contents.files.items() if path.endswith(".py")}
    if len(contents.files) == len(sources) == 1:
        check_encodings(sources)
        return tuple(sources)
    if modules := find_tool_modules(sources):
        return modules
    raise LoadError(
        f"No tools in {name}: none of its Python files uses `@tool` from `from toolcell import tool`."
    )


def _bundle(name: str, contents: Contents, modules: tuple[str, ...], options: Options) -> Packed:
    if (isolation := options.get("isolation", "process")) not in ("process", "container"):
        raise LoadError(f'isolation is "process" or "container", not {isolation!r}.')
    dependencies, requires_python = read_requirements(contents.files, modules)
    archive = _archive(contents)
    source = ToolsetSource(
        name=name,
        bundle=hashlib.sha256(archive).hexdigest(),
        modules=modules,
        dependencies=dependencies,
        requires_python=requires_python,
        image=options.get("image"),
        isolation=isolation,
        preload=options.get("preload", False),
        env=check_env(options.get("env")),
    )
    return source, archive


def _archive(contents: Contents) -> bytes:
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", encoding="utf-8") as tar,
    ):
        for path, data in sorted(contents.files.items()):
            member = tarfile.TarInfo(path)
            member.size = len(data)
            member.mode = 0o755 if path in contents.executables else 0o644
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def pack_program(path: Path, name: str) -> Packed:
    """Bundle a folder or a lone file that is to be run, and not searched for tools, such as a Node server."""
    try:
        archive = _archive(read_folder(path) if path.is_dir() else read_file(path))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return ToolsetSource(name=name, bundle=hashlib.sha256(archive).hexdigest()), archive
