"""What the ledger tells people about jobs, roles and queues."""

from datetime import UTC, datetime

from pydantic import Field, computed_field

from toolcell_proto.events import ApprovalRequested, ToolRequested
from toolcell_proto.jobs import JobStatus, Usage
from toolcell_proto.limits import MB
from toolcell_proto.message import Message
from toolcell_proto.routing import STEP_QUEUE
from toolcell_runtime.ledger.states import WorkState


class Waiting(Message):
    reason: str
    """Completes "waiting for ..."."""
    since: datetime

    def __str__(self) -> str:
        return f"waiting for {self.reason}"


class MemoryWait(Message):
    needed_bytes: int
    used_bytes: int
    budget_bytes: int

    def __str__(self) -> str:
        needed, used, budget = (
            size // MB for size in (self.needed_bytes, self.used_bytes, self.budget_bytes)
        )
        if needed + used <= budget:
            return f"{needed:,} MB of memory, which is being kept for a call whose turn is earlier"
        return f"{needed:,} MB of memory, while other sandboxes have {used:,} of the engine's {budget:,} MB"


class WorkStatus(Message):
    id: str
    name: str
    state: WorkState
    queue: str
    served: bool
    """Whether any live role takes work from its queue."""
    outage: str = ""
    """If none does, what one that would is waiting for."""
    embedded: bool
    """Whether it is for the roles of one client's embedded stack."""
    reason: str = ""
    since_us: int
    memory: MemoryWait | None = None
    """Set if a worker has a slot for it, but not the memory."""

    @property
    def stranded(self) -> bool:
        return self.state in (WorkState.BLOCKED, WorkState.READY) and not self.served

    @property
    def waiting(self) -> Waiting | None:
        role = "orchestrator" if self.queue == STEP_QUEUE else "worker"
        reason = self.reason
        if self.stranded and self.outage:
            reason = self.outage
        elif self.stranded and self.embedded:
            reason = f"the embedded stack's {role} to start"
        elif self.stranded:
            reason = f"`toolcell {role}` to be started: no {role} serves the queue '{self.queue}'"
        elif self.memory:
            reason = str(self.memory)
        elif self.state is WorkState.READY:
            reason = f"a free {role} on the queue '{self.queue}'"
        elif self.state is WorkState.BLOCKED:
            reason = "an earlier call that writes to its workspace, or is in its session"
        return Waiting(reason=reason, since=moment(self.since_us / 1e6)) if reason else None


class JobSummary(Message):
    id: str
    status: JobStatus
    title: str
    """The start of the prompt."""
    model: str
    trace_id: str
    group: str | None = None
    key: str | None = None
    created: datetime
    finished: datetime | None = None
    usage: Usage = Field(default_factory=Usage)
    """What it has spent so far, with its sub-agents."""
    ancestor_ids: tuple[str, ...] = ()
    """Of a sub-agent: the jobs above it, nearest first."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def parent_id(self) -> str | None:
        return self.ancestor_ids[0] if self.ancestor_ids else None


class JobState(Message):
    summary: JobSummary
    waiting: Waiting | None
    pending: tuple[ApprovalRequested, ...]
    requests: tuple[ToolRequested, ...] = ()
    """The calls of the caller's tools that have no answer yet."""
    request_count: int = 0
    """How many of these and of approvals the job has ever had."""
    work: tuple[WorkStatus, ...] = ()
    """Its step or its started calls. A sub-agent's stand in the place of the call that started it."""
    last_event_id: str

    @property
    def has_work(self) -> bool:
        """Whether a role has anything to do for it."""
        return any(work.state is not WorkState.EXTERNAL for work in self.work)

    @property
    def activity(self) -> str:
        """Completes "the job is ..."."""
        names = dict.fromkeys(
            f"the {'model' if w.queue == STEP_QUEUE else 'tool'} {w.name}" for w in self.work
        )
        running = f"still running, and waiting for {' and '.join(names)}" if names else "still running"
        return str(self.waiting or running)


class MemoryStatus(Message):
    """What a worker tells the ledger of memory."""

    engine: str
    """The same for all the workers of one Docker engine."""
    budget_bytes: int
    """What the engine's sandboxes may have between them."""
    process_share_bytes: int
    file_share_bytes: int
    """The most that one sandbox is given of the two default parts of a `Footprint`."""
    idle_bytes: int = 0
    """What this worker's idle sandboxes, its builds and all its sessions were measured to hold."""
    precious_bytes: int = 0
    """The part of that in sessions that would lose something with their sandbox, such as a server."""
    stuck_bytes: int = 0
    """The part that it cannot free for now, as when the store is away."""
    sessions: dict[str, int] = Field(default_factory=dict, exclude=True)
    """Each session's part of what is idle. While a session runs a call, the call's claim counts instead."""


class RoleStatus(Message):
    id: str
    name: str
    """`worker` or `orchestrator`."""
    host: str
    queues: tuple[str, ...]
    sandboxes: dict[str, int] = Field(default_factory=dict)
    """How many it holds warm, by toolset id."""
    stack_id: str = ""
    """Set for a worker that takes only the work of one client's embedded stack."""
    secrets: dict[str, dict[str, tuple[str, ...]]] = Field(default_factory=dict)
    """By tenant, the names of the secrets that a worker would give, each with the hosts it is bound to."""
    slots: int = 0
    """Zero while it drains, has an outage, or does not read its queue."""
    outage: str = ""
    """Why it can do no work, in words that complete "waiting for"."""
    busy: int = 0
    memory: MemoryStatus | None = None
    engine_used_bytes: int = 0
    """What all the workers of its engine have promised to running work, and hold idle."""


class QueueStatus(Message):
    name: str
    depth: int = 0
    oldest_seconds: float = 0


class StackStatus(Message):
    roles: tuple[RoleStatus, ...]
    queues: tuple[QueueStatus, ...]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
