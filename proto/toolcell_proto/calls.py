"""One call of a tool, and its one result."""

import json
import re
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import Field

from toolcell_proto.message import Message
from toolcell_proto.sessions import CELL_TOOL, OVERLAPS, Lost, Overlap
from toolcell_proto.spans import TraceContext
from toolcell_proto.tools import ToolsetSource, ToolsetSpec, ToolSpec

MAX_CALLS_PER_CELL = 1000
MAX_BYTES_PER_CELL = 256 * 1024 * 1024  # For the arguments and results of its calls together.


class Callee(Message):
    """A tool that code can call."""

    tool: ToolSpec
    toolset: int
    """Its place in `Callees.toolsets`."""
    rule: Literal["allow", "ask", "deny"]
    reason: str = ""


class Callees(Message):
    tools: dict[str, Callee]
    toolsets: tuple[ToolsetSpec, ...]
    """Each without its tools, and with the session that its calls run in."""
    approval_seconds: float
    agent_path: str | None = None
    """The `agent_path` of the cell's job, if that job is a sub-agent."""


class Call(Message):
    id: str
    """In a job, `JOB.STEP.POSITION`: never the model's own id, which may be missing or repeat."""
    tenant: str
    job_id: str | None = None
    toolset: ToolsetSource
    tool: ToolSpec
    arguments: str
    """JSON text. Only the sandbox validates it against the tool's signature."""
    grants: tuple[str, ...] = ()
    context: dict[str, Any] = Field(default_factory=dict)
    workspace_id: str | None = None
    idempotency_key: str | None = None
    """The key that the tool is given, by default the call's id. A repeat of a failed keyed call keeps it."""
    session_id: str | None = None
    """Calls with one session share a sandbox that keeps its processes. With none, a call starts clean."""
    streams: bool = False
    """The caller of this direct call reads what it prints while it runs."""
    parent_id: str | None = None
    """The call that made this one. It ends with its parent, and its effects count as its parent's."""
    callees: Callees | None = Field(default=None, exclude_if=lambda value: value is None)
    """What the cells of its toolset can call."""
    trace: TraceContext

    @property
    def is_parent(self) -> bool:
        """Whether it can make calls."""
        return self.callees is not None and self.tool.name == CELL_TOOL

    def child(self, id: str, callee: Callee, arguments: str) -> "Call":
        assert self.callees
        toolset, has_files = self.callees.toolsets[callee.toolset], callee.tool.permissions.filesystem
        return Call(
            id=id,
            tenant=self.tenant,
            job_id=self.job_id,
            toolset=toolset.source,
            tool=callee.tool,
            arguments=arguments,
            grants=toolset.grants,
            context=self.context,
            workspace_id=(toolset.workspace_id or self.workspace_id) if has_files else None,
            session_id=toolset.session_id,
            parent_id=self.id,
            trace=self.trace.child(id),
        )

    @property
    def overlap(self) -> Overlap | None:
        return OVERLAPS.get(self.tool.name) if self.toolset.has_kernel else None

    @property
    def is_harmless(self) -> bool:
        """Whether running it twice could change nothing."""
        permissions = self.tool.permissions
        writes = self.workspace_id and permissions.filesystem is True
        return not (
            permissions.network or permissions.destructive or writes or self.session_id or self.is_parent
        )


class Load(Message):
    """A request to import a toolset in a sandbox and describe its tools."""

    id: str
    tenant: str
    toolset: ToolsetSource
    manifest: str | None = None
    """The digest of an MCP server's own files, without which it may refuse to start."""
    trace: TraceContext

    @property
    def is_harmless(self) -> bool:
        return True


class ErrorKind(StrEnum):
    INVALID_ARGUMENTS = "invalid_arguments"
    FAILED = "failed"
    EXCEPTION = "exception"
    UNKNOWN_TOOL = "unknown_tool"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    CRASHED = "crashed"
    OUTPUT_TOO_LARGE = "output_too_large"
    DENIED = "denied"
    CANCELLED = "cancelled"
    OUTCOME_UNKNOWN = "outcome_unknown"
    UNAVAILABLE = "unavailable"


# A sandbox may report only these. With the other kinds, a tool could fake a denial or cause a rerun.
KINDS_FROM_SANDBOX = frozenset({ErrorKind.INVALID_ARGUMENTS, ErrorKind.FAILED, ErrorKind.EXCEPTION})

_PRINT_END_CHARS = 8 * 1024
_ANSI_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_EARLIER_FRAMES = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)


class CallError(Message):
    kind: ErrorKind
    message: str
    code: str | None = None
    """The code that the tool gave its `ToolFailure`."""
    details: Any = None
    retryable: bool = False
    may_have_run: bool = False
    """The call may have had an outside effect, so trying again could repeat it."""


class Image(Message):
    """A picture for a model that can see. A tool returns it alone, or inside a list or a mapping."""

    data: bytes
    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"] = "image/png"


class FileChange(Message):
    path: str
    change: Literal["added", "modified", "deleted"]
    size: int = 0


class CallResult(Message):
    output: Any = None
    message: str | None = None
    """What the model reads in place of `output`, when an MCP server sent more than structured content."""
    error: CallError | None = None
    images: tuple[Image, ...] = ()
    stdout: str = ""
    stderr: str = ""
    dropped_bytes: int = 0
    """How much was cut from the prints."""
    prints_are_output: bool = Field(default=False, exclude_if=lambda value: not value)
    """The tool was stopped, and its spec asks that the model be given its prints with the error."""
    files: tuple[FileChange, ...] = ()
    files_discarded: bool = Field(default=False, exclude_if=lambda value: not value)
    """The tool could write to the workspace and failed, so nothing that it wrote was saved."""
    notices: tuple[str, ...] = ()
    """What toolcell itself has to tell the model and the caller, such as a file that was not kept."""
    lost: Lost | None = Field(default=None, exclude_if=lambda value: value is None)
    """What the call's session lost before or during it."""
    server_restarted: bool = False
    """The call's MCP server was restarted, and has forgotten earlier calls."""
    attempts: int = 0
    trace_id: str = ""

    @classmethod
    def failure(cls, kind: ErrorKind, message: str) -> Self:
        return cls(error=CallError(kind=kind, message=message))

    @property
    def ok(self) -> bool:
        return self.error is None

    def for_model(self) -> str:
        """The text that answers the model's call: a string as it is, anything else as JSON."""
        value = self.output if self.message is None else self.message
        if self.error:
            value = {"error": self.error.model_dump(mode="json", exclude_defaults=True)}
            if self.prints_are_output:
                prints = {"stdout": self.stdout, "stderr": self.stderr}
                value |= {stream: both_ends(text) for stream, text in prints.items() if text}
            if self.files_discarded:
                value["note"] = "Any files that this call wrote were not saved."
        text = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, check_circular=False)
        )
        return text + "".join(f"\n[{notice}]" for notice in self.notices_for_model())

    def notices_for_model(self) -> list[str]:
        """All that toolcell adds to the tool's own answer: what was cut or lost, and then `notices`."""
        notices = []
        if self.dropped_bytes:
            notices.append(f"The tool's prints were cut: {self.dropped_bytes} bytes dropped.")
        if self.lost:
            notices.append(self.lost.message)
        elif self.server_restarted:
            notices.append("The server was restarted before this call, and has forgotten earlier calls.")
        return [*notices, *self.notices]


def plain_text(text: str) -> str:
    """Without ANSI escape sequences, and with only the last frame of a line that was redrawn."""
    if "\x1b" in text:
        text = _ANSI_ESCAPE.sub("", text)
    return _EARLIER_FRAMES.sub("", text) if "\r" in text else text


def both_ends(text: str) -> str:
    """The start and the end of a long output, in plain text, for a model."""
    text = plain_text(text)
    if (cut := len(text) - 2 * _PRINT_END_CHARS) <= 0:
        return text
    return f"{text[:_PRINT_END_CHARS]}\n[cut here]\n{text[_PRINT_END_CHARS + cut :]}"
