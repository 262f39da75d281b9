"""Which of a command's toolsets each `--allow` is for."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from toolcell.cli.options import CODE, MCP_PREFIX
from toolcell_proto.errors import UsageError
from toolcell_proto.grants import parse_grants


def assign_grants(paths: Sequence[str], allow: Sequence[str]) -> dict[str, list[str]]:
    """The grants of each `--tools`. `NAME=GRANT` is for one toolset, and a bare grant for all.

    A Python tool gets only what it asks for, but an MCP server gets all that it is granted.
    So no grant is ever shared with a server. The code tools run whatever a model writes, so beside other
    toolsets the only bare grant that they get is `packages`.
    """
    grants: dict[str, list[str]] = {path: [] for path in paths}
    for option in allow:
        name, has_name, grant = option.rpartition("=")
        [parsed] = parse_grants([grant])
        if has_name:
            targets = _named(name, paths)
            if len(targets) != 1:
                fault = f"{name!r} names {'more than one' if targets else 'none'} of these toolsets."
                raise UsageError(f"{fault} {_choices(grant, paths)}")
        else:
            targets = list(grants)
            if len(targets) > 1 and any(path.startswith(MCP_PREFIX) for path in targets):
                fault = f"Say which toolset {grant} is for, since an MCP server gets all that it is granted."
                raise UsageError(f"{fault} {_choices(grant, paths)}")
            if len(targets) > 1 and CODE in targets and parsed != "packages":
                targets.remove(CODE)
        for path in targets:
            grants[path].append(grant)
    return grants


def _named(name: str, paths: Sequence[str]) -> list[str]:
    return [name] if name in paths else [path for path in set(paths) if _short_name(path) == name]


def _short_name(path: str) -> str:
    if path.startswith(MCP_PREFIX):
        from toolcell.interop.mcp_source import server_name

        return server_name(path.removeprefix(MCP_PREFIX))
    return Path(path).name or path


def _choices(grant: str, paths: Sequence[str]) -> str:
    names = (_short_name(path) if _named(_short_name(path), paths) == [path] else path for path in paths)
    flags = (f"\n  --allow {shlex.quote(f'{name}={grant}')}" for name in names)
    return f"Write one or more of:{''.join(flags)}"
