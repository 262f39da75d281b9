"""Starts the next command's bash ahead of its call, since starting is most of what a quick command costs.

Each command still has a shell of its own, and gets this one only if it would have been started the same way.
"""

import fcntl
import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from select import PIPE_BUF

from toolcell_proto.wire.layout import WORKSPACE
from toolcell_runner.supervisor.processes import STANDBY_DESCRIPTOR

from ..output import SHELL, Output
from .process import start

_SCRIPT = (
    f"IFS= read -rd '' -u {STANDBY_DESCRIPTOR} _command || exit; exec {STANDBY_DESCRIPTOR}<&-; "
    'SECONDS=0; eval "$_command"'
)
_DELAY_SECONDS = 0.003  # So that it does not compete with the last command's answer for a core.

_waiting: list["Standby"] = []


class Standby:
    """A bash that waits for its command. It exits if this process does."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        outlet, self._inlet = os.pipe()
        self.outputs = Output(1), Output(2)
        marked = fcntl.fcntl(outlet, fcntl.F_DUPFD_CLOEXEC, STANDBY_DESCRIPTOR)
        # The pipes of many background processes may have taken that number. The shell then exits at once.
        self._can_read = marked == STANDBY_DESCRIPTOR
        argv = SHELL, "-c", _SCRIPT
        try:
            self._process = start(argv, environment, self.outputs, cwd=WORKSPACE, pass_fds=[marked])
        except OSError:
            self._close()
            raise
        finally:
            os.close(outlet)
            os.close(marked)

    @property
    def is_waiting(self) -> bool:
        """Another command may have killed or stopped it."""
        changes = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        return self._can_read and not os.waitid(os.P_PID, self._process.pid, changes)

    def begin(self, command: str) -> subprocess.Popen[bytes]:
        with suppress(BrokenPipeError):  # Its exit code will say what ended it.
            os.write(self._inlet, os.fsencode(command) + b"\0")
        os.close(self._inlet)
        return self._process

    def discard(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close()

    def _close(self) -> None:
        for descriptor in (self._inlet, *(output.outlet for output in self.outputs)):
            os.close(descriptor)


def prepare_standby(environment: Mapping[str, str]) -> None:
    """A timer starts the next bash just after this call has been answered."""

    def start_one(*_: object) -> None:
        if not _waiting:
            with suppress(OSError):  # The next command will start its own, and report what is wrong.
                _waiting.append(Standby(environment))

    if SHELL.endswith("bash") and "BASH_ENV" not in environment:  # That script would run too early.
        signal.signal(signal.SIGALRM, start_one)
        signal.setitimer(signal.ITIMER_REAL, _DELAY_SECONDS)


def take_standby(command: str, environment: Mapping[str, str]) -> Standby | None:
    """The waiting bash, if it can run this command. If not it is killed, so the command does not see it."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    if not _waiting:
        return None
    standby = _waiting.pop()
    is_short = 0 < len(os.fsencode(command)) < PIPE_BUF  # Bash reads a byte at a time.
    if is_short and environment == standby.environment and os.getcwd() == WORKSPACE and standby.is_waiting:  # noqa: PTH109
        return standby
    standby.discard()
    return None
