"""What a worker needs to run someone's stdio MCP server. Nothing of the server is run here."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from toolcell.interop.mcp_command import Command, Launch, parse_command, split_command
from toolcell.interop.mcp_paths import holds_home, resolve
from toolcell_proto.errors import LoadError, UsageError
from toolcell_proto.limits import MAX_DEPENDENCIES
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import NPM_PROGRAM, Isolation, McpServer
from toolcell_proto.wire.layout import SCRATCH, TOOLSET, WORKSPACE
from toolcell_runtime.bundles import Packed, pack, pack_files, pack_program
from toolcell_runtime.bundles.environment import check_env
from toolcell_runtime.bundles.metadata import parse_packages
from toolcell_runtime.settings import Size

STATE_FILES = {"@modelcontextprotocol/server-memory": ("MEMORY_FILE_PATH", "memory.jsonl")}
"""Servers that write beside their own code, which is read-only here, unless a variable names another file."""

# Only for these is the package inferred from the module. For others, a guess could install a stranger's.
_REFERENCE_MODULES = ("mcp_server_fetch", "mcp_server_git", "mcp_server_time")


@dataclass(frozen=True)
class ServerOptions:
    dependencies: Iterable[str] = ()
    image: str | None = None
    isolation: Isolation = "process"
    permissions: Permissions = field(default_factory=Permissions)
    timeout: float = 60
    memory: int | str = "512MB"
    env: Mapping[str, str] | None = None


def launch_of(command: Command, image: str | None) -> Launch:
    """With an image, a program that is named by its whole path is that image's."""
    program, *arguments = words = split_command(command)
    if image and program.startswith("/") and not program.endswith(".py"):
        return Launch("program", program, tuple(arguments))
    return parse_command(words)


def pack_server(
    launch: Launch, options: ServerOptions, cwd: Path = Path(), check: Callable[[Path], Path] = Path
) -> Packed:
    """`check` is given each local path before it is read, and may refuse it."""
    example = "mcp-server-time>=2025"
    packages = {*parse_packages(options.dependencies, example), *parse_packages(launch.dependencies, example)}
    packed = None
    if not _is_installed_module(launch, packages, options.image):
        launch, packed = _find_code(launch, resolve(cwd, launch.project or "."), check)
    source, archive = packed or pack_files(launch.name, {})
    try:
        server = McpServer(
            command=(*launch.runner, launch.target, *launch.arguments),
            permissions=options.permissions,
            timeout_seconds=options.timeout,
            memory_bytes=TypeAdapter(Size).validate_python(options.memory),
        )
    except ValidationError as invalid:
        raise UsageError(
            "An MCP server takes options such as permissions=Permissions(), timeout=60 and memory='512MB'. "
            f"{invalid.errors()[0]['msg']}."
        ) from None
    if options.isolation not in ("process", "container"):
        raise LoadError(f'isolation is "process" or "container", not {options.isolation!r}.')
    if launch.target in _REFERENCE_MODULES and not (packed or packages or options.image):
        packages.add(launch.target.replace("_", "-"))
    if len(packages := packages.union(source.dependencies)) > MAX_DEPENDENCIES:
        raise UsageError(f"An MCP server may have at most {MAX_DEPENDENCIES} dependencies.")
    env = check_env({**check_env(options.env), **source.env})
    if state := STATE_FILES.get(launch.target):
        env.setdefault(state[0], f"{WORKSPACE if server.permissions.filesystem else SCRATCH}/{state[1]}")
    changes = {
        "mcp": server,
        "modules": (),
        "dependencies": tuple(sorted(packages)),
        "npm_packages": launch.npm_packages,
        "image": options.image,
        "isolation": options.isolation,
        "env": env,
    }
    return source.model_copy(update=changes), archive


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


def _is_installed_module(launch: Launch, packages: Iterable[str], image: str | None) -> bool:
    """Whether `python -m` means the image's or a package's module, even beside a checkout of its source."""
    names = {re.split(r"[^\w-]", package)[0].lower().replace("-", "_") for package in packages}
    is_provided = image or launch.dependencies or launch.target.partition(".")[0].lower() in names
    return launch.kind == "module" and not launch.project and bool(is_provided)


def _find_code(launch: Launch, folder: Path, check: Callable[[Path], Path]) -> tuple[Launch, Packed | None]:
    """The launch with the sandbox's paths, and the server's code if that is on this machine."""
    if launch.kind == "npm":
        return launch._replace(runner=(NPM_PROGRAM,)), None
    if launch.kind in ("script", "node"):
        script = resolve(folder, launch.target)
        if launch.target.startswith("/") and not os.path.lexists(script):  # It is taken to be in the image.
            return launch, None
        if launch.kind == "node":
            return _pack_node(launch, check(script), check)
        packed = _pack_python(script, check)
        return launch._replace(target=f"{TOOLSET}/{packed[0].modules[0]}"), packed

    module, file = launch.target, "__main__.py"
    if launch.kind == "program":
        project = _read_table(folder / "pyproject.toml", tomllib.loads, "project") if launch.project else {}
        scripts = project.get("scripts")
        if not (isinstance(scripts, dict) and isinstance(entry := scripts.get(launch.target), str)):
            return launch, None
        module, _, function = entry.replace(" ", "").partition(":")
        code = f"import sys, {module}; sys.exit({module}.{function}())"
        launch, file = launch._replace(runner=("python3", "-c"), target=code), "__init__.py"
    stem = module.replace(".", "/")
    for inner in (f"{stem}.py", f"{stem}/{file}"):
        for root in (folder, folder / "src"):
            if os.path.isfile(root / inner):  # noqa: PTH113 (Path raises for a long name)
                source, archive = _pack_python(resolve(root, inner), check, inner.count("/"))
                top = PurePosixPath(TOOLSET, source.modules[0].removesuffix(inner))
                changes = {"name": module, "env": {"PYTHONPATH": str(top)}}
                return launch, (source.model_copy(update=changes), archive)
    return launch, None


def _pack_python(file: Path, check: Callable[[Path], Path], depth: int = 0) -> Packed:
    source, archive = pack(check(file), depth=depth)
    if levels := source.modules[0].count("/"):  # The whole package around it has come too.
        check(file.parents[levels - 1])
    return source, archive


def _pack_node(launch: Launch, script: Path, check: Callable[[Path], Path]) -> tuple[Launch, Packed]:
    """The script's package, whose dependencies are installed anew. With no package.json, the script alone."""
    if not script.is_file():
        raise LoadError(f"{script} does not exist. If the server must be built, do that first.")
    folders = (folder for folder in script.parents if not holds_home(folder))
    root = next((check(folder) for folder in folders if (folder / "package.json").is_file()), None)
    needs = _read_table(root / "package.json", json.loads, "dependencies") if root else {}
    packages = (*(launch.npm_packages or ()), *(f"{name}@{version}" for name, version in needs.items()))
    target = f"{TOOLSET}/{script.relative_to(root or script.parent).as_posix()}"
    return launch._replace(target=target, npm_packages=packages), pack_program(root or script, script.name)


def _read_table(path: Path, parse: Callable[[str], Any], name: str) -> dict[str, Any]:
    try:
        return dict(dict(parse(path.read_text("utf-8-sig"))).get(name, {}))
    except FileNotFoundError:
        return {}
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise LoadError(f"Cannot read {path}: {error}.") from None
