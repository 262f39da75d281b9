"""Following the changes of all a tenant's jobs. `lua/changes.lua` is the other half."""

import math
import re
import time
from collections.abc import AsyncGenerator
from typing import Literal

from toolcell_proto.errors import UsageError
from toolcell_proto.events import EVENT_ID_PATTERN
from toolcell_proto.jobs import JobStatus
from toolcell_proto.message import Message
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.mailbox import Watch
from toolcell_runtime.ledger.script import operation

_RENEW_SECONDS = 3600  # A reading keeps the stream alive, so a listener reads even when nothing changes.


class JobChanged(Message):
    """A job has a new status, a request of its has begun or ceased to be pending, or it has been deleted."""

    type: Literal["status", "pending", "deleted"]
    id: str
    job_id: str
    status: JobStatus
    group: str | None = None
    """None too if the job has been deleted since."""


class Position(Message):
    """Every change after this follows. A `gap` says that some before it were missed."""

    type: Literal["ready", "gap"]
    id: str


Change = JobChanged | Position


async def follow_changes(
    ledger: LedgerClient, after: str | Change | None = None, timeout: float | None = None
) -> AsyncGenerator[Change, None]:
    cursor = after.id if isinstance(after, Change) else after
    if cursor is not None and not re.fullmatch(EVENT_ID_PATTERN, cursor):
        raise UsageError(f"{cursor[:40]!r} is not a change's id, which looks like 1798869600000-0.")
    deadline, is_first = time.monotonic() + (math.inf if timeout is None else timeout), True
    while True:
        reply = await ledger.connection.send(operation("read_changes", tenant=ledger.tenant, after=cursor))
        changes: list[Change]
        if isinstance(reply, bytes):
            changes = [Position(type="gap" if cursor else "ready", id=reply.decode())]
        else:
            changes = [Position(type="ready", id=cursor)] if is_first and cursor else []
            changes += map(JobChanged.model_validate_json, reply)
        for change in changes:
            cursor, is_first = change.id, False
            yield change
        if (now := time.monotonic()) >= deadline:
            raise TimeoutError(f"The time to listen is over. To go on, pass after={cursor!r}.")
        watch = Watch("changes", ledger.tenant, f"changes {ledger.tenant}", cursor)
        await ledger.wait_for(watch, deadline=min(deadline, now + _RENEW_SECONDS))
