"""Works out each MCP server's code, grants and files, from its entry in a file and the caller's options."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from toolcell.interop.mcp_command import parse_command
from toolcell.interop.mcp_config import ConfigFile
from toolcell.interop.mcp_paths import Places, Reach, check_size, resolve
from toolcell.interop.mcp_source import STATE_FILES, ServerOptions, pack_server, permissions_of
from toolcell_proto.errors import LoadError, UsageError
from toolcell_proto.grants import parse_grants
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.bundles.environment import check_env
from toolcell_runtime.bundles.metadata import parse_packages

log = logging.getLogger(__name__)

ServerGrants = Mapping[str, Iterable[str]] | Iterable[str]
"""Each server's grants by its name, or a list of `NAME=GRANT`."""

_TO_LEAVE_OUT = (
    'To leave a server out, give it "disabled": true, or name the others with --server, or only= in Python.'
)


class ServerPlan(NamedTuple):
    source: ToolsetSource
    archive: bytes
    grants: tuple[str, ...]
    roots: dict[str, Path] | None
    """The caller's files to copy into its workspace, by their paths there. None if it has no workspace."""


def plan_servers(
    file: ConfigFile, allow: ServerGrants, share: Iterable[str | os.PathLike[str]], options: ServerOptions
) -> list[ServerPlan]:
    grants, reach = _grants_by_server(file, allow), Reach(file.folder, share)
    packages = parse_packages(options.dependencies, "mcp-server-time>=2025")
    options = replace(options, dependencies=packages, env=check_env(options.env))
    plans, faults = [], list[str]()
    for name in file.names:
        with noting_fault(name, faults):
            plans.append(_plan(file, name, grants[name], reach, options))
    raise_faults(file.path, faults)
    _warn_of_separate_copies(plans)
    return plans


@contextmanager
def noting_fault(server: str, faults: list[str]) -> Iterator[None]:
    """Collects the block's error in `faults`, so that one try shows what is wrong with every server."""
    try:
        yield
    except OSError as error:
        faults.append(f"\n- {server}: Cannot read {error.filename}: {error.strerror}.")
    except UsageError as error:
        faults.append(f"\n- {server}: {str(error).removeprefix(f'{server} cannot be loaded: ')}")


def raise_faults(path: Path, faults: list[str]) -> None:
    if faults:
        raise LoadError(f"Not every server in {path} can be loaded.{''.join(faults)}\n{_TO_LEAVE_OUT}")


def _plan(
    file: ConfigFile, name: str, grants: tuple[str, ...], reach: Reach, options: ServerOptions
) -> ServerPlan:
    permissions = permissions_of(grants)
    entry = file.entry(name, permissions.secrets, options.env or {})
    launch, cwd = parse_command(entry.command), resolve(file.folder, entry.cwd)
    is_script = launch.kind in ("script", "node") and not options.image
    if is_script and not os.path.lexists(resolve(resolve(cwd, launch.project or "."), launch.target)):
        raise UsageError(f"{launch.target} does not exist. Correct its path, or build the server first.")
    places = Places(name, cwd, reach)
    launch = launch._replace(arguments=places.rewrite_arguments(launch.arguments))
    # A variable that the file mentions is meant for those servers alone.
    env = {key: value for key, value in (options.env or {}).items() if not file.mentions(key)}
    env |= {key: places.rewrite(key, value) for key, value in entry.env.items()}
    if has_files := bool(places.roots) or launch.target in STATE_FILES:
        if permissions.network and not permissions.filesystem:
            raise UsageError(
                "It has files, and could send them over the network that it is granted. To accept that, pass "
                f"--allow {name}=filesystem, or add 'filesystem' to its grants in Python."
            )
        check_size(places.roots.values())
        permissions = permissions.model_copy(update={"filesystem": True})
    if launch.dependencies or launch.npm_packages is not None or launch.kind == "node":
        options = replace(options, dependencies=())  # Its command says what it needs.
    options = replace(options, permissions=permissions, env=env)
    source, archive = pack_server(launch, options, cwd, reach.check)
    return ServerPlan(
        source.model_copy(update={"name": name}), archive, grants, places.roots if has_files else None
    )


def _warn_of_separate_copies(plans: list[ServerPlan]) -> None:
    """Such servers cannot share one copy, since each would see the paths that only the other names."""
    for first, second in combinations(plans, 2):
        pairs = product((first.roots or {}).values(), (second.roots or {}).values())
        common = (max(a, b) for a, b in pairs if a.is_relative_to(b) or b.is_relative_to(a))
        if first.roots != second.roots and (folder := next(filter(Path.is_dir, common), None)):
            log.warning(
                "%s and %s have separate copies of %s, so neither sees the other's changes. "
                "For one copy, name the same paths in both entries.",
                *(first.source.name, second.source.name, folder),
            )


def _grants_by_server(file: ConfigFile, allow: ServerGrants) -> dict[str, tuple[str, ...]]:
    if isinstance(allow, Mapping):
        given = [(name, grant) for name, grants in allow.items() for grant in parse_grants(grants)]
    elif isinstance(allow, str) or not isinstance(allow, Iterable):
        raise UsageError("allow maps each server to its grants, as in allow={'fetch': ['network']}.")
    else:
        given = [str(grant).rpartition("=")[::2] for grant in allow]
    by_server: dict[str, list[str]] = {name: [] for name in file.names}
    for name, grant in given:
        if not name and len(by_server) > 1:
            raise UsageError(
                f"Say which server {grant} is for, since a server gets all that it is granted: "
                f"allow={{{file.names[0]!r}: [{grant!r}]}}. The servers are: {', '.join(by_server)}."
            )
        by_server[file.check_name(name or file.names[0], by_server)].append(grant)
    return {name: parse_grants(grants) for name, grants in by_server.items()}
