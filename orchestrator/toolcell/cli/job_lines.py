"""Reads the file of `toolcell submit --jsonl`, which has one job a line."""

import hashlib
import json
import os
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from toolcell.cli import console
from toolcell.cli.lines import numbered_lines, parse_line
from toolcell.client.checks import check_context, check_label, check_prompt
from toolcell_proto.errors import UsageError

MAX_LINES = 1_000_000


class Line(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    prompt: str
    key: str | None = None
    context: dict[str, Any] = Field(default_factory=dict)
    files: list[Path] = Field(default_factory=list)

    @property
    def other_fields(self) -> dict[str, Any]:
        """Those that mean nothing to toolcell. A "metadata" that is not an object is one of them."""
        extra = self.model_extra or {}
        return {
            name: value for name, value in extra.items() if name != "metadata" or not isinstance(value, dict)
        }

    @property
    def own_metadata(self) -> dict[str, Any]:
        given = (self.model_extra or {}).get("metadata")
        return given if isinstance(given, dict) else {}

    @property
    def metadata(self) -> dict[str, Any]:
        return self.own_metadata | self.other_fields


def read_lines(path: Path, group: str) -> dict[int, Line]:
    """Every job in the file by its line's number, each with a key. One bad line refuses them all."""
    lines: dict[int, Line] = {}
    keys: set[str] = set()
    seen: Counter[str] = Counter()
    texts = list(islice(numbered_lines(path), MAX_LINES + 1))
    if len(texts) > MAX_LINES:
        raise UsageError(f"{path} holds over {MAX_LINES:,} jobs. Split it. Nothing was submitted.")
    for number, text in texts:
        try:
            line = _parse(text)
            if line.key is None:
                # By content and not by position, so that adding a line does not resubmit those after it.
                content = json.dumps([group, line.model_dump(mode="json")], sort_keys=True)
                digest = hashlib.sha256(content.encode()).hexdigest()[:32]
                seen[digest] += 1
                line.key = f"{digest}-{seen[digest]}"
            if line.key in keys:
                raise UsageError(f"An earlier line has the key {line.key!r}, so this one would not run.")
            line.files = [path.parent / file for file in line.files]
            # Path.exists raises for a name that is too long, or a folder that may not be read.
            if missing := next((file for file in line.files if not os.path.exists(file)), None):  # noqa: PTH110
                raise UsageError(f"There is no file {console.one_line(str(missing), 500)}.")
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error} Nothing was submitted.") from None
        lines[number] = line
        keys.add(line.key)
    if not lines:
        raise UsageError(f'{path} holds no jobs. Write one a line, as in {{"prompt": "What is 15 + 27?"}}.')
    return lines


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
    if twice := line.own_metadata.keys() & line.other_fields.keys():
        raise UsageError(f'{min(twice)!r:.80} is both a field of the line and one of "metadata". Rename one.')
    check_prompt(line.prompt)
    check_context(line.context)
    check_context(line.metadata, "metadata")
    if line.key is not None:
        check_label("key", line.key)
    return line
