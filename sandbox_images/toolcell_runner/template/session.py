"""What the template and its children do only in a session, where several children live at once."""

import os
import select
import signal
import site
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from toolcell_proto.wire.frames import Kind, encode
from toolcell_proto.wire.layout import WORKSPACE
from toolcell_proto.wire.messages import Setup

_FRESH_KERNEL = "from toolcell_runner.template.main import serve_as_fresh_kernel; serve_as_fresh_kernel()"


def fork_on_demand(supervisor: socket.socket, fork: Callable[[], int]) -> NoReturn:
    """Report each child's pid, and later its end."""
    alarm, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(bell)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    template = os.getpid()

    def leave_signals_to_child() -> None:
        if os.getppid() == template:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(alarm)
            os.close(bell)

    os.register_at_fork(after_in_child=leave_signals_to_child)
    while True:
        if supervisor.fileno() in select.select([supervisor.fileno(), alarm], [], [])[0]:
            pid = 0
            with suppress(BlockingIOError):  # The session has all the processes that it may.
                pid = fork()
            supervisor.sendall(encode(Kind.FORK, b"%d" % pid))
        with suppress(BlockingIOError):
            os.read(alarm, 4096)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                supervisor.sendall(encode(Kind.EXITED, b"%d %d" % (ended[0], code)))


def leave_if_shadowed(setup: Setup, supervisor: socket.socket) -> None:
    """Start a new interpreter if the session has its own version of a package that was imported ahead."""
    select.select([supervisor], [], [])  # The session's files are in place once its first call has come.
    names = set()
    folders = [user_site := site.getusersitepackages(), WORKSPACE]
    for file in Path(user_site).glob("*.pth"):  # `pip install -e` names its folder in one.
        with suppress(OSError, ValueError):
            folders += [line for line in file.read_text().splitlines() if line.startswith("/")]
    for folder in folders:
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            names |= {
                entry.name.removesuffix(".py")
                for entry in entries
                if entry.name.endswith(".py") or os.path.exists(f"{entry.path}/__init__.py")  # noqa: PTH110
            }
    if (names & sys.modules.keys()) - sys.stdlib_module_names - {"__main__"}:
        supervisor.set_inheritable(True)
        options = ["-I", "-B", "-u", "-X", "utf8", "-c", _FRESH_KERNEL]
        # The variables are in the environment already, and the authorities in a file.
        inherited = setup._replace(env={}, authorities="").encode().decode()
        os.execv(sys.executable, [sys.executable, *options, inherited, str(supervisor.fileno())])
