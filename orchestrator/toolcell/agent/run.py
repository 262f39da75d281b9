"""Following a job that `Agent.stream` has started."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Self

from toolcell.agent.deadline import Deadline
from toolcell.client.blocking import Job
from toolcell_proto.errors import ToolcellError
from toolcell_proto.events import ApprovalRequested, Event, Finished, ToolRequested
from toolcell_proto.jobs import FinishReason, JobResult

log = logging.getLogger(__name__)


class Run(AbstractContextManager["Run"]):
    """A job that someone is following. It is cancelled if they stop, or at its deadline."""

    def __init__(self, job: Job, deadline: Deadline, agent: object) -> None:
        self.job = job
        self._deadline = deadline
        self._agent = agent  # Kept alive, because its client and embedded stack end with it.
        self._activity_at_deadline = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Event]:
        try:
            with self._deadline.timer(self._time_out):
                for event in self.job.events():
                    if self._activity_at_deadline and _is_cancellation(event):
                        outcome = f"Job {self.job.id} was cancelled"
                        raise self._deadline.missed(outcome, self._activity_at_deadline)
                    yield event
        except BaseException:
            self.cancel()
            raise

    def result(self) -> JobResult:
        job = self.job
        for event in self:
            if isinstance(event, ApprovalRequested) and not job.inner.approver_of(event) and job.pending:
                log.warning("%s waits for on_approval= or `toolcell approve %s`.", event.name, event.call_id)
            if isinstance(event, ToolRequested) and event.full_name not in job.inner.callbacks.functions:
                log.warning(
                    "%s has no function, and waits for job.answer(%r, ...).", event.name, event.call_id
                )
        return job.result()

    def cancel(self) -> None:
        self.job.cancel()

    def _time_out(self) -> None:
        with suppress(ToolcellError):  # The thread that follows the job meets the same fault, and raises it.
            state = self.job.state()
            if not state.summary.status.finished:
                self._activity_at_deadline = state.activity
                self.cancel()


def _is_cancellation(event: Event) -> bool:
    return isinstance(event, Finished) and event.result.finish_reason is FinishReason.CANCELLED
