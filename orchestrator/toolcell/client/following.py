"""Hands a running call's prints to its caller, and its code's requests for approval."""

import inspect
from collections.abc import Awaitable, Callable

from toolcell_proto.calls import CallResult
from toolcell_proto.events import ApprovalDecided, ApprovalRequested, ToolOutput
from toolcell_proto.fields import check_fields
from toolcell_runtime.ledger.children import decide_child
from toolcell_runtime.ledger.client import LedgerClient

OnOutput = Callable[[ToolOutput], object]
OnApproval = Callable[[ApprovalRequested], bool | str | Awaitable[bool | str]]
"""Returns True to approve. False denies, and so does a string, which is the reason."""


async def ask_approver(approver: OnApproval, request: ApprovalRequested) -> tuple[bool, str | None]:
    """Whether it approves, and the reason if it gave one."""
    answer = approver(request)
    if inspect.isawaitable(answer):
        answer = await answer
    return answer is True, answer if isinstance(answer, str) else None


class Follower:
    """A worker reports only the start of each stream while the call runs, so `finish` delivers the rest."""

    def __init__(self, on_output: OnOutput | None, on_approval: OnApproval | None = None) -> None:
        self._on_output, self._on_approval = on_output, on_approval
        self.count = 0
        self._seen = {"stdout": "", "stderr": ""}

    async def catch_up(self, ledger: LedgerClient, id: str) -> bool:
        """Whether there was anything new."""
        pieces = await ledger.read_output(id, self.count)
        for piece in pieces:
            self.count += 1
            if isinstance(piece, ToolOutput):
                await self._deliver(piece)
            elif isinstance(piece, ApprovalRequested):
                await self._decide(ledger, piece)
        return bool(pieces)

    async def finish(self, id: str, result: CallResult) -> None:
        for stream in ("stdout", "stderr"):
            text, seen = getattr(result, stream), self._seen[stream]
            if text != seen and text.startswith(seen):
                await self._deliver(ToolOutput(call_id=id, stream=stream, text=text[len(seen) :]))

    async def _deliver(self, piece: ToolOutput) -> None:
        self._seen[piece.stream] += piece.text
        if self._on_output and inspect.isawaitable(reply := self._on_output(piece)):
            await reply

    async def _decide(self, ledger: LedgerClient, request: ApprovalRequested) -> None:
        status = await ledger.inspect_work(request.call_id)
        if not (self._on_approval and status and status.state == "external"):
            return
        approved, reason = await ask_approver(self._on_approval, request)
        check_fields("decision", [("reason", reason)])
        decision = ApprovalDecided(
            call_id=request.call_id,
            name=request.name,
            arguments=None,
            approved=approved,
            by="",
            reason=reason,
        )
        await decide_child(ledger, request.call_id, None if decision.approved else decision.denial)
