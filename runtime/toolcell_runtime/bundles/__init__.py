"""A toolset's source and data as one archive, named by its SHA-256.

The archive is a tar.gz of regular files alone, and the same files always give the same bytes.
Nothing here imports or runs the code that it packs.
"""

import gzip
import hashlib
import io
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, Unpack

from toolcell_proto.errors import LoadError
from toolcell_proto.tools import Isolation, ToolsetSource
from toolcell_runtime.bundles.contents import Contents
from toolcell_runtime.bundles.disk import read_alone, read_path
from toolcell_runtime.bundles.environment import check_env
from toolcell_runtime.bundles.layout import Layout
from toolcell_runtime.bundles.python import remembering_imports
from toolcell_runtime.home import expand_home

__all__ = ["Packed", "pack", "pack_archive", "pack_files", "pack_program"]

Packed = tuple[ToolsetSource, bytes]


class Options(TypedDict, total=False):
    """The fields of `ToolsetSource` that the caller chooses."""

    image: str | None
    isolation: Isolation
    preload: bool
    env: Mapping[str, str] | None


@remembering_imports()
def pack(path: Path, *, depth: int = 0, **options: Unpack[Options]) -> Packed:
    """Bundle a whole folder, or a file with the modules that it imports.

    `depth` is how many packages the file is known to be inside, as 1 for the module `acme.server`.
    """
    path = expand_home(path)
    try:
        if not path.exists():
            raise LoadError(f"{path} does not exist. Name a Python file, or a folder of them.")
        if not path.is_dir() and (path.suffix != ".py" or not path.is_file()):
            raise LoadError(f"{path} is not a Python file. Name a .py file, or a folder of them.")
        name = path.resolve().name if path.is_dir() else path.name
        return _bundle(name, read_path(path, depth), options)
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


@remembering_imports()
def pack_files(name: str, files: Mapping[str, bytes], **options: Unpack[Options]) -> Packed:
    """Bundle files that are in memory. With none, the toolset has no modules, as for an MCP server."""
    contents = Contents(name)
    for path, data in files.items():
        contents.add(path, len(data), io.BytesIO(data))
    return _bundle(name, Layout.in_memory(contents), options, has_tools=bool(files))


@remembering_imports()
def pack_archive(name: str, upload: bytes, **options: Unpack[Options]) -> Packed:
    """Bundle an untrusted upload: a Python file if `name` ends in .py, or else a zip, tar or tar.gz."""
    from toolcell_runtime.bundles.uploads import read_upload  # Only a server needs its imports.

    return _bundle(name, Layout.in_memory(read_upload(name, upload)), options)


def _bundle(name: str, layout: Layout, options: Options, *, has_tools: bool = True) -> Packed:
    if (isolation := options.get("isolation", "process")) not in ("process", "container"):
        raise LoadError(f'isolation is "process" or "container", not {isolation!r}.')
    modules = layout.find_modules(name) if has_tools else ()
    requirements = layout.complete(modules, has_image=bool(options.get("image")))
    archive = _archive(layout.contents)
    source = ToolsetSource(
        name=name,
        bundle=hashlib.sha256(archive).hexdigest(),
        modules=modules,
        image=options.get("image"),
        isolation=isolation,
        preload=options.get("preload", False),
        env=check_env(options.get("env")),
        **requirements,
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
        archive = _archive(read_alone(path))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return ToolsetSource(name=name, bundle=hashlib.sha256(archive).hexdigest()), archive
