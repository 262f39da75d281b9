"""What the ledger's script sends back. A Lua array is read as the named tuple of the same order."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from pydantic import Json, TypeAdapter

from toolcell_proto.message import Message
from toolcell_proto.routing import QUEUES
from toolcell_proto.sessions import Inventory, Lost
from toolcell_runtime.ledger.memory import Allotment, Shortfall
from toolcell_runtime.ledger.status import JobSummary, QueueStatus, RoleStatus, StackStatus, WorkStatus

T = TypeVar("T")
StreamEntry = tuple[bytes, Sequence[bytes]]
"""An event's id, and then its fields and their values in turn."""


class SessionTicket(Message):
    id: str
    generation: str
    """It changes whenever the session is given to a worker."""
    is_presumed_begun: bool
    """The ledger will not run the call again, so the worker need not say when it begins."""


class SavedSession(Message):
    manifest: str | None = None
    is_current: bool
    """No call has finished since the save, or ever."""
    was_interrupted: bool
    has_expired: bool
    inventory: Json[Inventory] = Inventory()
    """What the session held after its last call."""
    unsaved: Json[Lost | None] = None
    """What the save leaves out, and any earlier loss that no result has told of yet."""


class SessionState(NamedTuple):
    head: str
    """The digest of its workspace's manifest, or empty."""
    calls: int


class Ticket(Message):
    """One attempt at a piece of work, as it travels in a Celery message."""

    id: str
    token: str
    attempt: int
    failures: int = 0
    """Earlier attempts that ended in a retry."""
    early_reruns: int = 0
    late_reruns: int = 0
    """Earlier attempts that the infrastructure failed, before and after the tool was given the call."""
    lost: int = 0
    """Earlier attempts whose role was lost."""
    tenant: str
    job_id: str | None = None
    session: SessionTicket | None = None
    submitted_us: int
    queued_us: int
    memory: Allotment = Allotment(total_bytes=0)
    manifest: str = ""
    """The digest of the workspace's manifest, as the call starts from it."""
    payload: str | None = None
    """The call or the load, if it is small."""


class Heartbeat(NamedTuple):
    ended_leases: frozenset[str]
    """Those that no longer hold, as `ID@TOKEN`."""
    held: int
    """How much work the ledger has given the role, counting what is still on its way."""
    next_due_ms: int
    """Until the earliest delay ends."""
    faults: list[str]
    """The damaged records that the sweep has passed over."""
    shortfall: Shortfall
    long_wait: str
    """A warning about work that has waited long for memory, or empty."""


class JobReply(NamedTuple):
    summary: Json[JobSummary]
    work: list[Json[WorkStatus]]
    pending: list[bytes]
    opened: list[str]
    """Each pending call's id, followed by its event's. A request that an older toolcell opened is missing."""
    last_event_id: str
    request_count: int


class MessagePage(NamedTuple):
    messages: list[bytes]
    """Newest first."""
    next_job: str
    """Whose messages come next, or empty."""
    skip: int
    """How many of that job's have been read."""


class StepReply(NamedTuple):
    spec: bytes
    finished: bool
    messages: MessagePage | None = None
    turn: Sequence[StreamEntry] = ()
    """Its first page."""
    inherited: tuple[str, str] | None = None
    """Until the job's first reply: the stream that has the turn before it, and the id where that begins."""
    usage: bytes = b"{}"
    skipped: Sequence[str] = ()
    """Pairs of ids, between which the turn has nothing that the loop reads."""
    totals: Sequence[bytes] = ()
    agents_usage: bytes = b"{}"


class StatusReply(NamedTuple):
    roles: list[tuple[Json[RoleStatus], int, int, int]]
    """Each with its slots, how many are busy, and the bytes in use on its engine."""
    lanes: list[tuple[str, int, int]]
    """Each as the name of its queue, its depth, and the age of its oldest work in milliseconds."""

    def summarise(self) -> StackStatus:
        roles = (
            role.model_copy(update={"slots": slots, "busy": busy, "engine_used_bytes": used_bytes})
            for role, slots, busy, used_bytes in self.roles
        )
        return StackStatus(roles=tuple(roles), queues=tuple(map(self._queue_status, QUEUES)))

    def _queue_status(self, name: str) -> QueueStatus:
        rows = [(depth, age_ms) for queue, depth, age_ms in self.lanes if queue == name]
        oldest_ms = max((age_ms for _, age_ms in rows), default=0)
        return QueueStatus(name=name, depth=sum(depth for depth, _ in rows), oldest_seconds=oldest_ms / 1000)


def parse(kind: type[T], reply: Any) -> T:
    parsed: T = _adapter(kind).validate_python(reply)  # type: ignore[arg-type]
    return parsed


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
