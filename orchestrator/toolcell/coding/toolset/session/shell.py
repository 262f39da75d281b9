"""A session's shell: one tool for models, and one for programs."""

import json
import math
import os
import tempfile
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from toolcell import ToolFailure, tool

from ..limits import DISK_LIMIT, LIMITS, WHAT_LASTS, WRITES
from ..output import COMMAND_VARIABLE, PYTHON_SETTINGS, SHELL_ARGV, Output, report, report_to_model
from .exports import ScratchFullError, keeping_exports, with_exports
from .process import TIMED_OUT, run
from .transfer import passing_errno

_MAX_ARGUMENT_BYTES = 128 * 1024 - len(f"{COMMAND_VARIABLE}=\0")  # Linux's limit.
_MAX_RESULT_BYTES = 15 * 1024 * 1024
_MOST_JSON_BYTES_PER_BYTE = 6


@tool(
    description=(
        "Run a shell command and get its exit code and what it printed. To leave a server running, end its "
        f"command with `> /tmp/NAME.log 2>&1 &`. {WHAT_LASTS}"
    ),
    permissions=WRITES,
    prints_are_output=True,
    **LIMITS,
)
def run_shell(command: str, timeout: float | None = None) -> dict[str, int | str]:
    """
    Args:
        command: For bash, if the sandbox has it. It starts in /workspace and cannot ask for input.
        timeout: Seconds after which to stop it, if that is sooner than the limit.
    """
    if timeout is not None and not timeout > 0:
        raise ToolFailure("invalid_arguments", "The timeout must be more than 0 seconds.")
    _check(command, {})
    outputs = Output(1), Output(2)
    code, notes = _run(command, {}, outputs, None, timeout or math.inf)
    if code is None and timeout:
        notes = {"note": f"It was stopped after {timeout:g} seconds."}
    return report_to_model(TIMED_OUT if code is None else code, *outputs) | notes


@tool(permissions=WRITES, prints_are_output=True, **LIMITS)
def run_command(
    command: str | list[str],
    max_output_bytes: int,
    stdin: str = "",
    stdin_path: str | None = None,
    env: dict[str, str] | None = None,
    cwd: str | None = None,
) -> dict[str, int | str]:
    """The input is `stdin`, in base64, or the file at `stdin_path`, which is removed.

    The result has `cut_bytes` if a stream was longer than `max_output_bytes`.
    """
    with _opened(stdin, stdin_path) as file:
        _check(command, env or {})
        with passing_errno(cwd or "."):
            os.chdir(cwd or ".")
        outputs = Output(1, max_output_bytes), Output(2, max_output_bytes)
        code, notes = _run(command, env or {}, outputs, file, math.inf)
    while not _fits(result := report(TIMED_OUT if code is None else code, *outputs)):
        max_output_bytes //= 2
        for output in outputs:
            output.limit(max_output_bytes)
    result |= notes
    cut_bytes = sum(output.cut_bytes for output in outputs)
    return result | {"cut_bytes": cut_bytes} if cut_bytes else result


@contextmanager
def _opened(stdin: str, path: str | None) -> Iterator[IO[bytes] | None]:
    """A file and not a pipe, which would have to be fed while the output is read."""
    if not (stdin or path):
        yield None
        return
    with passing_errno("stdin"), Path(path).open("rb") if path else tempfile.TemporaryFile() as file:
        if path:
            Path(path).unlink()
        else:
            file.write(b64decode(stdin))
            file.seek(0)
        yield file


def _check(command: str | list[str], env: Mapping[str, str]) -> None:
    texts = [*([command] if isinstance(command, str) else command), *env, *env.values()]
    if command == []:
        fault = "The command is an empty list. Name a program."
    elif any("\0" in text for text in texts):
        fault = "A command and its variables cannot hold a NUL character."
    elif any("=" in name or not name for name in env):
        fault = "A variable needs a name, with no = in it."
    elif any(len(text.encode()) > _MAX_ARGUMENT_BYTES for text in texts):
        fault = "A command, argument or variable can have up to 128 KB. Put the text in a file."
    else:
        return
    raise ToolFailure("invalid_arguments", fault)


def _run(
    command: str | list[str],
    env: Mapping[str, str],
    outputs: tuple[Output, Output],
    stdin: IO[bytes] | None,
    timeout_seconds: float,
) -> tuple[int | None, dict[str, str]]:
    """The return code, or None if it was stopped, and what to add to its result."""
    environment = {**with_exports({**PYTHON_SETTINGS, **os.environ}), **env}
    if isinstance(command, list):
        return run(command, environment, outputs, stdin, timeout_seconds), {}
    try:
        with keeping_exports(command, environment, temporary=env) as watched:
            code = run(SHELL_ARGV, watched | {COMMAND_VARIABLE: command}, outputs, stdin, timeout_seconds)
    except ScratchFullError:
        return code, {"note": f"/tmp is full, so any variables that it exported were not kept. {DISK_LIMIT}"}
    return code, {}


def _fits(result: Mapping[str, int | str]) -> bool:
    characters = sum(len(str(value)) for value in result.values())
    return (
        characters * _MOST_JSON_BYTES_PER_BYTE < _MAX_RESULT_BYTES
        or len(json.dumps(result, ensure_ascii=False).encode()) < _MAX_RESULT_BYTES
    )
