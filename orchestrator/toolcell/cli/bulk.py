"""Many jobs at once: a JSON Lines file in, a group's progress, and JSON Lines out."""

import hashlib
import json as jsonlib
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from toolcell.agent import Agent
from toolcell.cli import console
from toolcell.cli.follow import result_record
from toolcell.cli.options import note_if_nothing_runs
from toolcell.client.blocking import Client, Job
from toolcell.client.checks import check_context, check_label, check_prompt
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.jobs import JobStatus
from toolcell_proto.limits import MAX_PROMPT_BYTES, MB

MAX_LINES = 1_000_000
_MAX_LINE_LENGTH = 2 * MAX_PROMPT_BYTES
_REFRESH_SECONDS = 0.25


class Line(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    prompt: str
    key: str | None = None
    context: dict[str, Any] = Field(default_factory=dict)
    files: list[Path] = Field(default_factory=list)


def read_lines(path: Path, group: str) -> list[Line]:
    """Every job in the file, each with a key. One bad line refuses them all."""
    lines: dict[str, Line] = {}
    seen: Counter[str] = Counter()
    for number, text in _numbered_lines(path):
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
            if len(lines) == MAX_LINES:
                raise UsageError(f"A file may hold {MAX_LINES:,} jobs. Split it.")
            line.files = [path.parent / file for file in line.files]
            if missing := next((file for file in line.files if not file.exists()), None):
                raise UsageError(f"There is no file {missing}.")
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error} Nothing was submitted.") from None
        lines[line.key] = line
    if not lines:
        raise UsageError(f'{path} holds no jobs. Write one a line, as in {{"prompt": "What is 15 + 27?"}}.')
    return list(lines.values())


def submit_lines(
    client: Client,
    agent: Agent,
    lines: Sequence[Line],
    group: str,
    files: Sequence[Path],
    after: str | None,
    *,
    json: bool,
) -> None:
    before = sum(client.counts(group=group).values())
    with _progress_bar() as bar:
        for line in bar.track(lines, description="submitting"):
            options: dict[str, Any] = {
                "context": line.context,
                "key": line.key,
                "group": group,
                "after": after,
            }
            client.submit(agent, line.prompt, files=[*files, *line.files], **options)
    added = sum(client.counts(group=group).values()) - before
    if json:
        console.show_json({"group": group, "submitted": added, "already_submitted": len(lines) - added})
    else:
        console.show(f"Submitted {added} jobs to {group}; {len(lines) - added} had been submitted before.")
    note_if_nothing_runs(client, f"--group {shlex.quote(group)}")


def watch_group(client: Client, group: str, *, json: bool) -> None:
    if not any(client.counts(group=group).values()):
        raise NotFoundError(f"There are no jobs in the group {group!r}.")
    with _progress_bar() as bar:
        task, shown, quiet_since = bar.add_task(""), None, 0.0
        while True:
            counts = client.counts(group=group)
            total, done = sum(counts.values()), sum(n for status, n in counts.items() if status.finished)
            summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
            bar.update(task, total=total, completed=done, description=summary)
            if done == total:
                break
            if counts != shown and json:
                console.show_json(counts)
            if counts != shown and shown is not None:
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > 2:
                _resume_group(client, group)
                quiet_since = time.monotonic()
            shown = counts
            time.sleep(_REFRESH_SECONDS)
    console.show_json(counts) if json else console.show(summary)
    raise typer.Exit(0 if counts[JobStatus.SUCCEEDED] == total else 1)


def export_results(jobs: Sequence[Job], path: Path) -> None:
    """One line a job, in the order of submission. A job that has not finished has no result yet."""
    try:
        with nullcontext(sys.stdout) if str(path) == "-" else path.open("w", encoding="utf-8") as file:
            for job in reversed(jobs):
                spec, status = job.spec(), job.summary.status
                record = {"job_id": job.id, "key": spec.key, "prompt": spec.prompt, "context": spec.context}
                result = result_record(job.result()) if status.finished else {}
                result.pop("messages", None)
                print(console.as_json({**record, "status": status, **result}, ascii_only=True), file=file)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _resume_group(client: Client, group: str) -> None:
    if client.inner.backend.stack.site:
        for status in (JobStatus.RUNNING, JobStatus.QUEUED):
            for job in reversed(client.jobs(group=group, status=status)):
                job.resume()


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), start=1):
                if text.strip():
                    yield number, text.strip()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(text: str) -> Line:
    if len(text) >= _MAX_LINE_LENGTH - 1:
        raise UsageError(f"The line is over {_MAX_LINE_LENGTH // MB} MB. Pass large data as files.")
    try:
        value = from_json(text.encode())
    except UnicodeEncodeError:
        raise UsageError("This is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        fault = str(error).replace("at line 1 ", "at ")
        raise UsageError(f"This is not one whole JSON value ({fault}).") from None
    if not isinstance(value, str | dict):
        raise UsageError('A line is a JSON string, or an object with "prompt".')
    try:
        line = Line.model_validate({"prompt": value} if isinstance(value, str) else value)
    except ValidationError as error:
        faults = "; ".join(f'"{fault["loc"][0]}": {fault["msg"].lower()}' for fault in error.errors()[:3])
        raise UsageError(f"{faults}. The fields are {', '.join(Line.model_fields)}.") from None
    check_prompt(line.prompt)
    check_context(line.context)
    if line.key is not None:
        check_label("key", line.key)
    return line


def _progress_bar() -> Progress:
    console.end_line()
    stderr = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    return Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=False
    )
