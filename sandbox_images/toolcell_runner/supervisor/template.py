"""The supervisor's handle on the template. It also kills every process but these two after a call."""

import ctypes
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolcell_proto.wire.frames import FrameReader, Kind, encode
from toolcell_proto.wire.layout import PACKAGES, TEMPLATE_UID, TOOL_UID
from toolcell_runner.supervisor.poller import Poller

_KILL_SECONDS = 3
_SETRESUID = {"x86_64": 117, "aarch64": 147, "riscv64": 147, "ppc64le": 164, "s390x": 208}[os.uname().machine]
_syscall = ctypes.CDLL(None).syscall


class TaintedError(Exception):
    """Something of a call may be left in the sandbox, so it must serve no other."""


class Template:
    """Forked before the supervisor has read anything, so that no call or secret is ever in its heap."""

    def __init__(self, poller: Poller) -> None:
        self.ready = False
        self.alive = True
        self.child_exit: int | None = None
        """The exit code of its latest child, or minus the signal that ended it."""
        self.on_report: Callable[[Kind, bytes], None] = self._note_exit
        self._poller = poller
        self._reader = FrameReader(max_payload_bytes=32)
        # gVisor ignores Docker's seccomp profile, so having no filter identifies it.
        self.on_gvisor = "Seccomp:\t2" not in Path("/proc/self/status").read_text()
        self._socket, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            self._socket.close()
            _become_template(theirs, self.on_gvisor)
        theirs.close()
        self._scheduling: object = None
        poller.add(self._socket.fileno(), self._read)

    def send(self, kind: Kind, payload: bytes) -> None:
        with suppress(ConnectionError):  # Its death is noticed by the reader.
            self._socket.sendall(encode(kind, payload))

    def fork(self, likely_tool: str, descriptors: list[int]) -> None:
        self.child_exit = None
        socket.send_fds(self._socket, [encode(Kind.FORK, likely_tool.encode())], descriptors)

    def kill_tool(self) -> None:
        """End every process of the call, and check that the template is as it was."""
        deadline = time.monotonic() + _KILL_SECONDS
        while self.alive and time.monotonic() < deadline:
            signal_tool(signal.SIGKILL)
            if self.child_exit is None:
                self._poller.poll(0.05)
            if self.child_exit is not None:
                if self._is_alone():
                    return self._check_unchanged()
                time.sleep(0.001)
        raise TaintedError("a process would not end" if self.alive else "the template ended")

    def _check_unchanged(self) -> None:
        if self._read_scheduling() != self._scheduling:
            raise TaintedError("the template's priority or affinity was changed")
        # Unix sockets that were sent to each other keep each other open. Linux frees them, gVisor does not.
        if self.on_gvisor and b" @" in Path("/proc/net/unix").read_bytes():
            raise TaintedError("a socket outlived its processes")

    def _is_alone(self) -> bool:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # Orphans become pid 1's.
                pass
        names = os.listdir("/proc")  # noqa: PTH208  (A Path for each entry would cost more than the killing.)
        return set(filter(str.isdigit, names)) == {"1", str(self.pid)}

    def _read_scheduling(self) -> object:
        """All that the kernel lets a child change in the template, and so in later children."""
        pid = self.pid
        return os.getpriority(os.PRIO_PROCESS, pid), os.sched_getaffinity(pid), os.sched_getscheduler(pid)

    def _read(self) -> bool:
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(4096)
        self._reader.feed(data)
        while frame := self._reader.take():
            if frame[0] is Kind.READY and not self.ready:
                self.ready, self._scheduling = True, self._read_scheduling()
            else:
                self.on_report(*frame)
        self.alive = bool(data)
        return self.alive

    def _note_exit(self, _: Kind, code: bytes) -> None:
        self.child_exit = int(code)


@contextmanager
def as_tool() -> Iterator[None]:
    """For this thread alone. `os.seteuid` would also change those that carry files and connections."""
    if _syscall(_SETRESUID, -1, TOOL_UID, -1):
        raise PermissionError("The supervisor cannot change its user.")
    try:
        yield
    finally:
        _syscall(_SETRESUID, -1, 0, -1)


def signal_tool(number: int, pid: int = -1) -> None:
    # -1 signals the tool's processes atomically, so none escapes by forking. The template has other users.
    # When it finds nobody, Linux reports success and gVisor an error.
    with as_tool(), suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _become_template(supervisor: socket.socket, on_gvisor: bool) -> None:
    try:
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        # When memory runs out, the kernel should kill a tool's process and not the supervisor.
        Path("/proc/self/oom_score_adj").write_text("1000")
        os.nice(5)  # However many processes a tool starts, the supervisor gets CPU time.
        if on_gvisor:
            from toolcell_runner.supervisor.ipc import refuse_ipc_objects

            refuse_ipc_objects()
        os.setgroups([])
        os.setresgid(TOOL_UID, TOOL_UID, TOOL_UID)
        os.setresuid(TEMPLATE_UID, TEMPLATE_UID, TOOL_UID)
        sys.path.insert(1, PACKAGES)  # Only now: a dependency could shadow a module of the supervisor's.

        from toolcell_runner.template.main import serve

        os.dup2(null, 2)
        os.close(null)
        serve(supervisor)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
