"""Every state that work and jobs can be in, and every move between them.

The ledger's property test watches what the Lua writes, and fails on a move that is not here or is never made.
"""

from enum import StrEnum

from toolcell_proto.jobs import JobStatus


class WorkState(StrEnum):
    BLOCKED = "blocked"
    READY = "ready"
    ASSIGNED = "assigned"
    DELAYED = "delayed"
    LIMITED = "limited"
    EXTERNAL = "external"


State = WorkState | JobStatus | None
"""None is before the record exists, and after it has gone."""

WORK_MOVES: dict[State, set[State]] = {
    None: {WorkState.BLOCKED, WorkState.READY, WorkState.LIMITED, WorkState.EXTERNAL},
    WorkState.BLOCKED: {WorkState.READY, WorkState.LIMITED, WorkState.EXTERNAL, None},
    WorkState.READY: {WorkState.ASSIGNED, None},
    WorkState.ASSIGNED: {WorkState.READY, WorkState.DELAYED, WorkState.LIMITED, None},
    WorkState.DELAYED: {WorkState.READY, None},
    WorkState.LIMITED: {WorkState.READY, WorkState.DELAYED, None},
    WorkState.EXTERNAL: {WorkState.BLOCKED, WorkState.READY, None},
}

JOB_MOVES: dict[State, set[State]] = {
    None: {JobStatus.QUEUED},
    JobStatus.QUEUED: {JobStatus.RUNNING, JobStatus.FAILED, JobStatus.CANCELLED},
    JobStatus.RUNNING: {JobStatus.WAITING, JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.CANCELLED},
    JobStatus.WAITING: {JobStatus.RUNNING, JobStatus.FAILED, JobStatus.CANCELLED},
    JobStatus.SUCCEEDED: {None},
    JobStatus.FAILED: {JobStatus.QUEUED, None},
    JobStatus.CANCELLED: {JobStatus.QUEUED, None},
}
