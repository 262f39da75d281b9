"""Running Python code and shell commands."""

import ast
import atexit
import linecache
import os
import select
import signal
import sys
import threading
import traceback
from types import ModuleType
from typing import NoReturn

from toolcell import Permissions, tool

from .limits import LIMITS, PACKAGES

_END_BYTES = 8 * 1024  # Of a long output, the model gets this much from each end.
_SCRIPT = "<code>"
_WRITES = Permissions(filesystem=True)
_WHAT_LASTS = (
    "Files in the working directory, /workspace, last between calls, and the user receives them. Nothing "
    "else lasts: not variables, imports, background processes or /tmp. There is no network, and nothing can "
    f"be installed. A call that runs over {LIMITS['timeout']:g} seconds or out of memory changes no file."
)


@tool(
    description=(
        f"Run a Python script and get its exit code and what it printed. {_WHAT_LASTS} "
        f"You can import {', '.join(['the standard library', *PACKAGES])}. "
        "To show or see a chart, save it as a PNG file; read_file lets you look at it."
    ),
    permissions=_WRITES,
    **LIMITS,
)
def run_python(code: str) -> dict[str, int | str]:
    """
    Args:
        code: The whole script. If it ends with an expression, that is printed.
    """
    stdout, stderr = _Output(1), _Output(2)
    # A fork, and not a new interpreter: the packages are imported already.
    if not (process := os.fork()):
        os.dup2(stdout.inlet, 1)
        os.dup2(stderr.inlet, 2)
        _be_script(code)
    return _await(process, stdout, stderr)


@tool(
    description=f"Run a shell command and get its exit code and what it printed. {_WHAT_LASTS}",
    permissions=_WRITES,
    **LIMITS,
)
def run_shell(command: str) -> dict[str, int | str]:
    """
    Args:
        command: For bash, if the sandbox has it. It starts in /workspace and cannot ask for input.
    """
    stdout, stderr = _Output(1), _Output(2)
    shell = "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
    process = os.posix_spawn(
        shell,
        [shell, "-c", command],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, stdout.inlet, 1), (os.POSIX_SPAWN_DUP2, stderr.inlet, 2)],
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these, and a program would inherit that.
    )
    return _await(process, stdout, stderr)


class _Output:
    """One of a program's streams. Both ends are kept, since errors come last."""

    def __init__(self, mirror: int) -> None:
        self.outlet, self.inlet = os.pipe()
        self._mirror = mirror
        self._kept = bytearray()
        self._dropped_bytes = 0

    def read(self) -> bool:
        data = os.read(self.outlet, 1024 * 1024)
        if data and not self._dropped_bytes:
            os.write(self._mirror, data[: 2 * _END_BYTES])  # For whoever watches the job, and for a timeout.
        self._kept += data
        self._dropped_bytes += max(0, len(self._kept) - 2 * _END_BYTES)
        del self._kept[_END_BYTES:-_END_BYTES]
        return bool(data)

    def text(self) -> str:
        gap = f"\n[{self._dropped_bytes} bytes cut here]\n" if self._dropped_bytes else ""
        return (self._kept[:_END_BYTES] + gap.encode() + self._kept[_END_BYTES:]).decode(errors="replace")


def _await(process: int, stdout: _Output, stderr: _Output) -> dict[str, int | str]:
    os.close(stdout.inlet)
    os.close(stderr.inlet)
    streams = {stdout.outlet: stdout, stderr.outlet: stderr}
    ended = 0
    while not ended:
        # A background process can keep the streams open, so the program's own end is looked for too.
        ended, status = os.waitpid(process, os.WNOHANG if streams else 0)
        for outlet in select.select(list(streams), [], [], 0 if ended else 0.02)[0]:
            if not streams[outlet].read():
                del streams[outlet]
    code = os.waitstatus_to_exitcode(status)
    return {"exit_code": code if code >= 0 else 128 - code, "stdout": stdout.text(), "stderr": stderr.text()}


def _be_script(code: str) -> NoReturn:
    """Do in this process what `python script.py` does, from start to exit."""
    status = 1
    try:
        main = sys.modules["__main__"] = ModuleType("__main__")
        sys.argv, sys.path[0] = [_SCRIPT], os.getcwd()  # noqa: PTH109
        status = _execute(code, main)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        vars(main).clear()  # Closes the files that the script left open.
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _execute(code: str, main: ModuleType) -> int:
    linecache.cache[_SCRIPT] = len(code), None, code.splitlines(keepends=True), _SCRIPT
    try:
        # Not `ast.parse`, whose own frame would head the traceback of a syntax error.
        statements = compile(code, _SCRIPT, "exec", ast.PyCF_ONLY_AST).body  # type: ignore[attr-defined]
        last = [statements.pop()] if statements and isinstance(statements[-1], ast.Expr) else []
        exec(compile(ast.Module(statements, []), _SCRIPT, "exec"), vars(main))
        if last:
            exec(compile(ast.Interactive(last), _SCRIPT, "single"), vars(main))
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    return 0
