"""What a tool asks for. Whether it gets it is decided in `grants`."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import ConfigDict, Field, field_validator

from toolcell_proto.hosts import Host
from toolcell_proto.message import Message

_MAX_ITEMS = 256


class Permissions(Message):
    """What a tool asks for. Each item also needs the caller's grant, within the operator's ceiling.

    Lists become sorted tuples, so that equal requests are equal and can key a pool.
    """

    model_config = ConfigDict(extra="forbid")

    network: bool | Sequence[str] = False
    """True for any public host, or a list of `host[:port]`, where a host may start with `*.`."""
    filesystem: bool | Literal["read"] = False
    """Access to the job's workspace."""
    # Left out of the JSON unless it is set, since a toolset's id is a hash of that JSON.
    packages: bool = Field(default=False, exclude_if=lambda value: not value)
    """Lets pip and uv install from the operator's package index."""
    secrets: Sequence[str] = ()
    scopes: Sequence[str] = ()
    destructive: bool = False
    """Never rerun, and asks a person first unless a rule allows it."""
    require_approval: bool = False
    """Asks a person first, whatever the rules say."""

    @property
    def asks_by_default(self) -> bool:
        return self.destructive or self.require_approval

    @field_validator("network", mode="before")
    @classmethod
    def _check_network(cls, value: object) -> object:
        if isinstance(value, bool):
            return value
        return _normalise(value, lambda host: str(Host.parse(host))) or False

    @field_validator("filesystem", mode="before")
    @classmethod
    def _check_filesystem(cls, value: object) -> object:
        if not isinstance(value, bool) and value != "read":
            raise ValueError('Give True to read and write the workspace, "read", or False')
        return value

    @field_validator("secrets", mode="before")
    @classmethod
    def _check_secrets(cls, value: object) -> object:
        return _normalise(value, check_secret_name)

    @field_validator("scopes", mode="before")
    @classmethod
    def _check_scopes(cls, value: object) -> object:
        return _normalise(value, check_scope_name)

    @field_validator("network", "secrets", "scopes")
    @classmethod
    def _freeze(cls, value: object) -> object:
        return tuple(value) if isinstance(value, list) else value  # What was read from JSON is a list again.


def check_secret_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_]{1,128}", name):
        raise ValueError("A secret's name has only letters, digits and underscores, as in API_KEY")
    return name


def check_scope_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:/@-]{1,128}", name):
        raise ValueError("A scope's name has only letters, digits and _.:/@-, as in orders:write")
    return name


def _normalise(items: object, check: Callable[[str], str]) -> tuple[str, ...]:
    if isinstance(items, str):
        raise ValueError(f"Give a list, even of one: [{items[:300]!r}]")
    if not isinstance(items, list | tuple | set | frozenset) or not all(isinstance(i, str) for i in items):
        raise ValueError("Give a list of strings")
    if len(items) > _MAX_ITEMS:
        raise ValueError(f"Give at most {_MAX_ITEMS}")
    return tuple(sorted({check(item) for item in items}))
