"""Which of a command's toolsets each `--allow` is for."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from toolcell.cli.options import CODE, MCP_PREFIX
from toolcell_proto.errors import UsageError
from toolcell_proto.grants import parse_grants


def assign_grants(
    paths: Sequence[str], allow: Sequence[str], servers: Mapping[str, str] | None = None
) -> dict[str, list[str]]:
    """The grants of each toolset. `NAME=GRANT` is for one, and a bare grant for all.

    `servers` are those of files: for each, its `FILE:NAME`, which stands for a path, and its name.

    A Python tool gets only what it asks for, but an MCP server gets all that it is granted.
    So no grant is ever shared with a server. The code tools run whatever a model writes, so beside other
    toolsets the only bare grant that they get is `packages`.
    """
    names = {path: _short_name(path) for path in paths if allow} | dict(servers or {})
    grants: dict[str, list[str]] = {path: [] for path in (*paths, *names)}
    for option in allow:
        name, has_name, grant = option.rpartition("=")
        [parsed] = parse_grants([grant])
        if has_name:
            targets = _named(name, names)
            if len(targets) != 1:
                fault = f"{name!r} names {'more than one' if targets else 'none'} of these toolsets."
                raise UsageError(f"{fault} {_choices(grant, names)}")
        else:
            targets = list(grants)
            if len(targets) > 1 and (servers or any(path.startswith(MCP_PREFIX) for path in targets)):
                fault = f"Say which toolset {grant} is for, since an MCP server gets all that it is granted."
                raise UsageError(f"{fault} {_choices(grant, names)}")
            if len(targets) > 1 and CODE in targets and parsed != "packages":
                targets.remove(CODE)
        for path in targets:
            grants[path].append(grant)
    return grants


def _named(name: str, names: Mapping[str, str]) -> list[str]:
    return [name] if name in names else [path for path, short in names.items() if short == name]


def _short_name(path: str) -> str:
    if path.startswith(MCP_PREFIX):
        from toolcell.interop.mcp_command import parse_command

        return parse_command(path.removeprefix(MCP_PREFIX)).name
    return Path(path).name or path


def _choices(grant: str, names: Mapping[str, str]) -> str:
    choices = (short if _named(short, names) == [path] else path for path, short in names.items())
    flags = (f"\n  --allow {shlex.quote(f'{name}={grant}')}" for name in choices)
    return f"Write one or more of:{''.join(flags)}"
