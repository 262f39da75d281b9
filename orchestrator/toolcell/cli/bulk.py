"""Submitting many jobs to a group, and watching the group until it finishes."""

import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import typer

from toolcell.agent import Agent
from toolcell.cli import console
from toolcell.cli.client import CommandClient
from toolcell.cli.follow import explain_approvals
from toolcell.cli.job_lines import Line
from toolcell.cli.lines import progress_bar, show_wait
from toolcell.client.blocking import Client
from toolcell.timeline.outcomes import cause_of
from toolcell_proto.errors import KeyClashError, NotFoundError, ToolcellError
from toolcell_proto.jobs import JobStatus

_REFRESH_SECONDS = 0.25
_QUIET_SECONDS = 2
_MAX_EXPLAINED = 5  # Jobs of each status, and causes of failure.
_MAX_FAILURES_READ = 1000


def submit_lines(
    client: CommandClient,
    agent: Agent,
    lines: Mapping[int, Line],
    group: str,
    files: Sequence[Path],
    after: str | None,
    *,
    json: bool,
) -> None:
    if others := list(dict.fromkeys(name for line in lines.values() for name in line.other_fields)):
        names = console.one_line(", ".join(others), 200)
        console.note(f'These fields go only to the export, under "metadata": {names}.', dim=True)
    before = sum(client.counts(group=group).values())
    clashes: list[str] = []
    with progress_bar() as bar:
        submitter = Client.over(client.services.telling(partial(show_wait, bar)))
        task = bar.add_task("", total=len(lines))
        for done, (number, line) in enumerate(lines.items()):
            bar.update(task, completed=done, description="submitting")
            options: dict[str, Any] = {
                "files": [*files, *line.files],
                "context": line.context,
                "metadata": line.metadata,
                "key": line.key,
            }
            try:
                submitter.submit(agent, line.prompt, after=after, group=group, key_scope="group", **options)
            except KeyClashError as clash:
                clashes.append(f"Line {number} was submitted before as {clash.earlier or 'a different job'}.")
            except (KeyboardInterrupt, ToolcellError):
                place = f"job {done + 1} of {len(lines)}"
                console.note(f"Stopped at {place}. Submitting the file again adds only the rest.", "yellow")
                raise
    counts = client.counts(group=group)
    added = sum(counts.values()) - before
    submitted = f"Submitted {console.counted(added, 'job')} to {group}"
    if clashes:
        raise KeyClashError(
            f"{submitted}, and refused {console.counted(len(clashes), 'line')}. {clashes[0]} "
            'To run a refused line, give it a new "key", or name a new group.'
        )
    known = len(lines) - added
    summary = f"{submitted}; {known} had been submitted before."
    console.show_either(json, {"group": group, "submitted": added, "already_submitted": known}, summary)
    if any(count and not status.finished for status, count in counts.items()):
        client.note_if_nothing_runs(f"--group {shlex.quote(group)}")


def watch_group(client: CommandClient, group: str, *, json: bool) -> None:
    client.check_group(group)
    explained: set[str] = set()
    with progress_bar() as bar:
        task, shown, quiet_since = bar.add_task(""), None, 0.0
        while True:
            counts = client.counts(group=group)
            total, done = sum(counts.values()), sum(n for status, n in counts.items() if status.finished)
            summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
            bar.update(task, total=total, completed=done, description=summary)
            if not total:
                raise NotFoundError(f"The jobs of {group!r} have been deleted, or have expired.")
            if done == total:
                break
            if counts != shown and json:
                console.show_json(counts)
            if counts != shown and shown is not None:
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > _QUIET_SECONDS:
                _resume_group(client, group)
                if shown is not None:
                    _explain_waits(client, group, explained)
                quiet_since = time.monotonic()
            shown = counts
            time.sleep(_REFRESH_SECONDS)
    console.show_either(json, counts, summary)
    if counts[JobStatus.FAILED]:
        _explain_failures(client, group, counts[JobStatus.FAILED])
    raise typer.Exit(0 if counts[JobStatus.SUCCEEDED] == total else 1)


def _explain_waits(client: CommandClient, group: str, explained: set[str]) -> None:
    """Say, once each, why a group is not moving: an approval, a missing role or a rate limit."""
    for status in (JobStatus.WAITING, JobStatus.QUEUED, JobStatus.RUNNING):
        for job in client.jobs(group=group, status=status, limit=_MAX_EXPLAINED):
            state = job.state()
            explain_approvals([request for request in state.pending if request.call_id not in explained])
            explained.update(request.call_id for request in state.pending)
            if state.waiting and not state.pending and str(state.waiting) not in explained:
                explained.add(str(state.waiting))
                console.note(f"Job {job.id} is {state.waiting}.", dim=True)


def _explain_failures(client: CommandClient, group: str, count: int) -> None:
    jobs = client.jobs(group=group, status=JobStatus.FAILED, limit=_MAX_FAILURES_READ)
    causes = Counter(cause_of(failure) for job in jobs if (failure := client.failure_of(job.id)))
    if count > len(jobs):
        console.note(f"Of the newest {len(jobs):,} that failed:")
    for cause, times in causes.most_common(_MAX_EXPLAINED):
        console.note(f"{times:,} failed: {console.one_line(str(cause), 200)}", color="red")
    console.note(f"To retry them: toolcell retry --group {shlex.quote(group)}", dim=True)


def _resume_group(client: CommandClient, group: str) -> None:
    """Have this command's embedded stack take over the jobs that no other stack is running."""
    if client.stack.id:
        for status in (JobStatus.RUNNING, JobStatus.QUEUED):
            for job in reversed(client.jobs(group=group, status=status)):
                job.resume()
