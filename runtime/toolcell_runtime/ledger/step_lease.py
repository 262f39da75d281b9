"""An orchestrator's hold on a job, for one step of its loop."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from toolcell_proto.calls import Call
from toolcell_proto.errors import UnavailableError
from toolcell_proto.events import Event, Finished, Started, StepFinished, StepStarted, Summarised
from toolcell_proto.jobs import FinishReason, JobResult, JobSpec, JobStatus, OutsideCall, Usage
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.history import PAGE, Histories
from toolcell_runtime.ledger.lease import Lease
from toolcell_runtime.ledger.records import job_fields, outside_fields, work_fields
from toolcell_runtime.ledger.replies import StepReply, StreamEntry, parse
from toolcell_runtime.ledger.script import key, present
from toolcell_runtime.ledger.values import Account

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobRecord:
    spec: JobSpec
    messages: Sequence[bytes]
    """The model's history: JSON objects, of which an item may hold several with commas between them."""
    turn: Sequence[Event]
    """The events since the last commit that had messages, that commit's own included."""
    inherited: Sequence[Event]
    """Until the job's first reply: the last turn of the job that it continues."""
    finished: bool
    usage: Usage = field(default_factory=Usage)
    """Of the job's own requests. Unlike the events' total, it has those that failed since."""
    totals: Sequence[Usage] = ()
    """What the job has spent with its sub-agents, and then the same for each job above it."""
    summary: bytes | None = None
    """It stands for all that came before `messages`."""
    progress: bytes | None = None
    """How far this step has come with a new summary."""


class StepLease(Lease):
    _spec: JobSpec | None = None
    _agents_usage = Usage()

    def read(self) -> JobRecord | None:
        """None if the lease is lost or the job cannot be read. Of a finished job, only the spec is read."""
        return self._try_reading(self._read())

    def begin_request(self, step: int, requests_per_minute: float | None = None) -> bool:
        """Whether the model may be asked now. If not, the step is over, and comes again when it may.

        The first time that it may, the step is announced with `StepStarted`.
        """
        allowed = self._run(
            "begin_request",
            event=self._pack_event(StepStarted(step=step)),
            interval_ms=requests_per_minute and 60_000 / requests_per_minute,
        )
        self.delayed = not allowed
        return bool(allowed)

    def report_usage(self, total: Usage) -> None:
        """The job's own total, with a request that no commit has yet."""
        self._run("report_usage", usage=total.model_dump_json())

    def postpone(self, seconds: float, reason: str, *events: Event, pause_model: bool = False) -> None:
        """End the step, to come again with one more in `failures`. `pause_model` holds other jobs too."""
        self.delayed = True
        encoded = list(map(self._pack_event, events))
        self._run("postpone", seconds=seconds, reason=reason, events=encoded, pause_model=pause_model)

    def save_summary(self, event: Event, progress: bytes, summary: bytes | None = None) -> bool:
        """Record a summary, or progress towards one, and keep the step. False if the step is over."""
        self.failures = 0
        parts = {"progress": self._pack(progress), "summary": summary and self._pack(summary)}
        return bool(self._run("save_summary", event=self._entry(event), **parts))

    def commit(
        self,
        events: Sequence[Event] = (),
        messages: Sequence[bytes] = (),
        calls: Sequence[Call | OutsideCall] = (),
    ) -> bool:
        """Record the step, all or nothing. False if the lease was lost.

        After `Finished` the job is over, and the lease holds until `release`. Otherwise the next step comes
        when every `ApprovalRequested` is decided, or else when all `calls` have results, or else at once.
        """
        # The history repeats the prompt and the reply's text, which the store then holds once.
        texts = [
            self._spec and self._spec.prompt,
            *(event.text for event in events if isinstance(event, StepFinished)),
        ]
        work = list(map(self._work, calls))
        packed = [self._pack(message, *texts) for message in messages]
        return bool(self._run("commit", events=list(map(self._entry, events)), messages=packed, calls=work))

    def release(self) -> None:
        """End the last step of a finished job, and move its records to the store if they are large."""
        if self._run("release", store=self._values.store_id) == 0:
            try:
                archive = run_now(Histories(self._values).store_archive(self._account))
            except UnavailableError as error:
                log.warning("Job %s stays in Redis. %s", self.id, error)
                archive = None
            self._run("release", archive=archive)

    async def _read(self) -> JobRecord | None:
        if (reply := self._run("read_step")) is None:
            return None
        step, histories = parse(StepReply, reply), Histories(self._values)
        spec = JobSpec.model_validate_json((await self._values.unpack([step.spec]))[0])
        self._spec, self._agents_usage = spec, Usage.model_validate_json(step.agents_usage)
        if step.finished:
            return JobRecord(spec, (), (), (), finished=True)
        context = await histories.read_context(self.id, step.messages)
        return JobRecord(
            spec,
            context.messages,
            await histories.parse_events(await self._read_turn(step), "0-0"),
            await histories.read_events(*step.inherited) if spec.after and step.inherited else (),
            finished=False,
            summary=context.summary,
            progress=context.progress,
            usage=Usage.model_validate_json(step.usage),
            totals=list(map(Usage.model_validate_json, step.totals)),
        )

    async def _read_turn(self, step: StepReply) -> list[StreamEntry]:
        entries, page = list(step.turn), step.turn
        starts, ends = [None, *step.skipped[1::2]], [*step.skipped[::2], "+"]
        for start, end in zip(starts, ends, strict=True):
            while start or len(page) == PAGE:
                read = ("XRANGE", key("job", self.id, "events"), start or b"(" + page[-1][0], end)
                page, start = await self._values.send((*read, "COUNT", PAGE)), None
                entries += page
        return entries

    def _work(self, call: Call | OutsideCall) -> dict[str, Any]:
        if isinstance(call, Call):
            return {
                "id": call.id,
                "work": present(**work_fields(call)._asdict(), payload=self._pack_call(call)),
            }
        return present(id=call.id, work=outside_fields(call), agent=call.job and self._sub_agent(call.job))

    def _sub_agent(self, job: JobSpec) -> dict[str, Any]:
        started = Started(prompt=job.prompt).model_dump_json(exclude={"id"})
        return {
            "job": job.id,
            "fields": job_fields(job),
            "spec": self._pack_for(job.id, job.model_dump_json(), job.prompt, job.context),
            "event": self._pack_for(job.id, started, job.prompt),
        }

    def _answer(self, result: JobResult) -> bytes | None:
        """For the job's parent, if it has one."""
        if not (self._spec and self._spec.parent_id):
            return None
        answer = result.as_call_result(is_structured=self._spec.agent.output_schema is not None)
        return self._pack_for(self._spec.parent_id, answer.model_dump_json(exclude_defaults=True))

    def _pack_for(self, job_id: str, record: str, *shared: Any) -> bytes:
        account = Account(job_id, self._account.tenant)
        return self._wait_for_room(lambda: self._values.pack(account, record, shared))

    def _entry(self, event: Event) -> dict[str, Any]:
        """An event, with the few fields that the script acts on."""
        if isinstance(event, Finished):
            result = event.result.model_copy(update={"usage": event.result.usage + self._agents_usage})
            return present(
                json=self._pack_event(Finished(result=result)),
                status=_final_status(result.finish_reason),
                answer=self._answer(result),
            )
        return present(
            json=self._pack_event(event),
            type=event.type,
            call_id=getattr(event, "call_id", None),
            name=getattr(event, "name", None),
            usage=event.usage.model_dump_json() if isinstance(event, StepFinished | Summarised) else None,
        )


def _final_status(reason: FinishReason) -> JobStatus:
    statuses = {FinishReason.STOP: JobStatus.SUCCEEDED, FinishReason.CANCELLED: JobStatus.CANCELLED}
    return statuses.get(reason, JobStatus.FAILED)
