"""What an agent file asks for beyond its own folder and an empty sandbox, and the user's consent to that.

The file may have come with a clone. Consent is kept for the list of what it asks, so that editing a prompt
needs none, and a new grant does.
"""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from toolcell.cli import console
from toolcell.cli.agent_file.reading import AgentFile
from toolcell.cli.agent_file.tables import ServerFile
from toolcell.interop.mcp_paths import Reach
from toolcell_proto.errors import UsageError
from toolcell_runtime.trust import check_trusted, record_trust


def asked_by(file: AgentFile) -> list[str]:
    """A sentence for each thing that the file, or one of its sub-agents, asks for."""
    reach = Reach(file.path.parent.resolve(), ())
    lines = (
        line if each is file else f"In the sub-agent {each.table.name!r}: {line}"
        for each in file.walk()
        for line in _asked_by_one(each, reach, is_top=each is file)
    )
    return list(dict.fromkeys(lines))


def require_consent(file: AgentFile, *, is_given: bool) -> None:
    """Show what the file asks for. Unless the user has agreed to that, ask, or with no terminal refuse."""
    if not (asked := asked_by(file)):
        return
    if is_given or _is_trusted(file, asked):
        _show(asked, dim=True)
    elif sys.stdin.isatty():
        trust_agent(file)
    else:
        _show(asked)
        raise UsageError(
            f"{file.path} asks for what is listed above, and you have not agreed to that. Run "
            f"`toolcell trust --agent {shlex.quote(str(file.path))} --yes`, or pass --trust-agent this time."
        )


def trust_agent(file: AgentFile, *, yes: bool = False) -> list[str]:
    """Show what the file asks for, and record the user's consent. Returns what was shown."""
    asked = asked_by(file)
    _show(asked)
    if asked:
        console.confirm(f"Trust {str(file.path)!r} with this?", yes=yes)
    record_trust(file.path, _as_bytes(asked))
    return asked


def _is_trusted(file: AgentFile, asked: list[str]) -> bool:
    try:
        check_trusted(file.path, _as_bytes(asked))
    except UsageError:
        return False
    return True


def _as_bytes(asked: list[str]) -> bytes:
    return console.as_json(asked, ascii_only=True).encode()


def _show(asked: list[str], *, dim: bool = False) -> None:
    for line in asked:
        console.note(line, color=None if dim else "yellow", dim=dim)


def _asked_by_one(file: AgentFile, reach: Reach, *, is_top: bool) -> Iterator[str]:
    """Names are quoted, so that none can pass for a line of its own."""
    table = file.table
    paths = [None if is_top or file.keys else file.path, table.instructions_file, table.output_schema_file]
    for tools in table.all_tools:
        paths.append(tools.path)
        name = repr(str(tools.path.resolve()))
        if isinstance(tools, ServerFile):
            yield from (f"The servers of {name} get a copy of {str(p.resolve())!r}." for p in tools.share)
            for server, grants in tools.allow.items():
                yield from _granted(f"The server {server!r} of {name}", grants)
        else:
            yield from _granted(name, tools.allow)
    if table.code_tools:
        yield from _granted("The model's code", table.code_tools.allow)
    for hosted in table.hosted_tools:
        yield f"The model can use its provider's {hosted}, outside any sandbox."
    for pattern, rule in table.approval.items():
        if rule == "allow":
            yield f"Tools that match {pattern!r} run without asking you, even destructive ones."
    for path in map(Path.resolve, filter(None, paths)):
        try:
            reach.check(path)
        except UsageError:
            yield f"It reads {str(path)!r}, which is outside its own project, or likely a credential."


def _granted(subject: str, grants: list[str]) -> Iterator[str]:
    if grants:
        yield f"{subject} is granted {', '.join(map(repr, grants))}."
