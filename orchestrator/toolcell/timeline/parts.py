"""Arguments and results as text for a person."""

import json
import re
from collections.abc import Iterator
from typing import Any

from toolcell.timeline.entries import Part, PartKind
from toolcell.timeline.outcomes import is_program
from toolcell_proto.calls import CallError, CallResult

STREAMS = ("stdout", "stderr")

_LINE_CHARS = 72
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
# Fillers, joiners and variation selectors that count as printable, and show as nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def argument_parts(arguments: Any) -> Iterator[Part]:
    """One for each argument, and for each string of several lines inside one, so that code reads as code."""
    if isinstance(arguments, dict):
        for key, value in arguments.items():
            yield from _fields(_key(key), value)
    else:
        yield from _fields("arguments", arguments)


def result_parts(name: str, result: CallResult) -> Iterator[Part]:
    """All of a result but its prints and pictures."""
    if result.error:
        yield from error_parts("error", result.error)
    elif not is_program(name, result):
        yield part("result", "result", result.output)
    else:
        for key, value in result.output.items():
            if key not in (*STREAMS, "exit_code"):
                yield part("result", key, value)
    if result.error and result.error.may_have_run:
        yield part("notice", "warning", "It may have run. Check what happened before repeating it.")
    if result.lost:
        yield part("error", "lost", result.lost.message)
    for notice in result.notices_for_model():
        if not (result.lost and notice == result.lost.message):
            yield part("notice", "notice", notice)
    if result.files:
        yield part("result", "files", "\n".join(f"{file.change} {file.path}" for file in result.files))


def error_parts(label: str, error: CallError) -> Iterator[Part]:
    yield part("error", label, f"{error.code}: {error.message}" if error.code else error.message)
    if error.details is not None:
        yield part("error", "details", error.details)


def prints_of(name: str, result: CallResult) -> dict[str, str]:
    """By stream. For a code tool they come from its output, since its own prints hold only the start."""
    output = result.output if is_program(name, result) else {}
    prints = {stream: str(output.get(stream) or getattr(result, stream)) for stream in STREAMS}
    return {stream: text for stream, text in prints.items() if text}


def part(kind: PartKind, label: str, value: Any) -> Part:
    return Part(kind=kind, label=label, text=value if isinstance(value, str) else _as_json(value))


def spell_out(text: str) -> str:
    """With an escape for each character that cannot be seen, for a person who must judge the text."""
    if text.isascii():
        return text
    return "".join(
        ascii(each)[1:-1] if not (each.isascii() or each.isprintable()) or _BLANK.match(each) else each
        for each in text
    )


def _fields(label: str, value: Any) -> Iterator[Part]:
    if isinstance(value, dict) and _has_lines(value):
        for key, inner in value.items():
            yield from _fields(f"{label}.{_key(key)}", inner)
    elif isinstance(value, list) and _has_lines(value):
        for index, inner in enumerate(value):
            yield from _fields(f"{label}[{index}]", inner)
    elif isinstance(value, str):
        yield Part(kind="argument", label=label, text=value, is_string=True)
    else:
        yield part("argument", label, value)


def _has_lines(value: Any) -> bool:
    """A long collection stays one piece of JSON, or a table of data would become thousands of parts."""
    if isinstance(value, dict | list):
        return len(value) <= 20 and any(map(_has_lines, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "\n" in value


def _key(key: str) -> str:
    """Quoted unless it is a plain name, so that no key can pass for the path to another."""
    return key if _NAME.fullmatch(key) else json.dumps(key, ensure_ascii=False)


def _as_json(value: Any) -> str:
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= _LINE_CHARS else json.dumps(value, ensure_ascii=False, indent=2)
