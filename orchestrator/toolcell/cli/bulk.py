"""Many jobs at once: a JSON Lines file in, a group's progress, and JSON Lines out."""

import hashlib
import json as jsonlib
import os
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from toolcell.agent import Agent
from toolcell.cli import console
from toolcell.cli.client import CommandClient
from toolcell.cli.follow import explain_approvals
from toolcell.cli.lines import numbered_lines, parse_line, progress_bar, show_wait
from toolcell.client.blocking import Client
from toolcell.client.checks import check_context, check_label, check_prompt
from toolcell.timeline.outcomes import cause_of
from toolcell_proto.errors import KeyClashError, NotFoundError, UsageError
from toolcell_proto.jobs import JobStatus

MAX_LINES = 1_000_000
_REFRESH_SECONDS = 0.25
_QUIET_SECONDS = 2
_MAX_EXPLAINED = 5  # Jobs of each status, and causes of failure.
_MAX_FAILURES_READ = 1000


class Line(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    prompt: str
    key: str | None = None
    context: dict[str, Any] = Field(default_factory=dict)
    files: list[Path] = Field(default_factory=list)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.model_extra or {}


def read_lines(path: Path, group: str) -> list[Line]:
    """Every job in the file, each with a key. One bad line refuses them all."""
    lines: dict[str, Line] = {}
    seen: Counter[str] = Counter()
    texts = list(islice(numbered_lines(path), MAX_LINES + 1))
    if len(texts) > MAX_LINES:
        raise UsageError(f"{path} holds over {MAX_LINES:,} jobs. Split it. Nothing was submitted.")
    for number, text in texts:
        try:
            line = _parse(text)
            if line.key is None:
                # By content and not by position, so that adding a line does not resubmit those after it.
                content = jsonlib.dumps([group, line.model_dump(mode="json")], sort_keys=True)
                digest = hashlib.sha256(content.encode()).hexdigest()[:32]
                seen[digest] += 1
                line.key = f"{digest}-{seen[digest]}"
            if line.key in lines:
                raise UsageError(f"An earlier line has the key {line.key!r}, so this one would not run.")
            line.files = [path.parent / file for file in line.files]
            # Path.exists raises for a name that is too long, or a folder that may not be read.
            if missing := next((file for file in line.files if not os.path.exists(file)), None):  # noqa: PTH110
                raise UsageError(f"There is no file {console.one_line(str(missing), 500)}.")
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error} Nothing was submitted.") from None
        lines[line.key] = line
    if not lines:
        raise UsageError(f'{path} holds no jobs. Write one a line, as in {{"prompt": "What is 15 + 27?"}}.')
    return list(lines.values())


def submit_lines(
    client: CommandClient,
    agent: Agent,
    lines: Sequence[Line],
    group: str,
    files: Sequence[Path],
    after: str | None,
    *,
    json: bool,
) -> None:
    if others := list(dict.fromkeys(name for line in lines for name in line.metadata)):
        names = console.one_line(", ".join(others), 200)
        console.note(f'These fields go only to the export, under "metadata": {names}.', dim=True)
    before = sum(client.counts(group=group).values())
    clashes: list[str] = []
    with progress_bar() as bar:
        submitter = Client.over(client.services.telling(partial(show_wait, bar)))
        task = bar.add_task("", total=len(lines))
        for done, line in enumerate(lines):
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
                clashes.append(str(clash))
    added = sum(client.counts(group=group).values()) - before
    if clashes:
        raise KeyClashError(
            f"Submitted {added} jobs, but not {len(clashes)} for which {group} has different ones. To run "
            f"those, name a new group. The first: {clashes[0]}"
        )
    known = len(lines) - added
    summary = f"Submitted {added} jobs to {group}; {known} had been submitted before."
    console.show_either(json, {"group": group, "submitted": added, "already_submitted": known}, summary)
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


def export_results(records: Iterable[dict[str, Any]], path: Path, *, json: bool) -> None:
    """One line a job. A job that has not finished has no result yet."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise UsageError(f"An export is JSON Lines. Name the file {path.with_suffix('.jsonl')}.")
    counts = {"exported": 0, "unfinished": 0}

    def as_line(record: dict[str, Any]) -> str:
        counts["exported"] += 1
        counts["unfinished"] += not JobStatus(record["status"]).finished
        if "prompt" not in record:
            console.note(f"Job {record['job_id']} cannot be read. {record['error']}", color="yellow")
        return console.as_json(record, ascii_only=True)

    if str(path) == "-":
        for record in records:
            console.show(as_line(record))
        return
    try:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{as_line(record)}\n" for record in records)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    if json:
        console.show_json(counts)
    else:
        unfinished = counts["unfinished"] or "none"
        console.note(f"Wrote {counts['exported']} jobs to {path}, {unfinished} of them unfinished.", dim=True)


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
    console.note(f"To have them go on: toolcell retry --group {shlex.quote(group)}", dim=True)


def _resume_group(client: CommandClient, group: str) -> None:
    if client.stack.id:
        for status in (JobStatus.RUNNING, JobStatus.QUEUED):
            for job in reversed(client.jobs(group=group, status=status)):
                job.resume()


def _parse(text: str) -> Line:
    value = parse_line(text)
    if not isinstance(value, str | dict):
        raise UsageError('A line is a JSON string, or an object with "prompt".')
    try:
        line = Line.model_validate({"prompt": value} if isinstance(value, str) else value)
    except ValidationError as error:
        faults = "; ".join(f'"{fault["loc"][0]}": {fault["msg"].lower()}' for fault in error.errors()[:3])
        found = console.one_line(", ".join(value), 200) or "none"
        raise UsageError(f"{faults}. The line's fields: {found}.") from None
    if isinstance(value, dict) and "" in value.get("files", ()):  # It would mean the whole folder.
        raise UsageError('"files" holds an empty path. Leave it out.')
    check_prompt(line.prompt)
    check_context(line.context)
    check_context(line.metadata, "metadata")
    if line.key is not None:
        check_label("key", line.key)
    return line
