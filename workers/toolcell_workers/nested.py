"""Serves a cell's requests to call other tools.

A request is untrusted, and gives only a name and arguments. Which tools there are, with what grants and under
which rules, is in the cell's own `Call`, which comes from the ledger.
"""

import itertools
import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from pydantic_core import from_json

from toolcell_proto.calls import (
    MAX_BYTES_PER_CELL,
    MAX_CALLS_PER_CELL,
    Call,
    Callee,
    CallError,
    CallResult,
    ErrorKind,
)
from toolcell_proto.errors import UnavailableError
from toolcell_proto.events import ApprovalRequested, ToolCalled
from toolcell_proto.limits import MAX_JSON_DEPTH, MAX_RESULT_BYTES, MB, is_too_deep
from toolcell_proto.precheck import find_obvious_mistake
from toolcell_proto.wire.messages import CALL_SERVICE
from toolcell_runtime.ledger.children import Children
from toolcell_workers.attempt import Attempt
from toolcell_workers.sandbox.call_clock import Allowance
from toolcell_workers.sandbox.requests import ServiceTable
from toolcell_workers.workspace import SessionWorkspace

_BUSY_WORKSPACE_SECONDS = 0.005
_TOO_MANY = f"A cell may make {MAX_CALLS_PER_CELL:,} calls, and this one has. Make the rest in another cell."
_TOO_MUCH = (
    f"The arguments and results of a cell's calls may have {MAX_BYTES_PER_CELL // MB} MB together. "
    "Pass large data as files, or make the rest in another cell."
)
_MAX_NOTICES = 20
_HAS_NOTICES = re.compile(rb'"(?:notices": ?\["|lost": ?\{|server_restarted": ?true)')
_ENDED = "The cell that made this call has ended."


class NestedCalls:
    """For one attempt at one cell. Each request has a thread of its own."""

    def __init__(self, cell: Call, children: Children, attempt: Attempt, most_wait_seconds: float) -> None:
        """`most_wait_seconds` bounds all waits for approval together, as the cell's other threads go on."""
        assert cell.callees
        self.services: ServiceTable = {CALL_SERVICE: self._serve}
        self.workspace: SessionWorkspace | None = None
        """The cell's session sets this to its own workspace."""
        self.has_shared_files = self.had_effect = False
        self._cell, self._callees, self._attempt = cell, cell.callees, attempt
        self._children = children
        self._counts = itertools.count(1)
        self._waits = Allowance(most_wait_seconds)
        self._syncing = threading.Lock()
        self._has_ended = False
        self._tallying = threading.Lock()
        self._bytes = 0
        self._notices: dict[str, None] = {}

    @property
    def notices(self) -> tuple[str, ...]:
        """Its calls' notices, once each. Code sees only outputs, so these go with the cell's result."""
        with self._tallying:
            notices = tuple(self._notices)
        more = ("Further notices of this cell's calls were left out.",) * (len(notices) > _MAX_NOTICES)
        return notices[:_MAX_NOTICES] + more

    def end(self) -> None:
        """Cancel the calls that are left. After this, no thread touches the cell's sandbox."""
        if self._has_ended:
            return
        with self._syncing:
            self._has_ended = True
        if next(self._counts) > 1:
            self.had_effect = self._children.end()

    def _serve(self, request: bytes) -> bytes:
        """From a tool's name, a line break and JSON arguments, to a `CallResult` as JSON."""
        count = next(self._counts)
        if self._has_ended:
            return _failure(ErrorKind.CANCELLED, _ENDED)
        if count > MAX_CALLS_PER_CELL:
            return _failure(ErrorKind.DENIED, _TOO_MANY)
        if not self._admit(len(request)):
            return _failure(ErrorKind.DENIED, _TOO_MUCH)
        start, _, text = request.partition(b"\n")
        name = start[:128].decode(errors="replace")
        id = self._children.new_id((self._attempt.number - 1) * MAX_CALLS_PER_CELL + count)
        arguments: Any
        try:
            arguments, checked = _read_arguments(text)
        except ValueError as error:
            arguments, checked = text[:1000].decode(errors="replace"), None
            flaw = f"The arguments cannot be used: {error}."
        called = ToolCalled(call_id=id, name=name, arguments=arguments, parent_id=self._cell.id)
        if not (callee := self._callees.tools.get(name)):
            return self._refuse(called, ErrorKind.UNKNOWN_TOOL, f"Code cannot call a tool named {name!r}.")
        if callee.rule == "deny":
            return self._refuse(called, ErrorKind.DENIED, callee.reason)
        if checked is None:
            return self._refuse(called, ErrorKind.INVALID_ARGUMENTS, flaw)
        if callee.rule == "ask" and (mistake := find_obvious_mistake(callee.tool, arguments)):
            return self._refuse(called, ErrorKind.INVALID_ARGUMENTS, mistake)
        return self._call(callee, called, checked)

    def _call(self, callee: Callee, called: ToolCalled, arguments: str) -> bytes:
        call = self._cell.child(called.call_id, callee, arguments)
        shares_files = call.workspace_id is not None and call.workspace_id == self._cell.workspace_id
        if shares_files and (fault := self._commit_files()):
            return self._refuse(called, ErrorKind.UNAVAILABLE, f"{called.name} was not called. {fault}")
        approval = None
        if callee.rule == "ask":
            if (seconds := min(self._callees.approval_seconds, self._waits.seconds_left)) <= 0:
                message = "This cell has waited for approvals for as long as it may. Ask in another cell."
                return self._refuse(called, ErrorKind.DENIED, message)
            approval = ApprovalRequested(
                call_id=called.call_id,
                name=called.name,
                arguments=called.arguments,
                reason=callee.reason,
                permissions=call.tool.permissions,
                agent=self._callees.agent_path,
                deadline=time.time() + seconds,
            )
        with self._attempt.pause_clock(self._waits) if approval else nullcontext():
            result = self._children.perform(call, called, approval)
        if result is None:
            message = "The call's result is lost. Check what happened before repeating it."
            return _failure(ErrorKind.OUTCOME_UNKNOWN, message, may_have_run=True)
        self._note_result(called.name, result)
        if shares_files and call.tool.permissions.filesystem is True:
            try:
                self._sync(SessionWorkspace.refresh)
            except UnavailableError:
                message = (
                    f"{called.name} ran, but the file store failed. Its files will come in a later cell."
                )
                return _failure(ErrorKind.UNAVAILABLE, message, may_have_run=True)
        if len(result) > MAX_RESULT_BYTES:
            message = f"The result is over {MAX_RESULT_BYTES // MB} MB. Pass large data as files."
            return _failure(ErrorKind.OUTPUT_TOO_LARGE, message, may_have_run=True)
        return result

    def _admit(self, size: int) -> bool:
        with self._tallying:
            if fits := self._bytes + size <= MAX_BYTES_PER_CELL:
                self._bytes += size
        return fits

    def _note_result(self, name: str, result: bytes) -> None:
        notices = []
        if _HAS_NOTICES.search(result):  # Most have none, and need not be parsed.
            parsed = CallResult.model_validate_json(result)
            notices = parsed.model_copy(update={"dropped_bytes": 0}).notices_for_model()
        with self._tallying:
            self._bytes += len(result)
            self._notices |= dict.fromkeys(f"{name}: {notice}" for notice in notices)

    def _commit_files(self) -> str | None:
        """Store what the cell has written, for its child to start from. Returns a reason if that fails."""
        try:
            # Another thread's child may be writing, and then it has the workspace until it ends.
            while (fault := self._sync(SessionWorkspace.share)) is None:
                time.sleep(_BUSY_WORKSPACE_SECONDS)
        except UnavailableError:
            return "The file store failed, so it would not have seen the latest files."
        return fault

    def _sync(self, step: Callable[[SessionWorkspace], str | None]) -> str | None:
        with self._syncing:
            if self._has_ended or self._attempt.stopped:
                return _ENDED
            if not self.workspace:
                return "It uses the workspace, which only code in a session can share."
            self.has_shared_files = True
            return step(self.workspace)

    def _refuse(self, called: ToolCalled, kind: ErrorKind, message: str) -> bytes:
        self._children.refuse(called, CallResult.failure(kind, message))
        return _failure(kind, message)


def _read_arguments(text: bytes) -> tuple[dict[str, Any], str]:
    """The arguments, and their JSON written anew, so that what runs is exactly what a person is shown."""
    arguments = from_json(text, allow_inf_nan=False)
    if not isinstance(arguments, dict):
        raise ValueError("they are not a JSON object")
    if is_too_deep(arguments):
        raise ValueError(f"they are nested more than {MAX_JSON_DEPTH} levels deep")
    return arguments, json.dumps(arguments, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _failure(kind: ErrorKind, message: str, *, may_have_run: bool = False) -> bytes:
    error = CallError(kind=kind, message=message, may_have_run=may_have_run)
    return CallResult(error=error).model_dump_json(exclude_defaults=True).encode()
