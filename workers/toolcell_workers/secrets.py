"""The operator's secrets: read for one call, and taken out of whatever that call sends back.

A secret that is bound to hosts stays in the worker, and the call gets a placeholder.
"""

import logging
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel

from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UsageError
from toolcell_proto.grants import missing_grants
from toolcell_proto.hosts import Host
from toolcell_proto.permissions import Permissions
from toolcell_runtime.settings import Settings
from toolcell_workers.spellings import MIN_STRONG_LENGTH, Spelling, spellings_of
from toolcell_workers.unparsed import UnparsedJson

logger = logging.getLogger(__name__)

_PREFIX = "TOOLCELL_SECRET_"
MARK = "[redacted]"
CONTEXT_LENGTH = 16  # How much of what came before a match a stream lets it see.
MIN_LENGTH_IN_BINARY = 4  # Anything shorter turns up there by chance.

_OWN_FIELDS = {"kind", "trace_id", "id", "parent_id", "start_ns", "end_ns"}
"""Fields that hold no text of a tool's, and that a short secret must not spoil."""

Value = TypeVar("Value")


class Redactor:
    def __init__(self, spellings: Iterable[Spelling]) -> None:
        self._patterns: dict[str, str] = {}
        # The longest text matches first. Of two patterns for one text, the shorter asks less of its context.
        for text, pattern, _ in sorted(spellings, key=lambda each: (-len(each.text), len(each.pattern))):
            self._patterns.setdefault(text, pattern)
        self._sorted = sorted(f"{text}." for text in self._patterns)  # A digit may yet follow the point.
        self._longest = max(map(len, self._sorted), default=0)

    def find(self, text: str, start: int = 0) -> Iterator[re.Match[str]]:
        # Searching for each is many times faster than one pattern, and most texts hold none.
        if found := [pattern for spelling, pattern in self._patterns.items() if spelling in text]:
            matches = re.compile("|".join([*found, re.escape(MARK)])).finditer(text, start)
            yield from (match for match in matches if match[0] != MARK)  # So that twice is the same as once.

    def unfinished_from(self, text: str) -> int:
        """Where the ending starts that more text could make into a match, or keep from being one."""
        for position in range(max(0, len(text) - self._longest), len(text)):
            index = bisect_left(self._sorted, ending := text[position:])
            if index < len(self._sorted) and self._sorted[index].startswith(ending):
                return position
        return len(text)

    def redact(self, value: Value) -> Value:
        """A copy of text, JSON data or a message, with every match replaced."""
        return self._redact(value) if self._patterns else value

    def _redact(self, value: Any) -> Any:
        if type(value) is str:
            return RedactedStream(self).add(value, final=True)
        if type(value) in (int, float):
            return MARK if str(value) in self._patterns else value
        if isinstance(value, bytes):
            return os.fsencode(self._redact(os.fsdecode(value)))
        if isinstance(value, UnparsedJson):
            return value.replace_scalars(
                lambda text: any(each in text for each in self._patterns), self._redact
            )
        if isinstance(value, list | tuple):
            return type(value)(map(self._redact, value))
        if isinstance(value, dict):
            return {self._redact(key): self._redact(item) for key, item in value.items()}
        if isinstance(value, BaseModel):
            free = {name: self._redact(item) for name, item in value if name not in _OWN_FIELDS}
            return value.model_copy(update=free)
        return value


class RedactedStream:
    """Redacts text alike however it is cut into pieces. `replace` says what becomes of each match."""

    def __init__(self, redactor: Redactor, replace: Callable[[re.Match[str]], str] = lambda _: MARK) -> None:
        self.unfinished = ""
        self._context = ""
        self._redactor = redactor
        self._replace = replace

    def add(self, text: str, final: bool = False) -> str:
        text, start, pieces = self._context + self.unfinished + text, len(self._context), []
        settled = len(text) if final else self._redactor.unfinished_from(text)
        for match in self._redactor.find(text, start):
            if match.start() >= settled:
                break
            pieces += [text[start : match.start()], self._replace(match)]
            start = match.end()
        end = max(start, settled)
        self._context, self.unfinished = text[max(0, end - CONTEXT_LENGTH) : end], text[end:]
        return "".join(pieces) + text[start:end]


@dataclass(frozen=True)
class BoundSecret:
    name: str
    hosts: tuple[Host, ...]
    value: bytes = field(repr=False)

    @property
    def placeholder(self) -> bytes:
        return placeholder_for(self.name).encode()

    def is_for(self, host: Host) -> bool:
        return any(bound.covers(host) for bound in self.hosts)


def placeholder_for(name: str) -> str:
    """The same on every worker, so that a session may keep it in a variable. No client needs to escape it."""
    return f"toolcell-{name}-placeholder"


def held_secrets(settings: Settings) -> dict[str, dict[str, tuple[str, ...]]]:
    """By tenant, the secrets that this worker has and would give, each with the hosts that it is bound to."""
    return {
        tenant: {
            name: settings.secret_hosts.get(name, ())
            for name in _held_names()
            if not missing_grants(
                Permissions.model_construct(secrets=[name]), settings.ceiling_for(tenant).allow
            )
        }
        for tenant in ("default", *settings.tenants)
    }


def check_bindings(settings: Settings) -> None:
    """A slip in a binding's name would leave its secret unbound, and so hand the value to tools."""
    unbound = {name.upper(): name for name in _held_names() if name not in settings.secret_hosts}
    slips = [name for name in settings.secret_hosts if not _read(name)]
    for name in (*slips, *(name.removeprefix("HOSTS_") for name in unbound if name.startswith("HOSTS_"))):
        if meant := unbound.get(name.upper()):
            raise UsageError(
                f"The secret {meant} is not bound, because its binding is misspelt. Write it in the same "
                f"case, as {_PREFIX}HOSTS__{meant} with two underscores, or as {meant} in [secret_hosts]."
            )
    for name in slips:
        logger.warning("`secret_hosts` binds %s, but this worker has no %s%s.", name, _PREFIX, name)


def _held_names() -> list[str]:
    names = [variable.removeprefix(_PREFIX) for variable in os.environ if variable.startswith(_PREFIX)]
    return [name for name in names if _read(name).strip()]


def _read(name: str) -> str:
    is_setting = name.partition("__")[0] == "HOSTS"
    return "" if is_setting else os.environ.get(_PREFIX + name, "")


def _bind(name: str, value: str, hosts: Sequence[str]) -> BoundSecret:
    if len(value := value.strip()) < MIN_STRONG_LENGTH:
        raise UsageError(
            f"The secret {name} has under {MIN_STRONG_LENGTH} characters, too few for the gate to tell it "
            "from other text in replies. The operator can choose a longer one, or leave it unbound."
        )
    return BoundSecret(name, tuple(map(Host.parse, hosts)), os.fsencode(value))


class Secrets:
    def __init__(self, names: Sequence[str], secret_hosts: Mapping[str, Sequence[str]] = {}) -> None:
        self.values = {name: _read(name) for name in names}
        """Those that enter the sandbox."""
        if missing := [name for name, value in self.values.items() if not value.strip()]:
            raise UsageError(
                f"The tool needs the secret {missing[0]}, which the worker does not have. "
                f"Set {_PREFIX}{missing[0]} in the worker's environment."
            )
        # These are not redacted: no tool has them, and redaction would tell a tool that a guess was right.
        self.bound = tuple(
            _bind(name, self.values.pop(name), secret_hosts[name]) for name in names if name in secret_hosts
        )
        self.for_tool = self.values | {secret.name: placeholder_for(secret.name) for secret in self.bound}
        self.in_data, self.in_diagnostics = _redactors(*self.values.values())

    def redact_result(self, result: CallResult) -> CallResult:
        """`files` is left alone: its names were redacted when the files were saved."""
        if not self.values:
            return result
        error, stdout, stderr, notices = self.in_diagnostics.redact(
            (result.error, result.stdout, result.stderr, result.notices)
        )
        output, message = returned = self.in_data.redact((result.output, result.message))
        if returned != (result.output, result.message):
            notices += (f"Secrets in the returned value were replaced by {MARK}.",)
        images = tuple(image for image in result.images if not self._is_in_binary(image.data))
        if images != result.images:
            notices += ("Images that held secrets were left out.",)
        diagnostics = {"error": error, "stdout": stdout, "stderr": stderr, "notices": notices}
        return result.model_copy(
            update=diagnostics | {"output": output, "message": message, "images": images}
        )

    def _is_in_binary(self, data: bytes) -> bool:
        return any(len(match[0]) >= MIN_LENGTH_IN_BINARY for match in self.in_data.find(os.fsdecode(data)))


@lru_cache(maxsize=256)
def _redactors(*values: str) -> tuple[Redactor, Redactor]:
    """One for files and returned values, and one for errors, prints, notices and spans."""
    spellings = {spelling for value in values for spelling in spellings_of(value)}
    return Redactor(spelling for spelling in spellings if spelling.in_data), Redactor(spellings)
