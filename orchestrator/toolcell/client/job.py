"""A submitted job, from any process."""

import getpass
import math
import re
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from toolcell.client import answering
from toolcell.client.caller_tools import Callbacks, answer_of
from toolcell.client.following import OnApproval as OnApproval
from toolcell.client.following import ask_approver
from toolcell.client.services import Services
from toolcell.client.workspace import AsyncWorkspace
from toolcell.trace.link import TraceLink, trace_link
from toolcell_proto.calls import Image
from toolcell_proto.errors import UsageError
from toolcell_proto.events import (
    EVENT_ID_PATTERN,
    AgentStarted,
    ApprovalDecided,
    ApprovalRequested,
    Event,
    Finished,
    ToolRequested,
)
from toolcell_proto.fields import check_fields
from toolcell_proto.jobs import FinishReason, JobResult, JobSpec, JobStatus
from toolcell_proto.spans import Span
from toolcell_runtime.ledger.connection import giving_up_at
from toolcell_runtime.ledger.deletion import delete_job
from toolcell_runtime.ledger.mailbox import Outcome, Watch
from toolcell_runtime.ledger.retrying import retry_job
from toolcell_runtime.ledger.script import UnreachableError
from toolcell_runtime.ledger.status import JobState, JobSummary, Waiting

_START = "0-0"
_BLOCK_SECONDS = 0.25


class JobTimeoutError(TimeoutError):
    activity = ""
    """What the job was doing, unless Redis could not be reached."""


class AsyncJob:
    def __init__(
        self,
        services: Services,
        summary: JobSummary,
        output_type: Any = None,
        on_approval: OnApproval | None = None,
        callbacks: Callbacks | None = None,
    ) -> None:
        self.services = services
        self._ledger = services.ledger
        self._output_type = output_type
        self._is_elsewhere = False
        self.on_approval = on_approval
        self.id = summary.id
        self.trace_id = summary.trace_id
        self.summary = summary
        """The job as it was when last read."""
        self.callbacks = callbacks or Callbacks()
        self._serve()

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    @property
    def files(self) -> AsyncWorkspace:
        """Its workspace. A sub-agent shares that of the job at the top."""
        return AsyncWorkspace(self.services, (self.id, *self.summary.ancestor_ids)[-1])

    async def state(self) -> JobState:
        """The status, the wait and the open requests, read in one operation."""
        state = await self._ledger.read_job(self.id)
        self.summary = state.summary
        return state

    async def status(self) -> JobStatus:
        return (await self.state()).summary.status

    async def waiting(self) -> Waiting | None:
        """Why the job is not moving, and since when."""
        return (await self.state()).waiting

    async def pending(self) -> list[ApprovalRequested]:
        """The calls that wait for a decision, in call order."""
        return list((await self.state()).pending)

    async def requests(self) -> list[ToolRequested]:
        """The calls of the caller's tools that have no answer yet, in call order."""
        return list((await self.state()).requests)

    async def spec(self) -> JobSpec:
        return await self._ledger.read_spec(self.id)

    async def spans(self) -> list[Span]:
        """Its trace so far, from the ledger, with its sub-agents'. The first is its own span."""
        from toolcell.trace.spans import whole_trace

        events = await self.history()
        spans = whole_trace(await self.spec(), events)
        for event in events:
            if isinstance(event, AgentStarted):
                summary = (await self._ledger.read_job(event.job_id)).summary
                spans += await AsyncJob(self.services, summary).spans()
        return spans

    async def trace_link(self) -> TraceLink:
        """The `url` of its trace in Jaeger or, if that would not work, why it is `absent`."""
        return await trace_link(self._ledger, self.services.stack.jaeger_url, self.id, self.trace_id)

    async def history(self) -> list[Event]:
        """The events so far."""
        events: list[Event] = []
        while more := await self._read_events(events[-1].id if events else _START):
            events += more
        return events

    async def events(
        self, after: str | Event | None = None, timeout: float | None = None
    ) -> AsyncGenerator[Event, None]:
        """Each event as it happens, to the last. `after` is an event, or its id, to resume from."""
        cursor, deadline, outcome = _cursor(after), _deadline(timeout), None
        self._serve()
        while True:
            with self._direct(deadline) as seconds:
                events = await self._read_events(cursor, 0 if outcome is Outcome.OVER else seconds)
            for event in events:
                cursor = event.id
                yield event
                if isinstance(event, Finished):
                    return
                if isinstance(event, ApprovalRequested):
                    await self._ask_callback(event)
            if not events and outcome is Outcome.OVER:
                with self._until(deadline):
                    await self.state()  # This raises if the job is gone.
                return
            if not events:
                outcome = await self._wait(
                    Watch("event", self._ledger.tenant, self.id, cursor), deadline, outcome
                )
            elif time.monotonic() > deadline:
                raise await self._timed_out(deadline)

    async def result(self, timeout: float | None = None) -> JobResult:
        """Wait for the end. After `timeout` seconds this raises TimeoutError, and the job goes on."""
        deadline, outcome = _deadline(timeout), None
        self._serve()
        with self._direct(deadline) as seconds:
            result = await self._ledger.read_result(self.id, seconds)
        while not result:
            watch = Watch("finish", self._ledger.tenant, self.id)
            if self.on_approval or self.callbacks.approvers:
                with self._until(deadline):
                    state = await self.state()
                watch = Watch("request", self._ledger.tenant, self.id, state.request_count)
                for request in state.pending:
                    await self._ask_callback(request)
            outcome = await self._wait(watch, deadline, outcome)
            with self._until(deadline):
                result = await self._ledger.read_result(self.id)
        return self._typed(self._with_ids(result))

    async def approve(self, call_id: str, *, by: str | None = None) -> None:
        await self._decide(call_id, approved=True, reason=None, by=by)

    async def deny(self, call_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """The model gets the reason as the call's result."""
        await self._decide(call_id, approved=False, reason=reason, by=by)

    async def answer(
        self,
        call_id: str,
        output: Any = None,
        *,
        error: str | BaseException | None = None,
        images: Iterable[Image] = (),
    ) -> None:
        """Give its result to a call of one of the caller's tools. `output` is whatever a tool may return."""
        result = await self.services.offload(answer_of, output, error, images)
        state = await self.state()
        if any(request.call_id == call_id for request in state.pending):
            raise UsageError(
                f"Call {call_id} is not waiting for an answer, but for approval. "
                f"Approve or deny it, as with `toolcell approve {call_id}`."
            )
        is_open = any(request.call_id == call_id for request in state.requests)
        if not (is_open and await self._ledger.answer_work(call_id, result)):
            raise UsageError(
                f"Call {call_id!r:.80} is not waiting for an answer. It may have one already. "
                f"Use a `call_id` from the job's `requests`, which `toolcell status {self.id}` also lists."
            )

    async def cancel(self) -> None:
        """End the job, its running tools and its sub-agents. A job that has finished stays as it is."""
        await self._ledger.cancel_job(self.id)

    async def retry(self) -> None:
        """Have a failed or cancelled job go on from where it stopped. None of its calls is repeated."""
        if obstacle := await retry_job(self._ledger, self.id):
            raise UsageError(f"Job {self.id} cannot be retried: {obstacle}.")
        await self.state()
        self._serve()
        if self.services.runs_jobs:
            await self.services.start_roles("orchestrator", "worker")

    async def delete(self) -> list[str]:
        """Cancel the job, and delete it with its events, messages, files and sub-agents.

        Returns the jobs that have continued it. They hold its conversation until they too are gone.
        """
        return await delete_job(self._ledger, self.id)

    async def resume(self) -> None:
        """Run the job on this client's embedded stack, if the one that it was submitted to has ended.

        Waiting for its events or its result does this too.
        """
        if self.services.stack.id:
            self._is_elsewhere = not await self._ledger.adopt_job(self.id)
            if not self._is_elsewhere:
                await self.services.start_roles("orchestrator", "worker")

    def approver_of(self, request: ApprovalRequested) -> OnApproval | None:
        """The job's `on_approval`, or else that of the outermost sub-agent that the request came through."""
        return self.on_approval or self.callbacks.approver_of(request)

    def _serve(self) -> None:
        """Serve the caller's tools. Repeated at each wait, as an earlier event loop may have ended."""
        if self.callbacks.functions:
            answering.serve(self.services, self.id, self.callbacks.functions)

    async def _read_events(self, after: str, wait_seconds: float = 0) -> list[Event]:
        events = await self._ledger.read_events(self.id, after, wait_seconds)
        if events and isinstance(last := events[-1], Finished):
            events[-1] = last.model_copy(update={"result": self._with_ids(last.result)})
        return events

    def _with_ids(self, result: JobResult) -> JobResult:
        return result.model_copy(update={"job_id": self.id, "trace_id": self.trace_id})

    @contextmanager
    def _until(self, deadline: float) -> Iterator[None]:
        """Keeps an outage of Redis from outlasting the caller's timeout."""
        try:
            with giving_up_at(deadline):
                yield
        except UnreachableError as error:
            if time.monotonic() < deadline:
                raise
            raise JobTimeoutError(f"Job {self.id} could not be read in time. {error}") from None

    @contextmanager
    def _direct(self, deadline: float) -> Iterator[float]:
        most_seconds = max(0, min(_BLOCK_SECONDS, deadline - time.monotonic()))
        with self._until(deadline), self._ledger.mailbox.direct(most_seconds) as seconds:
            yield seconds

    async def _wait(self, watch: Watch, deadline: float, last: object) -> bytes | Outcome:
        """`last` is the outcome of the wait before this, if there was one."""
        on_check = self._check_progress if self.services.on_waiting or self.services.stack.id else None
        with self._until(deadline):
            if on_check and last is None:
                await on_check()
            outcome = await self._ledger.wait_for(watch, on_check, deadline)
        if outcome is None:
            raise await self._timed_out(deadline)
        return outcome

    async def _timed_out(self, deadline: float) -> TimeoutError:
        with self._until(deadline):
            activity = (await self.state()).activity
        error = JobTimeoutError(f"Job {self.id} is {activity}.")
        error.activity = activity
        return error

    async def _check_progress(self) -> None:
        """When no event comes: report why, and take the job over if its embedded stack has ended."""
        state = await self.state()
        if state.summary.status.finished:
            return
        if self.services.on_waiting:
            self.services.on_waiting(str(state.waiting or ""))
        if state.has_work or not (state.pending or state.requests):
            was_elsewhere = self._is_elsewhere
            await self.resume()
            if was_elsewhere and not self._is_elsewhere:  # Its stack's other jobs are orphans too.
                self._ledger.mailbox.check_all()

    async def _ask_callback(self, request: ApprovalRequested) -> None:
        if not ((approver := self.approver_of(request)) and await self._find_pending(request.call_id)):
            return
        approved, reason = await ask_approver(approver, request)
        try:
            await self._decide(request.call_id, approved=approved, reason=reason, by=None)
        except UsageError:  # Someone else may have decided meanwhile, or the call may have ended.
            if await self._find_pending(request.call_id):
                raise

    async def _find_pending(self, call_id: str) -> ApprovalRequested | None:
        return next((request for request in await self.pending() if request.call_id == call_id), None)

    async def _decide(self, call_id: str, *, approved: bool, reason: str | None, by: str | None) -> None:
        check_fields("decision", [("reason", reason), ("by", by)])
        if not (request := await self._find_pending(call_id)):
            if any(each.call_id == call_id for each in await self.requests()):
                raise UsageError(
                    f"Call {call_id} is not waiting for a decision, but for its result. "
                    f"Answer it, as with `toolcell answer {call_id} OUTPUT`."
                )
            raise UsageError(
                f"Call {call_id[:80]!r} is not waiting for a decision. "
                f"Use a `call_id` from the job's `pending`, which `toolcell status {self.id}` also lists."
            )
        decision = ApprovalDecided(
            call_id=call_id,
            name=request.name,
            arguments=request.arguments,
            approved=approved,
            reason=reason,
            by=by or _user_name(),
        )
        await self._ledger.decide(decision)

    def _typed(self, result: JobResult) -> JobResult:
        """The orchestrator checked the answer against its schema. The type's own validators run here."""
        if self._output_type in (None, str) or not result.ok:
            return result
        try:
            output = TypeAdapter(self._output_type).validate_json(to_json(result.output))
        except ValidationError as error:
            return result.model_copy(update={"finish_reason": FinishReason.ERROR, "error": str(error)})
        return result.model_copy(update={"output": output})


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + (math.inf if timeout is None else timeout)


def _cursor(after: str | Event | None) -> str:
    cursor = _START if after is None else after if isinstance(after, str) else after.id
    if not re.fullmatch(EVENT_ID_PATTERN, cursor):
        raise UsageError(f"{cursor[:40]!r} is not an event's id, which looks like 1798869600000-0.")
    return cursor


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unknown"
