"""What a tool asks for. Whether it gets it is decided in `grants`."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict

from toolcell_proto.message import Message


class Permissions(Message):
    """A request: each item also needs the caller's grant, within the operator's ceiling."""

    model_config = ConfigDict(extra="forbid")

    network: bool | Sequence[str] = False
    """True for any public host, or a list of `host[:port]`, where a host may start with `*.`."""
    filesystem: bool | Literal["read"] = False
    """Access to the job's workspace."""
    secrets: Sequence[str] = ()
    scopes: Sequence[str] = ()
    destructive: bool = False
    """Never rerun, and asks a person first unless a rule allows it."""
    require_approval: bool = False
    """Asks a person first, whatever the rules say."""

    @property
    def asks_by_default(self) -> bool:
        return self.destructive or self.require_approval
