"""The payloads of frames that have more than one field."""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypedDict

from toolcell_proto.hosts import Host
from toolcell_proto.wire.allowlist import Allowlist
from toolcell_proto.wire.frames import FrameError, Piece

Lifetime = Literal["call", "session"]
"""How long a sandbox keeps its processes and files."""

MAX_PENDING_REQUESTS = 64
CALL_SERVICE = "call"
"""Calls another tool. A request has its name, a line break and JSON arguments, and the reply a CallResult."""
FIRST_KERNEL, LATER_KERNEL = "(first kernel)", "(later kernel)"
"""What a FORK says in place of a tool's name, for the child that will hold a session's state."""

_INVOCATION_HEADER = struct.Struct("!dHI")
_REQUEST_HEADER = struct.Struct("!QH")


class Setup(NamedTuple):
    memory_bytes: int
    lifetime: Lifetime
    has_workspace: bool
    allowlist: Allowlist | None
    """None for a sandbox with no network."""
    modules: Sequence[str]
    preload: bool
    secret_names: Sequence[str]
    """The secrets that each call brings, which the tool file may read while it is executed."""
    server_command: Sequence[str]
    """An MCP server to run in place of `modules`."""
    server_secret_names: Sequence[str]
    env: Mapping[str, str]
    """For the template and its children. The supervisor never puts it in its own environment."""
    authorities: str = ""
    """Certificates, as PEM, that the sandbox's clients are to trust beside the image's."""

    @property
    def has_kernel(self) -> bool:
        return self.lifetime == "session" and not self.server_command

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        fields = json.loads(payload)
        if fields["allowlist"]:
            hosts, flags = fields["allowlist"]
            fields["allowlist"] = Allowlist(tuple(Host(*host) for host in hosts), flags)
        return cls(**fields)


class CallContext(TypedDict):
    """The fields of a tool's `ToolContext`."""

    job_id: str | None
    call_id: str
    attempt: int
    idempotency_key: str
    workspace: str
    secrets: Mapping[str, str]
    context: Mapping[str, Any]


class Invocation(NamedTuple):
    """A call, as a sandbox gets it. With no tool, it asks for a description of the tools."""

    timeout_seconds: float
    tool: str = ""
    context: bytes = b""
    """A CallContext. This and the arguments are JSON, which only the child parses."""
    arguments: Piece = b""

    def encode(self) -> tuple[bytes, Piece]:
        """In two pieces, since the arguments may be too large to copy."""
        tool = self.tool.encode()
        header = _INVOCATION_HEADER.pack(self.timeout_seconds, len(tool), len(self.context))
        return header + tool + self.context, self.arguments

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        seconds, tool_bytes, context_bytes = _INVOCATION_HEADER.unpack_from(payload)
        context_start = _INVOCATION_HEADER.size + tool_bytes
        arguments_start = context_start + context_bytes
        tool = payload[_INVOCATION_HEADER.size : context_start].decode()
        context = payload[context_start:arguments_start]
        return cls(seconds, tool, context, memoryview(payload)[arguments_start:])


class Failure(NamedTuple):
    """Why there is no answer, according to the supervisor."""

    kind: str
    """The value of an ErrorKind."""
    detail: str = ""

    def encode(self) -> bytes:
        return f"{self.kind} {self.detail}".encode()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls(*payload[:200].decode(errors="replace").split(" ", 1))


class Status(NamedTuple):
    """How a session's sandbox stands."""

    memory_bytes: int = 0
    workspace_changed: bool = False
    processes: Sequence[str] = ()
    """The command lines of the tool's background processes."""
    killed: Sequence[str] = ()
    """Those ended for their memory since the last status."""
    kernel_end: str = ""
    """Why there is no kernel."""

    def encode(self) -> bytes:
        return json.dumps(self).encode()


class Request(NamedTuple):
    """Code in a sandbox asks one of the worker's services for something."""

    id: int
    service: str
    body: bytes


class Reply(NamedTuple):
    id: int
    refusal: str
    """Empty if the request was served."""
    body: bytes = b""


def pack_message(message: Request | Reply) -> bytes:
    text = message[1].encode(errors="replace")
    return _REQUEST_HEADER.pack(message.id, len(text)) + text + message.body


def unpack_message(payload: bytes) -> tuple[int, str, bytes]:
    """The fields of a Request or a Reply."""
    if len(payload) < _REQUEST_HEADER.size:
        raise FrameError("a request that is cut short")
    id, text_bytes = _REQUEST_HEADER.unpack_from(payload)
    body_start = _REQUEST_HEADER.size + text_bytes
    return id, payload[_REQUEST_HEADER.size : body_start].decode(errors="replace"), payload[body_start:]
