"""What a worker needs to run someone's stdio MCP server. Nothing of the server is run here."""

import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from pydantic import TypeAdapter, ValidationError

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_DEPENDENCIES
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import Isolation, McpServer, ToolsetSource
from toolcell_proto.wire.layout import TOOLSET
from toolcell_runtime.bundles import pack, pack_files
from toolcell_runtime.bundles.metadata import parse_packages
from toolcell_runtime.settings import Size

Command = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_PYTHONS = ("python", "python3")


def pack_server(
    command: Command,
    dependencies: Iterable[str],
    image: str | None,
    isolation: Isolation,
    permissions: Permissions,
    timeout: float,
    memory: int | str,
) -> tuple[ToolsetSource, bytes]:
    words = _split(command)
    script, *arguments = _after_python(words)
    if _is_local_script(script):
        source, archive = pack(Path(script), image=image, isolation=isolation)
        words = ["python3", f"{TOOLSET}/{source.name}", *arguments]
    else:
        source, archive = pack_files(server_name(words), {}, image=image, isolation=isolation)
    try:
        memory_bytes = TypeAdapter(Size).validate_python(memory)
        server = McpServer(
            command=tuple(words), permissions=permissions, timeout_seconds=timeout, memory_bytes=memory_bytes
        )
    except ValidationError as invalid:
        raise UsageError(
            "An MCP server takes options such as permissions=Permissions(), timeout=60 and memory='512MB'. "
            f"{invalid.errors()[0]['msg']}."
        ) from None
    packages = tuple(sorted({*parse_packages(dependencies, "mcp-server-time>=2025"), *source.dependencies}))
    if len(packages) > MAX_DEPENDENCIES:
        raise UsageError(f"An MCP server may have at most {MAX_DEPENDENCIES} dependencies.")
    return source.model_copy(update={"mcp": server, "modules": (), "dependencies": packages}), archive


def server_name(command: Command) -> str:
    """The name of its script, its module or its program."""
    words = _split(command)
    script, *arguments = _after_python(words)
    if _is_local_script(script):
        return Path(script).name
    return PurePosixPath(arguments[0] if script == "-m" and arguments else words[0]).name


def permissions_of(grants: Sequence[str]) -> Permissions:
    """All that the grants name, since a server declares no permissions. Patterns are skipped."""

    def targets(kind: str) -> list[str]:
        return [grant.partition(":")[2] for grant in grants if grant.startswith(f"{kind}:")]

    return Permissions(
        network="network" in grants or targets("network"),
        filesystem="filesystem" in grants,
        packages="packages" in grants,
        secrets=[name for name in targets("secret") if "*" not in name],
        scopes=[name for name in targets("scope") if "*" not in name],
    )


def _split(command: Command) -> list[str]:
    try:
        if isinstance(command, str):
            words = shlex.split(command)
        else:
            words = [os.fspath(word) for word in ([command] if isinstance(command, os.PathLike) else command)]
        if not (words and words[0]):
            raise ValueError("it is empty")
        if b"\0" in "".join(words).encode():
            raise ValueError("it holds a NUL")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The MCP server's command cannot be used ({error}). Give one such as `mcp-server-time`."
        ) from None
    return words


def _after_python(words: list[str]) -> list[str]:
    return words[1:] if words[0] in _PYTHONS and words[1:] else words


def _is_local_script(word: str) -> bool:
    """A script that is not here, named by its whole path, is taken to be in the image."""
    return word.endswith(".py") and (Path(word).exists() or not Path(word).is_absolute())
