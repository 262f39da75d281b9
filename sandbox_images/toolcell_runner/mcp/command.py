"""The parts of a server's command that can be settled only in its sandbox."""

import json
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from toolcell_proto.tools import NPM_PROGRAM
from toolcell_proto.wire.layout import NODE_MODULES, PACKAGES
from toolcell_runner.mcp.connection import ServerError

_FETCH_FLAG = "--allow-private-ips"


def prepare_command(command: Sequence[str]) -> list[str]:
    program, *words = command
    if program == NPM_PROGRAM:
        program = npm_program(Path(NODE_MODULES, words.pop(0)))
    elif program == "python" and not shutil.which(program):
        program = sys.executable  # An image need only have python3.
    if {"mcp-server-fetch", "mcp_server_fetch"} & set(command[:4]) and _fetch_checks_addresses():
        words.append(_FETCH_FLAG)
    return [program, *words]


def fill_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """Put each granted secret in place of its `${NAME}`."""
    return re.sub(r"\$\{(\w+)\}", lambda found: secrets.get(found[1], found[0]), text)


def npm_program(package: Path) -> str:
    """The one that npx would choose: the only program, or else the one named after the package."""
    programs = json.loads((package / "package.json").read_bytes()).get("bin") or {}
    if isinstance(programs, str):
        programs = {package.name: programs}
    files = set(programs.values())
    if not (file := files.pop() if len(files) == 1 else programs.get(package.name)):
        raise ServerError(
            f"The npm package {package.name} has no program of its own name. Choose one with "
            f"`npx -p PACKAGE PROGRAM`. It has: {', '.join(programs) or 'none'}."
        )
    return str(package / file)


def _fetch_checks_addresses() -> bool:
    """Newer versions of mcp-server-fetch refuse a name that resolves to loopback, as every name here does.

    Its check can be turned off safely, since the gate makes the same one on the real address.
    """
    source = Path(PACKAGES, "mcp_server_fetch", "__init__.py")
    return source.is_file() and _FETCH_FLAG.encode() in source.read_bytes()
