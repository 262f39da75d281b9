"""Writes the file of `toolcell jobs --export`."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from toolcell.cli import console
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import JobStatus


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
        with _replacing(path) as file:
            file.writelines(f"{as_line(record)}\n" for record in records)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    if json:
        console.show_json(counts)
    else:
        caveat = f", {counts['unfinished']} of them unfinished" if counts["unfinished"] else ""
        console.note(f"Wrote {console.counted(counts['exported'], 'job')} to {path}{caveat}.", dim=True)


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """The file changes only if the block succeeds. A pipe, or a name such as /dev/stdout, is just written."""
    if path.parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file()):
        with path.open("w", encoding="utf-8") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".toolcell-{os.urandom(8).hex()}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
