"""Claiming the jobs that have spans to export. `lua/traces.lua` is the other half."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from toolcell_proto.events import Event
from toolcell_proto.jobs import JobSpec
from toolcell_proto.message import Message
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import BlockingConnection, run_now
from toolcell_runtime.ledger.history import Histories
from toolcell_runtime.ledger.script import key, operation, present
from toolcell_runtime.ledger.values import Values

CLAIMS = 50  # As in traces.lua.

TraceState = Literal["exported", "not_sampled", "not_exported", "no_collector"]


class Claim(Message):
    id: str
    stack: str
    cursor: str | None = None
    """The spans that had ended by this event have been exported."""
    turn: str | None = None
    """The last reply of the model up to the cursor. Only the root span depends on anything earlier."""
    failures: int = 0
    """How many times in a row no collector has taken its spans."""
    state: TraceState | None = None
    again_seconds: float = 0
    """If it is set as the claim ends, the job is looked at again after this long, and no sooner."""

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Exports:
    def __init__(self, connection: BlockingConnection, values: Values, role_id: str, stack_id: str) -> None:
        self._connection = connection
        self._values = values
        self._role_id = role_id
        self._stack_id = stack_id

    def claim(self, *, is_last: bool = False) -> list[Claim]:
        """A role that is about to end also takes the jobs that are not yet due."""
        claim = operation("claim_exports", role=self._role_id, stack=self._stack_id, is_last=is_last)
        return list(map(Claim.model_validate_json, self._connection.execute(claim)))

    def end(self, claims: Sequence[Claim]) -> None:
        exports = [
            present(
                id=each.id,
                stack=each.stack,
                again_ms=round(each.again_seconds * 1000) or None,
                fields=present(
                    traced=each.cursor,
                    traced_turn=each.turn,
                    trace_failures=each.failures,
                    trace_state=each.state,
                ),
            )
            for each in claims
        ]
        self._connection.execute(operation("end_exports", role=self._role_id, exports=exports))

    def read_spec(self, job_id: str) -> JobSpec | None:
        record = self._connection.execute(("HGET", key("job", job_id), "spec"))
        return JobSpec.model_validate_json(run_now(self._values.unpack([record]))[0]) if record else None

    def read_events(self, job_id: str, start: str | None = None) -> list[Event]:
        return run_now(Histories(self._values).read_events(key("job", job_id, "events"), start or "-"))


async def read_trace_state(ledger: LedgerClient, job_id: str) -> TraceState:
    reply = await ledger.connection.send(operation("read_trace_state", tenant=ledger.tenant, job=job_id))
    state: TraceState = reply.decode()
    return state
