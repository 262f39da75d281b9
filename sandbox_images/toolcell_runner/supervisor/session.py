"""The main loop of a session's sandbox, in which processes and files last and calls may overlap.

One child, the kernel, holds the session's state and takes its calls in turn. Any other call goes to an idle
child. A call that goes wrong is interrupted, and costs at most its own process.

An MCP server has only a kernel. It is frozen between calls, and any failure ends it.
"""

import os
import signal
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from toolcell_proto.limits import MB
from toolcell_proto.wire.frames import COUNT, SECONDS, Frame, Kind
from toolcell_proto.wire.layout import SCRATCH, TOOL_UID, WORKSPACE
from toolcell_proto.wire.messages import FIRST_KERNEL, LATER_KERNEL, Failure, Invocation, Setup, Status
from toolcell_runner.cleaning import empty_folder
from toolcell_runner.supervisor import processes
from toolcell_runner.supervisor.freezer import Freezer
from toolcell_runner.supervisor.link import Link
from toolcell_runner.supervisor.memory import OWN_BYTES, MemoryGauge, seconds_to_fill
from toolcell_runner.supervisor.poller import Poller
from toolcell_runner.supervisor.resident import Resident
from toolcell_runner.supervisor.template import TaintedError, Template, signal_tool
from toolcell_runner.title import set_title
from toolcell_runner.workspace.folder import reset_root
from toolcell_runner.workspace.live import LiveFolder

if TYPE_CHECKING:
    from toolcell_runner.network.relay import Relay

_FREEING_SECONDS = 0.3  # A killed process takes a moment to give its memory back.
# What an interrupted cell has added to the variables stays, so that the next cell can delete it.
_MOST_OF_LIMIT = 1.25
_ROOM_TO_WORK_BYTES = 32 * MB


class Session:
    def __init__(
        self,
        setup: Setup,
        poller: Poller,
        template: Template,
        link: Link,
        gauge: MemoryGauge,
        relay: "Relay | None",
    ) -> None:
        self._poller, self._template, self._link = poller, template, link
        self._gauge, self._relay = gauge, relay
        self._freezer = Freezer() if setup.server_command else None
        self._folders: dict[Kind, LiveFolder] = {}
        self._children: list[Resident] = []
        self._unreported: deque[Resident] = deque()
        """Children whose pid the template has not reported yet."""
        self._kernel: Resident | None = None
        self._kernel_end = ""
        self._channel = 0
        self._ending: Kind | None = None
        self._is_halted = False
        self._limit_bytes = self._allowed_bytes = setup.memory_bytes + OWN_BYTES
        self._used_bytes, self._gauge_at, self._kills = 0, 0.0, 0
        self._killed: list[str] = []
        self._commands: list[str] = []
        """The background processes' command lines, at the last status."""

    def serve(self) -> None:
        """Returns when the session is over, and none of its processes or workspace is left."""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans become pid 1's, and this has them reaped.
        self._template.on_report = self._read_report
        self._poller.add(self._link.descriptor, self._read_worker)
        kernel = self._restart_kernel(FIRST_KERNEL)
        self._run_until(lambda: kernel.ready or kernel.has_exited)
        if not self._freezer:
            self._open()
        self._link.send((Kind.READY, COUNT.pack(self._gauge.used_bytes())))
        self._run_until(lambda: self._ending is not None)
        self._halt()
        self._run_until(lambda: self._ending is Kind.CLEAN)
        self._wipe()

    def _run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if not self._template.alive:
                raise TaintedError("the template ended")
            self._poller.poll(
                min([self._gauge_at, *(each.due_at for each in self._children)]) - self._poller.now()
            )
            now = self._poller.now()
            for child in self._children.copy():
                child.tend(now)
                if child.has_exited or (child.outcome and not child.is_broken):
                    self._finish(child)
            if now >= self._gauge_at:
                self._check_memory()

    def _open(self) -> None:
        set_title()
        os.chown(WORKSPACE, TOOL_UID, TOOL_UID)
        Path(WORKSPACE).chmod(0o755)
        for kind, root in ((Kind.WORKSPACE, WORKSPACE), (Kind.SCRATCH, SCRATCH)):
            self._folders[kind] = LiveFolder(root, partial(self._link.send_files, kind))
        if self._relay:
            self._relay.open()
        self._fork()

    def _halt(self) -> None:
        self._run_until(lambda: not self._unreported)
        signal_tool(signal.SIGKILL)
        # A child that was just forked may still have the template's user, so each is also killed by pid.
        for child in self._children:
            child.fail("cancelled")
        self._run_until(lambda: not self._children)
        self._template.child_exit = -signal.SIGKILL
        self._template.kill_tool()
        self._is_halted = True
        self._reply(self._status())

    def _wipe(self) -> None:
        if self._gauge.count_kills():
            raise TaintedError("the kernel ended a process for want of memory")
        if self._relay:
            self._relay.close()
        for folder in self._folders.values():
            folder.close()
        empty_folder(WORKSPACE)
        reset_root(os.fsencode(WORKSPACE))

    def _read_worker(self) -> bool:
        self._link.read()
        while frame := self._link.take():
            kind, payload = frame
            if kind is Kind.CHANNEL:
                (self._channel,) = COUNT.unpack(payload)
            elif kind in (Kind.CALL, Kind.KERNEL_CALL, Kind.KERNEL_CHORE):
                self._start_call(kind, Invocation.decode(payload))
            elif kind is Kind.NETWORK and self._relay:
                self._relay.receive(payload)
            elif kind in self._folders:
                self._folders[kind].receive(payload)
            elif kind is Kind.STATUS or (kind is Kind.HALT and self._is_halted):
                self._used_bytes = self._gauge.used_bytes() + self._gauge.file_bytes()
                self._reply(self._status())
            elif kind is Kind.RESTART and not self._ending:
                self._restart_kernel(LATER_KERNEL)
            elif kind in (Kind.HALT, Kind.CLEAN):
                self._ending = kind
            elif child := next((c for c in self._children if c.called and c.channel == self._channel), None):
                if kind is Kind.CANCEL:
                    child.stop("cancelled")
                elif kind is Kind.EXTRA_TIME:
                    child.extend(*SECONDS.unpack(payload))
                elif kind is Kind.REPLY and not child.outcome:
                    child.send(kind, payload)
        return True

    def _read_report(self, kind: Kind, payload: bytes) -> None:
        if kind is Kind.FORK:
            child = self._unreported.popleft()
            child.pid = int(payload)
            if not child.pid:
                child.has_exited = True
                child.fail("crashed", "the session has too many processes to start another")
            return
        pid, code = map(int, payload.split())
        for child in (each for each in self._children if each.pid == pid):
            child.has_exited = True
            child.drain()  # One that has answered may exit before its answer is read.
            if code == -signal.SIGKILL and self._has_new_kills():
                child.fail("out_of_memory")
            child.fail_by_exit(code)

    def _start_call(self, kind: Kind, call: Invocation) -> None:
        if self._ending or (kind is not Kind.CALL and self._kernel and self._kernel.called):
            raise TaintedError("a call came out of turn")
        child = (self._idle_children() or [self._fork()])[0] if kind is Kind.CALL else self._kernel
        if not child or child.outcome:
            self._kernel_end = self._kernel_end or _explain_end(child)
            return self._reply(self._status(), (Kind.TAINTED, b""))
        if self._freezer:
            if self._relay:
                self._relay.open()
            self._freezer.thaw()
        return child.start_call(self._channel, call, is_chore=kind is Kind.KERNEL_CHORE)

    def _finish(self, child: Resident) -> None:
        """It has answered, or exited, or both."""
        if child.has_exited:
            self._children.remove(child)
            if child is self._kernel:
                self._kernel, self._kernel_end = None, _explain_end(child)
        if child.stop_reason == "out_of_memory":
            held_bytes = max(self._limit_bytes, self._gauge.used_bytes() + _ROOM_TO_WORK_BYTES)
            self._allowed_bytes = min(held_bytes, int(self._limit_bytes * _MOST_OF_LIMIT))
        if self._freezer:
            signal_tool(signal.SIGKILL) if child.has_exited else self._freezer.freeze()
            if self._relay:
                self._relay.close(hang_up=True)
        if child.called:
            child.read_last_prints()
            child.end_call(self._status())
        if child.has_exited:
            child.close()

    def _status(self) -> Frame:
        has_changes = bool(self._folders) and self._folders[Kind.WORKSPACE].has_changes()
        commands = [] if self._freezer else self._describe(self._background_pids())
        # Files can take the container to its hard limit. Linux then kills a process without saying which.
        if (commands or self._commands) and self._has_new_kills():
            self._killed += [each for each in self._commands if each not in commands]
        killed, self._killed, self._commands = self._killed, [], commands
        return Kind.STATUS, Status(self._used_bytes, has_changes, commands, killed, self._kernel_end).encode()

    def _describe(self, pids: set[int]) -> list[str]:
        """Their command lines, except for shells that were started ahead and have no command yet."""
        shell_parents = {each.pid for each in self._children if each is not self._kernel}
        return processes.describe(pid for pid in pids if not processes.is_standby(pid, shell_parents))

    def _has_new_kills(self) -> bool:
        earlier_kills, self._kills = self._kills, self._gauge.count_kills()
        return self._kills > earlier_kills

    def _reply(self, *frames: Frame) -> None:
        self._link.send((Kind.CHANNEL, COUNT.pack(self._channel)), *frames)

    def _fork(self, role: str = "") -> Resident:
        child = Resident(self._template, self._poller, self._link, role, is_server=bool(self._freezer))
        self._children.append(child)
        self._unreported.append(child)
        return child

    def _restart_kernel(self, role: str) -> Resident:
        if self._kernel:
            self._kernel.fail("cancelled")
        self._kernel, self._kernel_end = self._fork(role), ""
        return self._kernel

    def _idle_children(self) -> list[Resident]:
        return [each for each in self._children if not (each.called or each.outcome or each is self._kernel)]

    def _background_pids(self) -> set[int]:
        return processes.list_pids() - {1, self._template.pid, *(each.pid for each in self._children)}

    def _check_memory(self) -> None:
        self._used_bytes = self._gauge.used_bytes()
        if self._used_bytes + _ROOM_TO_WORK_BYTES < self._limit_bytes:
            self._allowed_bytes = self._limit_bytes
        self._gauge_at = self._poller.now() + seconds_to_fill(self._allowed_bytes - self._used_bytes)
        is_freeing = any(each.stop_reason == "out_of_memory" or each.is_broken for each in self._children)
        if self._used_bytes > self._allowed_bytes and not is_freeing:
            self._free_memory()
        if self._freezer:
            self._freezer.check()

    def _free_memory(self) -> None:
        """End the largest running call or background process. An idle kernel goes only if it is to blame."""
        kernel = self._kernel
        running = {each.pid: each for each in self._children if each.called and each.pid}
        pids = {*running, *(() if self._freezer else self._background_pids())}
        largest = max(pids, key=processes.resident_bytes, default=0)
        if (
            kernel
            and not kernel.called
            and (not largest or processes.resident_bytes(kernel.pid or 0) > self._allowed_bytes)
        ):
            kernel.fail("out_of_memory")
        elif largest in running:
            running[largest].stop("out_of_memory")
        elif largest:
            self._killed += self._describe({largest})
            signal_tool(signal.SIGKILL, largest)
            self._gauge_at = self._poller.now() + _FREEING_SECONDS


def _explain_end(kernel: Resident | None) -> str:
    """In words that complete "The kernel ended, because"."""
    if not (kernel and kernel.outcome and kernel.is_broken):
        return "it exited"
    kind, detail = Failure.decode(kernel.outcome[1])
    if kind == "out_of_memory":
        return "it ran out of memory"
    if kind in ("timeout", "cancelled"):
        return "it did not stop when it was interrupted"
    return detail or "it exited"
