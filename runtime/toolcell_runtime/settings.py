"""The operator's settings, from `TOOLCELL_*` variables or `toolcell.toml`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)
from pydantic_core import ErrorDetails, from_json

from toolcell_proto.errors import UsageError
from toolcell_proto.grants import parse_grants
from toolcell_proto.hosts import Host
from toolcell_proto.limits import MB
from toolcell_proto.permissions import check_secret_name
from toolcell_proto.sizes import parse_size
from toolcell_runtime.home import expand_home
from toolcell_runtime.prices import Price
from toolcell_runtime.trust import check_trusted

FOLDER_FILE = Path("toolcell.toml")
MAX_FILE_BYTES = 1 * MB

TokenScope = Literal["read", "submit", "approve"]
SCOPES: tuple[TokenScope, ...] = get_args(TokenScope)

_DEFAULT_GRANTS = ("network", "packages", "filesystem", "scope:*")
_PREFIX = "TOOLCELL_"
_FILE_VARIABLE = "TOOLCELL_CONFIG"
_NOT_SETTINGS = (_FILE_VARIABLE, "TOOLCELL_SECRET_", "TOOLCELL_COMPOSE_", "TOOLCELL_TEST_")
_SECRET_HOSTS = "TOOLCELL_SECRET_HOSTS"  # A setting, although it starts as a secret's variable does.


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
        defer_build=True,  # An embedded role is handed settings that have been checked.
    )


class Ceiling(_Section):
    """The most that a tenant's callers can grant, and that its tools can ask for."""

    allow: Annotated[CommaSeparated, AfterValidator(_check_grants)] = _DEFAULT_GRANTS
    """Secrets are not among these: only the default tenant has them unless the operator says so."""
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
    """These secrets enter no sandbox. The gate puts each into requests to its own hosts."""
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


_TABLES: dict[str, type[BaseModel]] = {"prices": Price, "named_tokens": NamedToken}


def load_settings() -> Settings:
    """Read TOOLCELL_CONFIG's file, or else ./toolcell.toml, which must be trusted. Variables win."""
    path, values = FOLDER_FILE, {}
    if named := os.environ.get(_FILE_VARIABLE):
        path = Path(named)
        values = parse_file(path, _read_file(path))
    elif os.path.lexists(path):
        content = read_folder_file()
        check_trusted(path, content)
        values = parse_file(path, content)
    origins: dict[tuple[str, ...], str] = {}
    for variable, text in sorted(os.environ.items()):  # So a whole table comes before its single entries.
        table, _, secret = variable.partition("__")
        if table == _SECRET_HOSTS and (text or secret):
            # The name keeps its case. An empty entry is an error, since without it a tool gets the value.
            keys: tuple[str, ...] = ("secret_hosts", secret) if secret else ("secret_hosts",)
            origins[keys] = variable
            _merge(values, keys, _decode(variable, keys, text))
        elif variable.startswith(_PREFIX) and not variable.startswith(_NOT_SETTINGS):
            keys = tuple(variable.removeprefix(_PREFIX).lower().split("__"))
            # An empty variable is an unset one, except that an empty `allow` or `models` allows nothing.
            if text or keys[-1] in ("allow", "models"):
                origins[keys] = variable
                _merge(values, keys, _decode(variable, keys, text))
    return validate_settings(values, path, origins)


def validate_settings(values: dict[str, Any], path: Path, origins: Mapping[tuple[str, ...], str]) -> Settings:
    """`origins` has the variable behind each value that did not come from the file."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise UsageError("\n".join(_describe(fault, origins, path) for fault in error.errors())) from None


def read_folder_file() -> bytes:
    if not FOLDER_FILE.is_file():  # A link to a pipe or a terminal would be waited on for ever.
        raise UsageError(f"{FOLDER_FILE.absolute()} is missing, or is not a regular file.")
    return _read_file(FOLDER_FILE)


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"The settings in {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // MB} MB, the limit for a file of settings.")
    return data


def parse_file(path: Path, content: bytes) -> dict[str, Any]:
    import tomllib  # Most commands run with no file.

    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def _decode(variable: str, keys: tuple[str, ...], text: str) -> object:
    """A variable can hold a whole table as JSON, which also allows keys that a variable's name cannot."""
    is_token = (keys[0] == "api_tokens" and keys[1:]) or (keys[0] == "named_tokens" and keys[2:])
    if is_token or not text.startswith("{"):
        return text
    try:
        return from_json(text)
    except ValueError as error:
        raise UsageError(f"{variable} is not valid JSON: {error}.") from None


def _merge(table: dict[str, Any], keys: tuple[str, ...], value: object) -> None:
    for key in keys[:-1]:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        table = table[key]
    table[keys[-1]] = value


def _describe(fault: ErrorDetails, origins: Mapping[tuple[str, ...], str], path: Path) -> str:
    """Name the setting as it was written, and never its value, which may be a secret."""
    keys = tuple(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"`{'.'.join(keys)}` is not set. Its variable is {_PREFIX}{'__'.join(keys).upper()}."
    variable = next(
        (name for given, name in reversed(list(origins.items())) if given[: len(keys)] == keys[: len(given)]),
        None,
    )
    whole = origins.get(keys)
    place = whole or f"`{'.'.join(keys)}` in {variable or path}"
    if fault["type"] != "extra_forbidden":
        return f"{place} is invalid. {fault['msg'].removeprefix('Value error, ').rstrip('.')}."
    from difflib import get_close_matches

    known = list((_TABLES.get(keys[0], Ceiling) if keys[1:] else Settings).model_fields)
    if close := get_close_matches(keys[-1], known, n=1):
        meant = _PREFIX + "__".join((*keys[:-1], *close)).upper() if whole else f"`{close[0]}`"
        return f"{place} is not a setting. Did you mean {meant}?"
    return f"{place} is not a setting. These are: {', '.join(known)}."
