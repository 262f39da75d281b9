"""A session's child, which serves call after call, and is interrupted before it is ever killed."""

import math
import signal

from toolcell_proto.wire.frames import COUNT, Frame, Kind
from toolcell_proto.wire.layout import CHORE_INTERRUPT_SECONDS, INTERRUPT_SECONDS
from toolcell_proto.wire.messages import Failure, Invocation
from toolcell_runner.supervisor.child import Child
from toolcell_runner.supervisor.link import Link
from toolcell_runner.supervisor.poller import Poller
from toolcell_runner.supervisor.prints import PRINT_SECONDS
from toolcell_runner.supervisor.template import Template, signal_tool

_REPEAT_SECONDS = 1  # An interrupt is repeated, since code may catch one and go on.


class Resident(Child):
    def __init__(self, template: Template, poller: Poller, link: Link, role: str, is_server: bool) -> None:
        super().__init__(template, poller, self.send_to_worker, role, keeps_end=not is_server)
        self.pid: int | None = None
        """None until the template reports it, and 0 if it could not fork."""
        self.has_exited = False
        self.channel = 0
        self.stop_reason = ""
        """The kind of failure that takes the place of the call's answer."""
        self._link = link
        self._is_server = is_server
        self._is_chore = False
        self._deadline = self._signal_at = self._kill_at = self._prints_at = math.inf

    @property
    def due_at(self) -> float:
        """When `tend` next has something to do."""
        return min(self._signal_at, self._kill_at, self._prints_at)

    @property
    def is_broken(self) -> bool:
        return self.outcome is not None and self.outcome[0] is Kind.FAILURE

    def send_to_worker(self, *frames: Frame) -> None:
        self._link.send((Kind.CHANNEL, COUNT.pack(self.channel)), *frames)

    def start_call(self, channel: int, call: Invocation, is_chore: bool) -> None:
        now = self._poller.now()
        self.channel, self._is_chore = channel, is_chore
        self._deadline = self._signal_at = now + call.timeout_seconds
        self._prints_at = math.inf if is_chore else now + PRINT_SECONDS
        self.begin(call)

    def extend(self, extra_seconds: float) -> None:
        if not self.stop_reason:
            self._signal_at = self._deadline + extra_seconds

    def stop(self, reason: str) -> None:
        if not self.stop_reason:
            is_patient = self._is_chore and reason == "cancelled"
            seconds = 0 if self._is_server else CHORE_INTERRUPT_SECONDS if is_patient else INTERRUPT_SECONDS
            self.stop_reason, self._signal_at = reason, self._poller.now()
            self._kill_at = self._signal_at + seconds

    def tend(self, now: float) -> None:
        if now >= self._signal_at:
            self.stop("timeout")
            self._signal_at = now + _REPEAT_SECONDS
            self._signal(signal.SIGINT)
        if now >= self._kill_at:
            self.fail(self.stop_reason)
        if self.is_broken:
            self._signal_at = self._kill_at = math.inf
            self._signal(signal.SIGKILL)
        if now >= self._prints_at:
            self._prints_at = now + PRINT_SECONDS
            if prints := self.take_prints():
                self.send_to_worker(*prints)

    def end_call(self, status: Frame) -> None:
        assert self.outcome
        if self.stop_reason:
            self.outcome = (Kind.FAILURE, Failure(self.stop_reason).encode())
        self.send_to_worker(status, *([self.outcome] if self._is_chore else self.report()))
        self.stop_reason, self._signal_at, self._kill_at, self._prints_at = "", math.inf, math.inf, math.inf
        self.renew()

    def _signal(self, number: int) -> None:
        if self.pid and not self.has_exited:
            signal_tool(number, self.pid)
