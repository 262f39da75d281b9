"""The operator's secrets: read for one call, and taken out of whatever that call sends back.

A secret that is bound to hosts stays in the worker, and the call gets a placeholder.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UsageError
from toolcell_proto.grants import missing_grants
from toolcell_proto.hosts import Host
from toolcell_proto.permissions import Permissions
from toolcell_runtime.settings import Settings
from toolcell_workers.redactor import MARK, MIN_LENGTH_IN_BINARY, Redactor
from toolcell_workers.spellings import MIN_STRONG_LENGTH, spellings_of

logger = logging.getLogger(__name__)

_PREFIX = "TOOLCELL_SECRET_"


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
    """A misspelt binding would leave its secret unbound, and so hand the value to tools."""
    unbound = {name.upper(): name for name in _held_names() if name not in settings.secret_hosts}
    unknown = [name for name in settings.secret_hosts if not _read(name)]
    for name in (*unknown, *(name.removeprefix("HOSTS_") for name in unbound if name.startswith("HOSTS_"))):
        if meant := unbound.get(name.upper()):
            raise UsageError(
                f"The secret {meant} is not bound, because its binding is misspelt. Write it in the same "
                f"case, as {_PREFIX}HOSTS__{meant} with two underscores, or as {meant} in [secret_hosts]."
            )
    for name in unknown:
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
                f"Set {_PREFIX}{missing[0]} in the worker's environment, and restart the worker. "
                "If `toolcell up` started it, run `toolcell down`, then `toolcell up`."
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
