"""A job's timeline over HTTP.

A watcher asks again and again for what has changed, and so holds no connection. The server keeps the
timelines that were read lately, so each request reads only the job's new events. Any server gives the
same answer, since a watcher's place is the id of an event.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Query, Request
from pydantic import ConfigDict

from toolcell.client.job import AsyncJob
from toolcell.server.routing import Job, new_router
from toolcell.server.search import JobRow, describe_job
from toolcell.timeline.entries import Entry
from toolcell.timeline.timeline import START, Timeline, order_of
from toolcell_proto.calls import Image
from toolcell_proto.errors import NotFoundError
from toolcell_proto.events import EVENT_ID_PATTERN
from toolcell_proto.message import Message
from toolcell_runtime.ledger.progress import Progress, read_progress

MAX_PART_CHARS = 20_000
_PAGE_CHARS = 1_000_000
_ENTRY_CHARS = 1000  # About what an entry takes beside its text.
_KEPT_SECONDS = 30
_KEPT_TIMELINES = 32
_EVENT_ID = EVENT_ID_PATTERN.strip("^$")
# While there is more, a place also names the event at which its reader last got the open entries.
_PLACE_PATTERN = f"^{_EVENT_ID}(_{_EVENT_ID})?$"

router = new_router("jobs")


class TimelinePage(Message):
    model_config = ConfigDict(use_attribute_docstrings=True)

    job: JobRow
    entries: list[Entry]
    """Those that have ended since `after`, and then, unless there are `more`, all that are open."""
    next: str
    """Pass it as `after`."""
    more: bool
    now_ms: int


@dataclass
class _Kept:
    timeline: Timeline
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.TimerHandle | None = None


class Timelines:
    def __init__(self) -> None:
        self._kept: dict[object, _Kept] = {}
        """The least recently read comes first."""

    async def read(self, job: AsyncJob) -> tuple[Timeline, Progress]:
        """The timeline up to the very event at which the progress was read, so that the two agree."""
        kept = self._keep(job)
        async with kept.lock:
            timeline, progress = kept.timeline, await read_progress(job.services.ledger, job.id)
            await _read_events(job, timeline, timeline.last_event_id, progress.last_event_id)
        return timeline, progress

    def _keep(self, job: AsyncJob) -> _Kept:
        # A job with a key gets the id of an expired one with that key, so the id alone is not enough.
        key = job.services.ledger.tenant, job.id, job.summary.created
        kept = self._kept[key] = self._drop(key) or _Kept(Timeline(job.id, MAX_PART_CHARS))
        kept.expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._drop, key)
        if len(self._kept) > _KEPT_TIMELINES:
            self._drop(next(iter(self._kept)))
        return kept

    def _drop(self, key: object) -> _Kept | None:
        if (kept := self._kept.pop(key, None)) and kept.expiry:
            kept.expiry.cancel()
        return kept


@router.get("/jobs/{job_id}/timeline")
async def read_timeline(
    request: Request,
    job: Job,
    after: Annotated[str, Query(pattern=_PLACE_PATTERN, description="The last answer's `next`.")] = START,
) -> TimelinePage:
    """The job's steps and calls, each with its state, its text and where its time went."""
    timeline, progress = await _timelines(request).read(job)
    reached, seen = after.partition("_")[0], after.rpartition("_")[2]
    entries, chars, more = [], 0, False
    for track in timeline.closed_since(reached):
        if more := chars > _PAGE_CHARS and track.last_event_id != reached:
            break
        entries.append(track.entry())
        chars, reached = chars + track.chars + _ENTRY_CHARS, track.last_event_id
    if more:
        reached += f"_{seen}"
    else:
        entries += timeline.open_entries(progress.work, seen)
        reached = timeline.last_event_id
    row = await describe_job(job, progress)
    return TimelinePage(job=row, entries=entries, next=reached, more=more, now_ms=time.time_ns() // 1_000_000)


@router.get("/jobs/{job_id}/timeline/{entry_id}")
async def read_entry(request: Request, job: Job, entry_id: str) -> Entry:
    """One entry with nothing cut, and with its pictures."""
    timeline, progress = await _timelines(request).read(job)
    if not (track := timeline.track(entry_id)):
        raise NotFoundError(f"Job {job.id} has no entry {entry_id[:80]!r}.")
    entry, whole = (
        track.entry(next((work for work in progress.work if work.id == entry_id), None)),
        Timeline(job.id),
    )
    if entry.image_count or any(part.cut for part in entry.parts or ()):
        await _read_events(job, whole, _just_before(track.first_event_id), track.last_event_id)
    if not (uncut := whole.track_begun_by(track.first_event_id)):  # A step's id depends on earlier events.
        return entry
    images = uncut.images
    if entry.kind == "prompt":
        images = tuple(part for part in (await job.spec()).prompt_parts if isinstance(part, Image))
    return entry.model_copy(update={"parts": uncut.entry().parts, "images": images})


def _timelines(request: Request) -> Timelines:
    timelines: Timelines = request.app.state.timelines
    return timelines


async def _read_events(job: AsyncJob, timeline: Timeline, after: str, until: str) -> None:
    last = order_of(until)
    while order_of(after) < last and (events := await job.services.ledger.read_events(job.id, after)):
        for event in events:
            if order_of(event.id) <= last:
                timeline.add(event)
        after = events[-1].id


def _just_before(event_id: str) -> str:
    milliseconds, number = order_of(event_id)
    return f"{milliseconds}-{number - 1}" if number else f"{milliseconds - 1}-{10**15}"
