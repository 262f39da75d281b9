"""What responses hold, where that is not one of the ledger's own messages."""

from typing import Self

from toolcell.client.toolset import AsyncToolset
from toolcell.client.workspace import AsyncWorkspace
from toolcell_proto.events import ApprovalRequested
from toolcell_proto.jobs import JobResult
from toolcell_proto.ledger.status import JobSummary, QueueStatus, RoleStatus, Waiting
from toolcell_proto.message import Message
from toolcell_proto.tools import ToolSpec


class ToolsetView(Message):
    id: str
    name: str
    tools: tuple[ToolSpec, ...]
    grants: tuple[str, ...]

    @classmethod
    def of(cls, toolset: AsyncToolset) -> Self:
        spec = toolset.spec
        return cls(id=toolset.id, name=spec.source.name, tools=spec.tools, grants=spec.grants)


class FileView(Message):
    path: str
    size: int


class WorkspaceView(Message):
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
    result: JobResult | None
    trace_url: str


class JobPage(Message):
    jobs: list[JobSummary]
    next: str | None
    """Pass it as `before` for the next page."""


class RoleView(Message):
    name: str
    host: str
    queues: tuple[str, ...]
    slots: int
    busy: int
    sandboxes: int
    """How many are warm. Which toolsets they hold is each tenant's own business."""

    @classmethod
    def of(cls, role: RoleStatus) -> Self:
        return cls(**role.model_dump(exclude={"id", "sandboxes"}), sandboxes=sum(role.sandboxes.values()))


class StatusView(Message):
    tenant: str
    """The token's."""
    roles: list[RoleView]
    queues: tuple[QueueStatus, ...]
