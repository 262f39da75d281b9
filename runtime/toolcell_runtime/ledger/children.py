"""The calls that a running cell makes, as its worker sees them. `lua/nested.lua` is the other half."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolcell_proto.calls import Call, CallResult
from toolcell_proto.errors import BusyError
from toolcell_proto.events import ApprovalRequested, ToolCalled
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.mailbox import CHECK_SECONDS, Outcome, Watch
from toolcell_runtime.ledger.records import owned, work_fields
from toolcell_runtime.ledger.script import Command, key, operation, present
from toolcell_runtime.ledger.values import MARK


class Children:
    """Safe from many threads."""

    def __init__(
        self,
        client: LedgerClient,
        parent_id: str,
        token: str,
        is_in_job: bool,
        pack: Callable[..., bytes],
        pack_call: Callable[[Call], bytes],
    ) -> None:
        """The last two keep a record's large parts in the parent's account."""
        self._client, self._is_in_job = client, is_in_job
        self._pack, self._pack_call = pack, pack_call
        self._lease = {"id": parent_id, "token": token}

    def new_id(self, number: int) -> str:
        """A keyed direct call that failed is made again under its id, so its children's have the token."""
        return f"{self._lease['id']}.{'' if self._is_in_job else self._lease['token'] + '.'}{number}"

    def perform(self, call: Call, called: ToolCalled, approval: ApprovalRequested | None) -> bytes | None:
        """Submit the call, and wait for its `CallResult`, as JSON. None if the ledger has no result of it."""
        client = self._client
        child = self._describe(called) | {
            "work": present(**work_fields(call)._asdict()),
            "bundle": owned(call.tenant, call.toolset.bundle),
        }
        if approval:
            event = self._pack(approval.model_dump_json(exclude={"id"}), approval.arguments)
            child["approval"] = {"event": event, "seconds": (approval.deadline or 0) - time.time()}
        payload = self._pack_call(call)
        submit = operation("submit_child", payload, **self._lease, child=child)
        record = None
        # While few are waiting, one exchange does it all. A full Redis refuses that wait.
        with client.mailbox.direct(0 if approval else CHECK_SECONDS) as seconds, suppress(BusyError):
            name = key("result", call.id)
            wait = [("BLMOVE", name, name, "LEFT", "LEFT", seconds)] if seconds else []
            reply = self._send(submit, *wait)
            record = reply if wait else None
        if not (record := record or self._wait(call.id)):
            return None
        result = run_now(client.unpack(record))
        if MARK in record:  # A small result is left to expire, which saves a write.
            run_now(client.forget_results(call.id))
        return result

    def refuse(self, called: ToolCalled, result: CallResult) -> None:
        if self._is_in_job:
            record = self._pack(result.model_dump_json(exclude_defaults=True))
            self._send(operation("refuse_child", record, **self._lease, child=self._describe(called)))

    def end(self) -> bool:
        """Cancel those that have no result, and admit no more. Returns whether any may have had an effect."""
        return bool(self._send(operation("end_children", **self._lease)) != 0)

    def _describe(self, called: ToolCalled) -> dict[str, Any]:
        event = (
            self._pack(called.model_dump_json(exclude={"id"}), called.arguments) if self._is_in_job else None
        )
        return present(id=called.call_id, name=called.name, called=event)

    def _send(self, *commands: Command) -> Any:
        return run_now(self._client.connection.send(*commands, patience_seconds=math.inf))

    def _wait(self, id: str) -> bytes | None:
        outcome = run_now(self._client.wait_for(Watch("result", self._client.tenant, id)))
        if outcome is Outcome.CHANGED:
            outcome = self._send(("LINDEX", key("result", id), 0))
        return outcome if isinstance(outcome, bytes) else None


async def decide_child(client: LedgerClient, id: str, denial: str | None) -> None:
    """Approve a call that a direct call's code has made, or deny it with this message."""
    await client.connection.send(operation("decide_child", tenant=client.tenant, id=id, denial=denial))
