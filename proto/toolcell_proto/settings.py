"""The operator's settings, from `TOOLCELL_*` variables or `toolcell.toml`."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from toolcell_proto.limits import MB


def _split_commas(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


CommaSeparated = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]


class Ceiling(BaseModel):
    """The most that a tenant's callers can grant, and that its tools can ask for."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    allow: CommaSeparated = ("network", "filesystem", "scope:*")
    """Secrets are not among these: only the default tenant has them unless the operator says so."""
    timeout_seconds: float = 3600
    memory: ByteSize = ByteSize(4096 * MB)
    disk: ByteSize = ByteSize(4096 * MB)
    retries: int = 10


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TOOLCELL_", env_nested_delimiter="__", frozen=True)

    redis_url: SecretStr | None = None
    home: Path = Field(default_factory=lambda: Path.home() / ".toolcell")
    store: str | None = None
    tenant: str = "default"
    model: str | None = None

    lease_seconds: float = Field(default=10, ge=1)
    max_lost_workers: int = Field(default=5, ge=1)
    drain_seconds: float = Field(default=30, ge=0)
    retention_seconds: int = Field(default=7 * 24 * 3600, ge=1)
    rate_limits: dict[str, float] = Field(default_factory=dict)
    """Requests a minute, by model name or pattern."""

    base_image: str | None = None
    images: CommaSeparated = ()
    """Patterns of the images that a toolset may name."""
    runtime: str | None = None
    cpus: float = Field(default=1, gt=0)
    load_seconds: float = Field(default=60, gt=0)
    pool_memory: ByteSize = ByteSize(2048 * MB)
    idle_seconds: float = Field(default=600, gt=0)
    private_hosts: CommaSeparated = ()
    ceiling: Ceiling = Ceiling()
    tenants: dict[str, Ceiling] = Field(default_factory=dict)

    api_tokens: dict[str, SecretStr] = Field(default_factory=dict)
    """The HTTP API's token for each tenant."""
    jaeger_url: str | None = None

    @property
    def store_url(self) -> str:
        return self.store or str(self.home / "store")

    def folder(self, name: str) -> Path:
        """A folder in `home` that no other user can enter, made if it is not there."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.home / name
        path.mkdir(mode=0o700, exist_ok=True)
        return path


def load_settings() -> Settings:
    return Settings()
