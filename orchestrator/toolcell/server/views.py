"""What responses hold, where that is not one of the ledger's own messages."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field

from toolcell.client.session import AsyncSession
from toolcell.client.toolset import AsyncToolset
from toolcell.client.workspace import AsyncWorkspace
from toolcell.trace.link import TraceAbsent
from toolcell_proto.calls import CallResult
from toolcell_proto.events import ApprovalRequested, ToolOutput, ToolRequested
from toolcell_proto.jobs import JobResult
from toolcell_proto.message import Message
from toolcell_proto.tools import ToolSpec
from toolcell_runtime.ledger.status import JobSummary, QueueStatus, RoleStatus, Waiting


class _View(Message):
    model_config = ConfigDict(use_attribute_docstrings=True)  # For the OpenAPI document.


class ToolsetView(_View):
    id: str
    name: str
    tools: tuple[ToolSpec, ...]
    grants: tuple[str, ...]

    @classmethod
    def of(cls, toolset: AsyncToolset) -> Self:
        spec = toolset.spec
        return cls(id=toolset.id, name=spec.source.name, tools=spec.tools, grants=spec.grants)


class ResultView(CallResult, _View):
    text_for_model: str
    """What answers a model's call, in a loop of your own."""

    @classmethod
    def of(cls, result: CallResult) -> Self:
        return cls(**dict(result), text_for_model=result.for_model())


class ResultEvent(_View):
    type: Literal["tool_result"] = "tool_result"
    result: ResultView


class ProblemEvent(_View):
    """An error that was met after the stream's own status had been sent."""

    type: Literal["problem"] = "problem"
    status: int
    detail: str


CallEvent = Annotated[ToolOutput | ResultEvent | ProblemEvent, Field(discriminator="type")]


class SessionView(_View):
    id: str
    """It is also the id of the session's workspace."""
    toolset: str
    """The id of its code tools, for a job or for the routes of toolsets."""
    grants: tuple[str, ...]
    awake: bool
    """Whether it has a sandbox now. If not, its next call wakes it."""

    @classmethod
    async def of(cls, session: AsyncSession) -> Self:
        tools = session.tools
        awake = await tools.services.ledger.is_session_awake(session.id)
        return cls(id=session.id, toolset=tools.id, grants=tools.spec.grants, awake=awake)


class SessionList(_View):
    sessions: list[SessionView]


class FileView(_View):
    path: str
    size: int


class WorkspaceView(_View):
    id: str
    files: list[FileView]

    @classmethod
    async def of(cls, workspace: AsyncWorkspace) -> Self:
        files = [FileView(path=file.path, size=file.size) for file in await workspace.entries()]
        return cls(id=workspace.id, files=files)


class JobView(JobSummary):
    waiting: Waiting | None
    pending: tuple[ApprovalRequested, ...]
    """The calls that wait for a decision, in call order."""
    requests: tuple[ToolRequested, ...]
    """The calls of the caller's tools that wait for an answer."""
    result: JobResult | None
    trace_url: str | None
    trace_absent: TraceAbsent | None
    """Why there is no `trace_url`."""


class JobPage(_View):
    jobs: list[JobSummary]
    next: str | None
    """Pass it as `before` for the next page."""


class RoleView(_View):
    name: str
    host: str | None
    """Only for the server's own tenant."""
    queues: tuple[str, ...]
    slots: int
    busy: int
    sandboxes: int
    """How many are warm. Their toolsets are left out, since those may be other tenants'."""

    @classmethod
    def of(cls, role: RoleStatus, *, with_host: bool) -> Self:
        return cls(
            **role.model_dump(include={"name", "queues", "slots", "busy"}),
            host=role.host if with_host else None,
            sandboxes=sum(role.sandboxes.values()),
        )


class StatusView(_View):
    tenant: str
    """The tenant that the request's token belongs to."""
    model: str | None
    """The one for a job that names none."""
    roles: list[RoleView]
    queues: tuple[QueueStatus, ...]
    warnings: list[str]
    """A sentence for each kind of work that no role would take."""
