"""Running Python code and shell commands, each from a clean start."""

import math
import os
import select
import signal
import time

from toolcell import tool

from .choices import STUBS
from .execution import RELAY_ADDRESS
from .limits import LIMITS, PACKAGES, WHAT_LASTS, WRITES
from .output import (
    COMMAND_VARIABLE,
    PYTHON_SETTINGS,
    SHELL,
    SHELL_ARGV,
    Output,
    check_command,
    report_to_model,
)
from .script import become_script, saved_script

if STUBS:  # Or the bundle has no such file.
    from . import relay

_LAST_SECONDS = 0.5


@tool(
    description=(
        f"Run a Python script and get its exit code and what it printed. {WHAT_LASTS} "
        f"You can import {', '.join(['the standard library', *PACKAGES])}. "
        "To show or see a chart, save it as a PNG file; read_file lets you look at it."
        f"{STUBS}"
    ),
    permissions=WRITES,
    prints_are_output=True,
    **LIMITS,
)
def run_python(code: str) -> dict[str, int | str]:
    """
    Args:
        code: The whole script. If it ends with an expression, that is printed.
    """
    stdout, stderr = Output(1), Output(2)
    listener = relay.listen(RELAY_ADDRESS) if STUBS else None
    with saved_script(code) as script:
        # A fork, and not a new interpreter: the packages are imported already.
        if not (process := os.fork()):
            os.environ.update(PYTHON_SETTINGS)
            os.dup2(stdout.inlet, 1)
            os.dup2(stderr.inlet, 2)
            become_script(script)
        if listener:
            relay.relay(listener)
        return _await(process, stdout, stderr)


@tool(
    description=f"Run a shell command and get its exit code and what it printed. {WHAT_LASTS}",
    permissions=WRITES,
    prints_are_output=True,
    **LIMITS,
)
def run_shell(command: str) -> dict[str, int | str]:
    """
    Args:
        command: For bash, if the sandbox has it. It starts in /workspace and cannot ask for input.
    """
    check_command(command, {})
    stdout, stderr = Output(1), Output(2)
    process = os.posix_spawn(
        SHELL,
        SHELL_ARGV,
        os.environ | PYTHON_SETTINGS | {COMMAND_VARIABLE: command},
        file_actions=[(os.POSIX_SPAWN_DUP2, stdout.inlet, 1), (os.POSIX_SPAWN_DUP2, stderr.inlet, 2)],
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these, and a program would inherit that.
    )
    return _await(process, stdout, stderr)


def _await(process: int, stdout: Output, stderr: Output) -> dict[str, int | str]:
    os.close(stdout.inlet)
    os.close(stderr.inlet)
    streams = {stdout.outlet: stdout, stderr.outlet: stderr}
    ended, last_chance = 0, time.monotonic() + LIMITS["timeout"] - _LAST_SECONDS
    while not ended:
        if time.monotonic() > last_chance:  # The call is about to time out.
            stdout.mirror_end()
            stderr.mirror_end()
            last_chance = math.inf
        # A background process can keep the streams open, so the program's own end is looked for too.
        ended, status = os.waitpid(process, os.WNOHANG if streams else 0)
        for outlet in select.select(list(streams), [], [], 0 if ended else 0.02)[0]:
            if not streams[outlet].read():
                del streams[outlet]
    return report_to_model(os.waitstatus_to_exitcode(status), stdout, stderr)
