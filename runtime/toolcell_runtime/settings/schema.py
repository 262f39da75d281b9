"""Every setting, with its default and its checks."""

import os
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
)

from toolcell_proto.errors import UsageError
from toolcell_proto.grants import parse_grants
from toolcell_proto.hosts import Host
from toolcell_proto.limits import MB
from toolcell_proto.permissions import check_secret_name
from toolcell_proto.sizes import parse_size
from toolcell_runtime.home import expand_home
from toolcell_runtime.prices import Price

TokenScope = Literal["read", "submit", "approve"]
SCOPES: tuple[TokenScope, ...] = get_args(TokenScope)

_DEFAULT_GRANTS = ("network", "packages", "filesystem", "scope:*")


def _split_commas(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _read_size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def _check_hosts(hosts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(str(Host.parse(host)) for host in hosts)


def _check_bound_hosts(hosts: tuple[str, ...]) -> tuple[str, ...]:
    if not hosts:
        raise ValueError("Name a host, such as api.example.com. To let tools see the value, remove the entry")
    return _check_hosts(hosts)


def _check_grants(grants: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return parse_grants(grants)
    except UsageError as error:
        raise ValueError(str(error)) from None


def _check_engine_memory(size_bytes: int) -> int:
    if size_bytes < 1024 * MB:
        raise ValueError('An engine needs at least 1 GB. Give a size such as "8GB"')
    return size_bytes


def _check_token_name(name: str) -> str:
    if not (0 < len(name) <= 100 and name.isprintable()):
        raise ValueError("A token's name is 1 to 100 printable characters")
    return name


def _check_scopes(scopes: tuple[TokenScope, ...]) -> tuple[TokenScope, ...]:
    if not scopes:
        raise ValueError(f"Give at least one of {', '.join(SCOPES)}")
    return scopes


def _absolute(path: Path) -> Path:
    return expand_home(path).absolute()


CommaSeparated = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Size = Annotated[ByteSize, Field(ge=0), BeforeValidator(_read_size)]


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,  # An embedded role gets settings that are already checked, and never validates.
    )


class Ceiling(_Section):
    """The most that a tenant's callers can grant, and that its tools can ask for."""

    allow: Annotated[CommaSeparated, AfterValidator(_check_grants)] = _DEFAULT_GRANTS
    """The default has no secrets. `ceiling_for` adds them, for the default tenant alone."""
    timeout_seconds: float = Field(default=3600, gt=0)
    memory: Size = ByteSize(4096 * MB)
    disk: Size = ByteSize(4096 * MB)
    retries: int = Field(default=10, ge=0)
    sessions: int = Field(default=1000, ge=0)
    """How many may be open at once, awake or not."""
    session_seconds: float = Field(default=24 * 3600, gt=0, le=10**10)
    """A session's life, from its first call."""
    session_size: Size = ByteSize(4096 * MB)
    """The most that is saved of one session: its variables and /tmp together."""
    jobs: int | None = Field(default=None, ge=1, le=10**9)
    """How many may be unfinished at once."""
    calls: int | None = Field(default=None, ge=1, le=10**9)
    """How many may be running, or waiting for a slot, at once."""
    held: Size | None = None
    """The bytes of its jobs, results, toolsets and files, in Redis and the store together."""
    daily_tokens: int | None = Field(default=None, ge=0, le=10**13)
    models: CommaSeparated = ("*",)
    """Patterns of the models that its agents may name."""


class NamedToken(_Section):
    token: SecretStr
    scopes: Annotated[tuple[TokenScope, ...], BeforeValidator(_split_commas), AfterValidator(_check_scopes)]
    tenant: str | None = None
    """Unset, it is the server's own."""


class Settings(_Section):
    """Constructing this reads nothing: `load_settings` does."""

    redis_url: SecretStr | None = None
    home: Annotated[Path, AfterValidator(_absolute)] = Field(
        default_factory=lambda: Path.home() / ".toolcell"
    )
    store: str | None = None
    tenant: str = "default"
    model: str | None = None

    lease_seconds: float = Field(default=10, ge=1, le=3600)
    max_lost_workers: int = Field(default=5, ge=1)
    drain_seconds: float = Field(default=30, ge=0)
    retention_seconds: int = Field(default=7 * 24 * 3600, ge=1, le=10**10)  # Redis refuses huge expiries.
    rate_limits: dict[str, Annotated[float, Field(ge=0.001)]] = Field(default_factory=dict)
    """Requests a minute, by model name or pattern."""
    prices: dict[str, Price] = Field(default_factory=dict)
    """By model name or pattern. These come before the price library's."""

    base_image: str | None = None
    images: CommaSeparated = ()
    """Patterns of the images that a toolset may name."""
    runtime: str | None = None
    cpus: float = Field(default=1, gt=0)
    """For each sandbox."""
    load_seconds: float = Field(default=60, gt=0)
    """How long a toolset may take to import."""
    engine_memory: Annotated[Size, AfterValidator(_check_engine_memory)] | None = None
    """What a worker's engine may use, itself and the worker included. Unset, it is all of its machine's."""
    pool_memory: Size | None = None
    """What a worker's idle sandboxes may hold between them. Unset, it follows the engine's memory."""
    idle_seconds: float = Field(default=600, gt=0)
    session_idle_seconds: float = Field(default=60, ge=0)
    """An idle session gives up its sandbox after this, or after `idle_seconds` if it would lose anything."""
    private_hosts: Annotated[CommaSeparated, AfterValidator(_check_hosts)] = ()
    secret_hosts: dict[
        Annotated[str, AfterValidator(check_secret_name)],
        Annotated[CommaSeparated, AfterValidator(_check_bound_hosts)],
    ] = Field(default_factory=dict)
    """By secret. Such a secret enters no sandbox: the gate puts it into requests to these hosts."""
    trust_proxy: bool = False
    """The upstream proxy resolves names and refuses private addresses itself."""
    ceiling: Ceiling = Field(default_factory=Ceiling)
    tenants: dict[str, Ceiling] = Field(default_factory=dict)

    api_tokens: dict[str, SecretStr] = Field(default_factory=dict)
    """The HTTP API's token for each tenant, which has every scope."""
    named_tokens: dict[Annotated[str, AfterValidator(_check_token_name)], NamedToken] = Field(
        default_factory=dict
    )
    jaeger_url: str | None = None

    redis_image: str = "redis:8-alpine"
    """For the embedded stack, where no Redis is on the path."""
    jaeger_image: str = "jaegertracing/jaeger:2.23.0"
    """For `toolcell up`, if the engine has it."""

    @property
    def store_url(self) -> str:
        return self.store or str(self.home / "store")

    def ceiling_for(self, tenant: str) -> Ceiling:
        """The general ceiling, with whatever the tenant's own entry sets.

        Secrets are the operator's, so no tenant but the default one inherits them.
        """
        general, own = self.ceiling, self.tenants.get(tenant)
        allow = general.allow
        if tenant != "default":
            allow = tuple(grant for grant in allow if not grant.startswith("secret:"))
        elif "allow" not in general.model_fields_set:
            allow = (*allow, "secret:*")
        changes = {field: getattr(own, field) for field in own.model_fields_set} if own else {}
        return general.model_copy(update={"allow": allow} | changes)

    def folder(self, name: str) -> Path:
        """A folder in `home` that no other user can enter, made if it is not there."""
        path = self.home / name
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.mkdir(mode=0o700, exist_ok=True)
            if not os.access(path, os.W_OK | os.X_OK):  # As after a run with sudo.
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            raise UsageError(
                f"{path} cannot be used ({error.strerror}). Set TOOLCELL_HOME to a folder that you can write."
            ) from None
        return path
