"""Finding jobs, and the calls that wait for a person. No request's work grows with the number of jobs."""

import asyncio
import re
import unicodedata
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from fastapi import Query
from pydantic import ConfigDict

from toolcell.client.job import AsyncJob
from toolcell.server.limits import MAX_JOBS_PER_PAGE
from toolcell.server.routing import Client, new_router
from toolcell.timeline.entries import Entry
from toolcell.timeline.outcomes import cause_of
from toolcell.timeline.timeline import Timeline
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.events import Event
from toolcell_proto.jobs import JobStatus
from toolcell_proto.message import Message
from toolcell_runtime.ledger.progress import Progress, read_progress
from toolcell_runtime.ledger.status import JobSummary

MAX_SEARCHED = 2000
_ACCENTS = re.compile(r"[\u0300-\u036f]")
_LEAST_ID_CHARS = 6  # A shorter number would begin some random id by chance.
_READ_AT_ONCE = 200  # Redis serves nobody else during one reading.

router = new_router("jobs")

Limit = Annotated[int, Query(ge=1, le=MAX_JOBS_PER_PAGE)]


class JobRow(JobSummary):
    model_config = ConfigDict(use_attribute_docstrings=True)

    waiting: str | None = None
    """Completes "waiting for"."""
    stalled: bool = False
    """No role serves the queue in which its work waits."""
    cause: str | None = None
    """Why it failed."""


class Found(Message):
    model_config = ConfigDict(use_attribute_docstrings=True)

    jobs: list[JobRow]
    counts: dict[JobStatus, int]
    """Of all the jobs of the group, or of the tenant."""
    searched: int
    """How many jobs were looked at."""
    searched_back_to: datetime | None
    next: str | None
    """Pass it as `before` to go on. Null once the oldest job has been looked at."""


class WaitingJob(Message):
    job: JobSummary
    calls: list[Entry]


class Inbox(Message):
    jobs: list[WaitingJob]
    total: int


@router.get("/search")
async def search_jobs(
    client: Client,
    q: Annotated[str, Query(max_length=200, description="Words in the title, group, model, key or id.")] = "",
    status: JobStatus | None = None,
    group: str | None = None,
    before: Annotated[str | None, Query(description="The `next` of the previous answer.")] = None,
    limit: Limit = 50,
) -> Found:
    """Jobs, newest first, each with why it waits or failed. One request looks at 2,000 jobs at most."""
    words, group = _fold(q).split(), group or None
    found: list[AsyncJob] = []
    searched, last, has_more = 0, None, True
    while has_more and len(found) < limit and searched < MAX_SEARCHED:
        size = _READ_AT_ONCE if words else limit
        page = await client.jobs(
            status=status, group=group, before=last.id if last else before or None, limit=size + 1
        )
        for number, last in enumerate(page[:size], start=1):
            searched, has_more = searched + 1, number < len(page)
            found += [last] if _matches(last.summary, words) else []
            if len(found) == limit:
                break
        has_more = has_more and bool(page)
    if len(words) == 1 and not (found or before or status or group):
        with suppress(UsageError):  # An id is found however old its job is.
            found, has_more = [await client.job(words[0])], False
    return Found(
        jobs=await asyncio.gather(*map(describe_job, found)),
        counts=await client.counts(group=group),
        searched=searched,
        searched_back_to=last.summary.created if last else None,
        next=last.id if last and has_more else None,
    )


@router.get("/inbox")
async def read_inbox(client: Client, limit: Limit = 50) -> Inbox:
    """The calls that wait for a decision or an answer, in the newest `limit` jobs that have any."""
    jobs = await client.jobs(status=JobStatus.WAITING, limit=limit)
    waiting = [each for each in await asyncio.gather(*map(_waiting_calls, jobs)) if each.calls]
    return Inbox(jobs=waiting, total=(await client.counts())[JobStatus.WAITING])


async def describe_job(job: AsyncJob, progress: Progress | None = None) -> JobRow:
    if not progress and job.summary.status in (JobStatus.SUCCEEDED, JobStatus.CANCELLED):
        return JobRow(**dict(job.summary))
    try:
        summary, work, _, failure = progress or await read_progress(job.services.ledger, job.id)
        stalled = next((each.waiting for each in work if each.stranded and not each.embedded), None)
        waiting = stalled or (None if summary.finished else await job.waiting())
    except NotFoundError:  # It has just been deleted.
        return JobRow(**dict(job.summary))
    return JobRow(
        **dict(summary),
        waiting=waiting.reason if waiting else None,
        stalled=bool(stalled),
        cause=cause_of(failure) if failure else None,
    )


def _matches(job: JobSummary, words: list[str]) -> bool:
    text, key = _fold(f"{job.title}\n{job.group or ''}\n{job.model}"), _fold(job.key or "").split()
    return all(
        word in text or word in key or (len(word) >= _LEAST_ID_CHARS and job.id.startswith(word))
        for word in words
    )


def _fold(text: str) -> str:
    """Without case or accents."""
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold()))


async def _waiting_calls(job: AsyncJob) -> WaitingJob:
    timeline = Timeline(job.id)
    with suppress(NotFoundError):
        state = await job.state()
        requests: list[Event] = [*state.pending, *state.requests]
        for request in requests:
            timeline.add(request)
    return WaitingJob(job=job.summary, calls=timeline.entries())
