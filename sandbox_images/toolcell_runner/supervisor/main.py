"""A sandbox's main loop: fork a child, pass it a call, report its outcome, kill it and wipe its files.

The answer is sent before the cleaning, but the next child is not forked until the cleaning is done.
A session's sandbox starts here too, and then has a loop of its own.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from toolcell_proto.wire.frames import COUNT, SECONDS, Kind
from toolcell_proto.wire.layout import IMPORT_SECONDS, SCRATCH, SHARED_MEMORY, TOOLSET, WORKSPACE
from toolcell_proto.wire.messages import Failure, Invocation, Setup
from toolcell_runner.cleaning import empty_folder
from toolcell_runner.supervisor.child import Child
from toolcell_runner.supervisor.link import Link
from toolcell_runner.supervisor.memory import (
    IDLE_GAUGE_SECONDS,
    MIN_GAUGE_SECONDS,
    OWN_BYTES,
    MemoryGauge,
    seconds_to_fill,
)
from toolcell_runner.supervisor.poller import Poller
from toolcell_runner.supervisor.prints import PRINT_SECONDS
from toolcell_runner.supervisor.template import TaintedError, Template

if TYPE_CHECKING:
    from toolcell_runner.network.relay import Relay
    from toolcell_runner.workspace import Workspace

_HEAD_START_SECONDS = 0.001  # Cleaning waits this long, so as not to take a core from the outgoing answer.


class Supervisor:
    def __init__(self) -> None:
        for mount in (SCRATCH, SHARED_MEMORY):
            Path(mount).chmod(0o1777)  # Some runtimes copy the mode of the image's own folder.
        self._poller = Poller()
        self._template = Template(self._poller)
        self._link = Link()
        self._poller.add(self._link.descriptor, self._read_worker)
        self._gauge = MemoryGauge([SCRATCH, SHARED_MEMORY, TOOLSET])
        self._memory_bytes = sys.maxsize
        self._gauge_seconds = MIN_GAUGE_SECONDS
        self._relay: Relay | None = None
        self._workspace: Workspace | None = None
        self._setup: Setup | None = None
        self._child: Child | None = None
        self._call: Invocation | None = None
        """A call that has arrived, and that no child has been given yet."""
        self._extra_seconds = 0.0
        """What the worker has added to the latest call's timeout."""
        self._likely_tool = ""
        self._has_secrets = False

    def serve(self) -> NoReturn:
        if failure := self._wait_for_template():
            self._link.send((Kind.FAILURE, failure.encode()))
            os._exit(0)
        try:
            if self._setup and self._setup.lifetime == "session":
                self._serve_sessions(self._setup)
            self._link.send((Kind.READY, COUNT.pack(self._gauge.used_bytes())))
            while True:
                empty_folder(SCRATCH)
                empty_folder(SHARED_MEMORY)
                self._serve_one_child()
        except TaintedError as error:
            self._link.send((Kind.TAINTED, str(error).encode()))
            os._exit(0)

    def _wait_for_template(self) -> Failure | None:
        while not self._template.ready:
            self._poller.poll(self._gauge_seconds)
            if self._is_over_memory():
                return Failure("out_of_memory")
            if not self._template.alive:
                return Failure("crashed", "its process ended during the imports")
        return None

    def _serve_sessions(self, setup: Setup) -> NoReturn:
        from toolcell_runner.supervisor.session import Session

        while True:
            empty_folder(SCRATCH)
            empty_folder(SHARED_MEMORY)
            Session(setup, self._poller, self._template, self._link, self._gauge, self._relay).serve()

    def _serve_one_child(self) -> None:
        if self._workspace and self._template.on_gvisor:
            # There, a waiting child could reopen another job's files through /proc/1/fd during a sync.
            self._wait_for_call()
        child = self._child = Child(self._template, self._poller, self._link.send, self._likely_tool)
        if self._has_secrets:  # The tool file may read them, so it is not executed until they have come.
            child.send(Kind.CONTEXT, self._wait_for_call().context)
        self._wait(child, lambda: child.ready, self._poller.now() + IMPORT_SECONDS)
        if child.outcome and self._call is None:
            self._template.kill_tool()  # The import has failed, which the next call will be told.
        self._run_call(child)
        self._finish(child)

    def _run_call(self, child: Child) -> None:
        call, self._call = self._wait_for_call(), None
        deadline = self._poller.now() + call.timeout_seconds
        self._likely_tool = call.tool
        if not self._wait(child, lambda: child.ready, deadline):
            child.fail("timeout", "import")
        if not child.outcome:
            self._grant_access()
            child.begin(call._replace(timeout_seconds=deadline - self._poller.now()))
            del call  # Its arguments would count against the tool's memory.
            if not self._wait(child, lambda: False, deadline):
                child.fail("timeout")

    def _wait_for_call(self) -> Invocation:
        next_gauge = self._poller.now() + IDLE_GAUGE_SECONDS
        while self._call is None:
            if not self._template.alive:
                raise TaintedError("the template ended")
            if self._poller.now() >= next_gauge:  # A thread that the tool file started may be growing.
                next_gauge = self._poller.now() + IDLE_GAUGE_SECONDS
                if self._is_over_memory():
                    raise TaintedError("an idle child outgrew its memory")
            self._poller.poll(IDLE_GAUGE_SECONDS)
        return self._call

    def _wait(self, child: Child, until: Callable[[], bool], deadline: float) -> bool:
        """Enforce the limits until `until()` holds or the child has an outcome. False if the time ran out."""
        now = self._poller.now()
        next_gauge, next_prints = now + self._gauge_seconds, now + PRINT_SECONDS
        while not child.outcome and not until():
            if self._template.child_exit is not None or not self._template.alive:
                self._explain_exit(child)
                break
            if now >= (extended := deadline + self._extra_seconds * child.called):
                return False
            self._poller.poll(min(extended, next_gauge, next_prints) - now)
            now = self._poller.now()
            if now >= next_gauge:
                if self._is_over_memory():
                    child.fail("out_of_memory")
                next_gauge = now + self._gauge_seconds
            if now >= next_prints:
                next_prints = now + PRINT_SECONDS
                if child.called:
                    self._link.send(*child.take_prints())
        return True

    def _is_over_memory(self) -> bool:
        """Also schedules the next check, for before the remaining memory could be used up."""
        room_bytes = self._memory_bytes - self._gauge.used_bytes()
        self._gauge_seconds = seconds_to_fill(room_bytes)
        return room_bytes < 0 or self._gauge.count_kills() > 0

    def _explain_exit(self, child: Child) -> None:
        child.drain()  # One that has answered may exit before its answer is read.
        code = self._template.child_exit
        if self._gauge.count_kills():
            child.fail("out_of_memory")
        elif code is None:
            child.fail("crashed", "the process that forks it ended")
        else:
            child.fail_by_exit(code)

    def _grant_access(self) -> None:
        if self._workspace:
            self._workspace.open()
        if self._relay:
            self._relay.open()

    def _finish(self, child: Child) -> None:
        self._poller.poll(0)  # Its last prints.
        assert child.outcome
        # After the report, the worker may sync files, close connections or say that the tool was stopped.
        # In those cases the tool's processes must be dead before it is sent.
        kill_first = (
            self._workspace
            or child.outcome[0] is Kind.FAILURE
            or (self._relay and not self._relay.close_if_idle())
        )
        try:
            if kill_first:
                self._template.kill_tool()
            if self._workspace:
                self._workspace.close()
        finally:
            if kill_first and self._relay:
                self._relay.close()
            self._link.send(*child.report())
        if not kill_first:
            self._poller.poll(_HEAD_START_SECONDS)
            self._template.kill_tool()
        child.close()
        if child.outcome[0] is Kind.FAILURE and self._gauge.count_kills():
            raise TaintedError("the kernel ended a process for want of memory")

    def _read_worker(self) -> bool:
        self._link.read()
        while frame := self._link.take():
            kind, payload = frame
            if kind is Kind.CALL:
                self._call, self._extra_seconds = Invocation.decode(payload), 0
            elif kind is Kind.EXTRA_TIME:
                (self._extra_seconds,) = SECONDS.unpack(payload)
            elif kind is Kind.REPLY and self._child and self._child.called and not self._child.outcome:
                self._child.send(kind, payload)
            elif kind is Kind.NETWORK and self._relay:
                self._relay.receive(payload)
            elif kind is Kind.WORKSPACE and self._workspace:
                self._workspace.receive(payload)
            elif kind is Kind.SETUP:
                self._set_up(Setup.decode(payload))
                self._template.send(kind, payload)
            elif kind is Kind.BUNDLE:
                self._template.send(kind, payload)
        return True

    def _set_up(self, setup: Setup) -> None:
        self._memory_bytes = setup.memory_bytes + OWN_BYTES
        self._has_secrets = bool(setup.secret_names)
        self._setup = setup
        if setup.has_workspace:
            self._gauge = MemoryGauge([SCRATCH, SHARED_MEMORY, TOOLSET, WORKSPACE])
        if setup.has_workspace and setup.lifetime == "call":
            from toolcell_runner.workspace import Workspace

            Path(WORKSPACE).chmod(0o700)
            self._workspace = Workspace(WORKSPACE, partial(self._link.send_files, Kind.WORKSPACE))
        if setup.allowlist:
            from toolcell_runner.network.relay import Relay

            self._relay = Relay(setup.allowlist, self._link.send_network)
