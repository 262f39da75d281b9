"""A session's shell: one tool for models, and one for programs."""

import json
import math
import os
import tempfile
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from toolcell import ToolFailure, tool
from toolcell_proto.wire.layout import WORKSPACE

from ..limits import DISK_LIMIT, LIMITS, WHAT_LASTS, WRITES
from ..output import (
    COMMAND_VARIABLE,
    PYTHON_SETTINGS,
    RAW_BYTES,
    SHELL_ARGV,
    Output,
    check_command,
    report,
    report_to_model,
)
from .exports import ScratchFullError, keeping_exports, with_exports
from .process import TIMED_OUT, run, start
from .standby import prepare_standby, take_standby
from .transfer import passing_errno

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
    check_command(command, {})
    code, outputs, notes = _run(command, {}, None, timeout or math.inf, RAW_BYTES)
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
        check_command(command, env or {})
        with passing_errno(cwd or "."):
            os.chdir(cwd or ".")
        code, outputs, notes = _run(command, env or {}, file, math.inf, max_output_bytes)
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


def _run(
    command: str | list[str],
    env: Mapping[str, str],
    stdin: IO[bytes] | None,
    timeout_seconds: float,
    max_output_bytes: int,
) -> tuple[int | None, tuple[Output, Output], dict[str, str]]:
    """The return code, or None if it was stopped; what it printed; and what to add to its result."""
    environment = {**with_exports({**PYTHON_SETTINGS, **os.environ}), **env}
    script, notes = command if isinstance(command, str) else "", {}
    try:
        with keeping_exports(script, environment, temporary=env) as watched:
            if standby := take_standby("" if stdin else script, watched):
                outputs, begin = standby.outputs, partial(standby.begin, script)
            else:
                outputs = Output(1), Output(2)
                argv, extra = (
                    (command, {}) if isinstance(command, list) else (SHELL_ARGV, {COMMAND_VARIABLE: script})
                )
                begin = partial(start, argv, watched | extra, outputs, stdin=stdin)
            for output in outputs:
                output.limit(max_output_bytes)
            code = run(begin, outputs, timeout_seconds)
    except ScratchFullError:
        notes = {"note": f"/tmp is full, so any variables that it exported were not kept. {DISK_LIMIT}"}
    # The next command is likely to be of the same kind.
    if script and watched is environment and not stdin and os.getcwd() == WORKSPACE:  # noqa: PTH109
        prepare_standby(environment)
    return code, outputs, notes


def _fits(result: Mapping[str, int | str]) -> bool:
    characters = sum(len(str(value)) for value in result.values())
    return (
        characters * _MOST_JSON_BYTES_PER_BYTE < _MAX_RESULT_BYTES
        or len(json.dumps(result, ensure_ascii=False).encode()) < _MAX_RESULT_BYTES
    )
