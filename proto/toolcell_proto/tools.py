"""Toolsets: where their code comes from, and what a sandbox found in it."""

import hashlib
import re
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from toolcell_proto.limits import MB
from toolcell_proto.message import Message
from toolcell_proto.permissions import Permissions
from toolcell_proto.wire.messages import Lifetime

Isolation = Literal["process", "container"]

APPROVAL_SECONDS = 600

NPM_PROGRAM = "npm:"
"""As the first word of a server's command, it stands for the program of the npm package that comes next."""


class ToolSpec(Message):
    """What a tool declares about itself. It comes out of a sandbox, so it is untrusted."""

    name: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:/-]{0,127}$")
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """The JSON Schema that the model sees."""
    permissions: Permissions = Field(default_factory=Permissions)
    timeout_seconds: float = Field(default=60, gt=0, allow_inf_nan=False)
    memory_bytes: int = Field(default=512 * MB, gt=0)
    disk_bytes: int = Field(default=512 * MB, gt=0)
    retries: int = Field(default=0, ge=0)
    idempotent: bool = False
    # Left out of the JSON unless it is set, since a toolset's id is a hash of that JSON.
    prints_are_output: bool = Field(default=False, exclude_if=lambda value: not value)
    original_name: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """What its MCP server calls it, if it was renamed because another server has a tool of that name."""
    returns: dict[str, Any] | None = Field(default=None, exclude_if=lambda value: value is None)
    """The JSON Schema of its output, if that is known. It is only shown, and never checked."""
    accepts_more: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether it may accept arguments that do not fit `parameters`, as through a validator or an alias."""


class McpServer(Message):
    """A stdio MCP server, to be started inside the sandbox."""

    command: tuple[str, ...]
    permissions: Permissions = Field(default_factory=Permissions)
    timeout_seconds: float = Field(default=60, gt=0, allow_inf_nan=False)
    memory_bytes: int = Field(default=512 * MB, gt=0)


class ToolsetSource(Message):
    """All that a worker needs to make a sandbox for a toolset."""

    name: str
    """For people: the name of the file or folder."""
    bundle: str
    """The SHA-256 of the archive that holds the source and data."""
    modules: tuple[str, ...] = ()
    """The files in the bundle that are executed to find tools."""
    dependencies: tuple[str, ...] = ()
    requires_python: str | None = None
    image: str | None = None
    isolation: Isolation = "process"
    preload: bool = False
    mcp: McpServer | None = None
    has_kernel: bool = Field(default=False, exclude_if=lambda value: not value)
    """These are the code tools as a session, which can be saved and woken."""
    bound_secrets_only: bool = Field(default=False, exclude_if=lambda value: not value)
    """Its tools run a model's code, so they may have no secret whose value they would see."""
    env: dict[str, str] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """Configuration that is not secret. It is there from the first import on."""
    npm_packages: tuple[str, ...] | None = Field(default=None, exclude_if=lambda value: value is None)
    """If it is set, even to an empty list, the image has Node. Their programs are on its path."""
    constraints: tuple[str, ...] = Field(default=(), exclude_if=lambda value: not value)
    """The versions of packages that are installed only if another needs them, as from a lock file."""
    own_packages: tuple[str, ...] = Field(default=(), exclude_if=lambda value: not value)
    """These are in the bundle, so they are never fetched, even if a dependency names one."""
    indexes: dict[str, str] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """The package indexes that the project uses, each with the place that names it."""

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:24]

    @property
    def needs_git(self) -> bool:
        """The code tools do, and so does an MCP server that is named after it."""
        names = (*self.mcp.command[:3], *self.dependencies) if self.mcp else ()
        return self.has_kernel or any("git" in re.split("[^a-z]", name.lower()) for name in names)

    @property
    def lifetime(self) -> Lifetime:
        """An MCP server with files starts anew for each call, so a failed call's writes can be dropped."""
        is_server = self.mcp and not self.mcp.permissions.filesystem
        return "session" if is_server or self.has_kernel else "call"


class Origin(Message):
    """Digests of where a toolset came from. With them, a keyed request still matches after an edit to it."""

    path: str
    loader: str
    """The same for toolsets that one program has loaded side by side, or that share a working directory."""


class ToolsetSpec(Message):
    """A loaded toolset, with what its caller granted."""

    source: ToolsetSource
    tools: tuple[ToolSpec, ...]
    grants: tuple[str, ...] = ()
    origin: Origin | None = None
    session_id: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """A caller's session, in which every call runs. If it has a workspace, that has the same id."""
    workspace_id: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """An MCP server's own files. Its calls work on these, and not on their job's or their caller's."""
    calls: "tuple[ToolsetSpec, ...]" = Field(default=(), exclude_if=lambda value: not value)
    """Of the code tools: the toolsets that `run_python` can call."""
    approval_seconds: float = Field(
        default=APPROVAL_SECONDS, gt=0, exclude_if=lambda value: value == APPROVAL_SECONDS
    )
    """How long one of those calls waits for a person."""
