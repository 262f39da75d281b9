"""Reads the file in which MCP clients list their servers.

The file may have come with a cloned folder, so it has no power of its own: it reads nothing of the caller's
environment, and grants nothing. No message here repeats a value, which may be a key.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from toolcell.interop.mcp_command import split_command
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.credential_values import credential_name
from toolcell_runtime.home import expand_home

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 16 * MB
_MAX_SERVERS = 64
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_REFERENCE = re.compile(r"\$\{(?:env:|input:)?([\w./-]+)(?::-([^}]*))?\}")
# These describe the caller's machine, and would break a sandbox.
_OF_THE_MACHINE = re.compile(
    r"(NODE_|PYTHON)?PATH|HOME|USERPROFILE|(LOCAL)?APPDATA|SYSTEMROOT|TMPDIR|TE?MP|VIRTUAL_ENV|"
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|NODE_EXTRA_CA_CERTS",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Entry:
    """A server as its file gives it. A `${NAME}` that is left stands for a secret that it is granted."""

    command: list[str]
    env: dict[str, str]
    cwd: str


class ConfigFile:
    def __init__(self, path: str | os.PathLike[str], only: Iterable[str] | None = None) -> None:
        self.path = path = expand_home(path)
        self._listed = listed = _read_servers(path)
        if only is None:
            only = (name for name, entry in listed.items() if not _is_disabled(entry))
        self._servers = {
            self.check_name(name, listed): listed[name]
            for name in ([only] if isinstance(only, str) else only)
        }
        if not 0 < len(self._servers) <= _MAX_SERVERS:
            raise UsageError(
                f"{path} has {len(self._servers)} servers to load. Choose 1 to {_MAX_SERVERS}, with "
                '"disabled" in the file or --server NAME.'
            )
        self.names = list(self._servers)
        folder = path.absolute().parent.resolve()
        folder = folder.parent if folder.name in (".vscode", ".cursor") else folder
        self.folder = Path.cwd() if folder == Path.home().resolve() else folder
        """The project that the file belongs to. For a file in the home folder, the working directory."""

    def check_name(self, name: str, names: Iterable[str]) -> str:
        if name not in names:
            raise UsageError(f"{self.path} has no server {name!r}. It has: {', '.join(names)}.")
        return name

    def mentions(self, variable: str) -> bool:
        """Whether any entry sets it or refers to it, even that of a server which is not loaded."""
        text = json.dumps(self._listed)
        references = (
            name for found in _REFERENCE.finditer(text) for name in (found[1], _as_variable(found[1]))
        )
        return variable in references or (
            f'"{variable}":' in text and not _OF_THE_MACHINE.fullmatch(variable)
        )

    def entry(self, name: str, secrets: Sequence[str], env: Mapping[str, str]) -> Entry:
        """`env` is the caller's. It fills each `${NAME}`, and takes the place of the file's own values."""
        if not name.isprintable():
            raise UsageError("Its name holds a character that cannot be shown. Rename it.")
        fields = self._servers[name]
        words, variables = _read_fields(fields)
        if fields.get("envFile"):
            log.warning("%s: its envFile is not read. Pass --env NAME=VALUE, or grant a secret.", name)
        known = {
            **dict.fromkeys(("workspaceFolder", "CLAUDE_PROJECT_DIR", "PWD"), str(self.folder)),
            **dict.fromkeys(("userHome", "HOME"), "~"),
            **dict.fromkeys(("pathSeparator", "/"), "/"),
            "workspaceFolderBasename": self.folder.name,
            **env,
            **{secret: f"${{{secret}}}" for secret in secrets},
        }

        def expand(text: str) -> str:
            return _REFERENCE.sub(lambda found: _value_of(found, known, name), text)

        kept = [key for key in variables if key not in secrets and not _OF_THE_MACHINE.fullmatch(key)]
        _refuse_credentials(name, words, {key: variables[key] for key in kept if key not in env})
        own = {key: env[key] if key in env else expand(variables[key]) for key in kept}
        return Entry([expand(word) for word in words], own, expand(str(fields.get("cwd") or ".")))


def _read_servers(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise UsageError(f"{path} is over {_MAX_FILE_BYTES // MB} MB, so it is not a list of servers.")
        for pattern in (_COMMENT, _LAST_COMMA):  # Blanked, so that an error has the right line and column.
            text = pattern.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
        content = json.loads(text)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON. {error}.") from None
    match content:
        case {"mcpServers": dict(servers)} | {"servers": dict(servers)} | {"mcp": {"servers": dict(servers)}}:
            return servers
    raise UsageError(
        f"{path} lists no MCP servers. It should read like "
        '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}.'
    )


def _is_disabled(entry: Any) -> bool:
    return isinstance(entry, dict) and (
        entry.get("disabled") in (True, "true") or entry.get("enabled") is False
    )


def _read_fields(fields: Any) -> tuple[list[str], dict[str, str]]:
    """An entry's command with its arguments, and its variables."""
    fields = fields if isinstance(fields, dict) else {}
    command, arguments, env = fields.get("command"), fields.get("args") or [], fields.get("env") or {}
    if not command and fields.keys() & {"url", "serverUrl", "httpUrl"}:
        raise UsageError("It runs on another machine, at a URL, so toolcell cannot put it in a sandbox.")
    is_shaped = isinstance(command, str) and isinstance(arguments, list) and isinstance(env, dict)
    if not is_shaped or any(isinstance(value, list | dict) for value in (*arguments, *env.values())):
        raise UsageError('It needs a "command" that is text. "args" is a list of texts, and "env" a mapping.')
    # Some clients take a whole command line there. A path that has a space in it is left whole.
    line = str(command).strip()
    words = split_command(line if re.match(r"[\w.-]+ ", line) else [line])
    variables = {key: _as_text(value) for key, value in env.items() if value is not None}
    return [*words, *map(_as_text, arguments)], variables


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _value_of(reference: re.Match[str], known: Mapping[str, str], server: str) -> str:
    name, default = reference.groups()
    variable = _as_variable(name)
    if (value := known.get(name, known.get(variable, default))) is None:
        raise UsageError(
            f"It uses ${{{name}}}, and a file cannot read your environment. Give the value with "
            f"--env {variable}=VALUE, or env= in Python. "
            f"If it is a secret, {_how_to_grant(server, variable)}."
        )
    return str(value)


def _as_variable(name: str) -> str:
    """VS Code's inputs have names such as api-key."""
    return re.sub("[.-]", "_", name).upper() if re.search("[.-]", name) else name


def _refuse_credentials(server: str, words: Sequence[str], variables: Mapping[str, str]) -> None:
    """A command and its variables are stored with every call, and nothing takes them out of results."""
    for name, value in variables.items():
        if credential_name(name, value):
            raise UsageError(
                f"Its {name} looks like a credential, which would be stored in the clear. Make it a secret: "
                f"{_how_to_grant(server, name)}. The file's value is then ignored. "
                f"If it is no secret, pass --env {name}=VALUE, or env= in Python."
            )
    for position, (before, word) in enumerate(pairwise(words), 1):
        follows_option = re.fullmatch(r"-[\w-]+", before) and not word.startswith("-")
        if found := credential_name(before if follows_option else "", word):
            raise UsageError(
                f"Its argument {position} looks like a credential, which would be stored in the clear. Write "
                f"${{{found}}} in its place. Then {_how_to_grant(server, found)}. "
                f"If it is no secret, give it with --env {found}=VALUE instead."
            )


def _how_to_grant(server: str, name: str) -> str:
    return (
        f"set TOOLCELL_SECRET_{name} where the worker runs, and pass --allow {server}=secret:{name}, "
        f"or allow={{{server!r}: ['secret:{name}']}} in Python"
    )
