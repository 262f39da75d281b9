"""The worker's end of one sandbox, which runs one call at a time. Discard it after any exception."""

import logging
import threading
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import NamedTuple, cast

from toolcell_proto.calls import Call, CallResult, ErrorKind
from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.sessions import Inventory
from toolcell_proto.spans import Span, SpanName
from toolcell_proto.wire.frames import COUNT, Frame, FrameError, Kind
from toolcell_proto.wire.messages import Invocation, Setup
from toolcell_runtime.store import FileStore
from toolcell_workers.attempt import Attempt
from toolcell_workers.countdown import Countdown
from toolcell_workers.engine import postmortem
from toolcell_workers.engine.containers import Container, Containers
from toolcell_workers.engine.options import ContainerSpec
from toolcell_workers.network import Gate
from toolcell_workers.sandbox import results
from toolcell_workers.sandbox.call_reader import CallReader
from toolcell_workers.sandbox.requests import NO_SERVICES, ServiceTable
from toolcell_workers.secrets import Secrets
from toolcell_workers.workspace import WorkspaceMirror
from toolcell_workers.workspace.patient_store import PatientStore
from toolcell_workers.workspace.redaction import SecretInBinaryError

logger = logging.getLogger(__name__)

SYNC_SILENCE_SECONDS = 120
UNMEASURED_BYTES = 24 * MB  # An idle sandbox's child, its files, and the engine's process for it.


class StaleError(Exception):
    """The sandbox cannot take the call, which has not begun, so another may."""


class SetupError(Exception):
    """The toolset's imports hung, crashed or ran out of memory."""

    def __init__(self, result: CallResult) -> None:
        self.result = result


class Execution(NamedTuple):
    """What came of using a sandbox."""

    result: CallResult
    reusable: bool = True
    tool_spans: Sequence[Span] = ()
    manifest: str | None = None
    """The digest of the new manifest, if the call changed any files."""
    cold_start: bool = False
    inventory: Inventory | None = None
    """What the call's session now holds, if that has changed."""


class Sandbox:
    def __init__(
        self, containers: Containers, container: Container, spec: ContainerSpec, store: FileStore
    ) -> None:
        self.spec = spec
        self.send_network = partial(container.stream.send, Kind.NETWORK)
        self._containers = containers
        self._container = container
        self.stream = container.stream
        self._interrupted = threading.Event()
        store = cast(FileStore, PatientStore(store, self._interrupted))
        self._mirror = WorkspaceMirror(store, partial(self.stream.send, Kind.WORKSPACE), self._receive_files)
        self._resident_bytes = self._measured_bytes = 0

    @property
    def memory_bytes(self) -> int:
        """What it costs to keep idle: as last measured, unless it is known to hold more."""
        return max(self._measured_bytes, self._resident_bytes + UNMEASURED_BYTES + self._mirror.size_bytes)

    @property
    def workspace_id(self) -> str | None:
        return self._mirror.workspace_id

    @property
    def may_hold_files(self) -> bool:
        return self._mirror.may_hold_files

    def set_up(self, setup: Setup, bundle: bytes, seconds: float) -> None:
        with suppress(ConnectionError):  # It has died, and the reason is still to be read.
            self.stream.send(Kind.SETUP, setup.encode())
            self.stream.send(Kind.BUNDLE, bundle)
        try:
            kind, payload = self.stream.receive(Countdown(seconds))
            if kind is Kind.READY and len(payload) == COUNT.size:
                self._resident_bytes = min(COUNT.unpack(payload)[0], self.spec.memory_bytes) + len(bundle)
                return
            result = results.read_failure(payload, seconds, self.spec.memory_bytes)
        except TimeoutError:
            result = self._explain_silence(seconds, importing=True)
        except (OSError, FrameError) as error:
            result = self._explain_end(error)
        raise SetupError(result)

    def measure(self) -> None:
        self._measured_bytes = self._containers.measure(self._container) or self._measured_bytes

    def check_usable(self) -> None:
        if not self.stream.is_quiet():
            raise StaleError

    def fill_workspace(self, call: Call, attempt: Attempt) -> None:
        """Raises UsageError if the files do not fit the tool's disk."""
        if self.spec.has_workspace:
            try:
                with attempt.span(SpanName.WORKSPACE_SYNC):
                    self._mirror.fill(call, attempt.manifest)
            except (OSError, FrameError) as error:
                raise StaleError from error

    def call(
        self,
        invocation: Invocation,
        attempt: Attempt,
        secrets: Secrets,
        gate: Gate | None = None,
        services: ServiceTable = NO_SERVICES,
    ) -> Execution:
        seconds, reusable = invocation.timeout_seconds, True
        reader = CallReader(
            seconds, self.spec.memory_bytes, secrets, services, attempt.report_print, self.stream.send
        )
        attempt.pause_clock = reader.clock.paused
        with closing(gate) if gate else nullcontext(), attempt.span(SpanName.SANDBOX) as timer:
            try:
                self.stream.send(Kind.CALL, *invocation.encode())
            except OSError as error:
                raise StaleError from error
            attempt.has_begun = True
            try:
                result = self._read_until_result(reader, gate)
            except (OSError, FrameError) as error:
                result, reusable = self.abandon(error, seconds, attempt), False
            finally:
                reader.close()
            if result.error:
                timer.error = result.error.kind
        result = reader.with_prints(result)
        return Execution(gate.explain(result) if gate else result, reusable, reader.tool_spans(timer.span))

    def save_workspace(
        self, call: Call, attempt: Attempt, secrets: Secrets, execution: Execution
    ) -> Execution:
        try:
            with attempt.span(SpanName.WORKSPACE_SYNC):
                saved = self._mirror.collect(call, secrets)
            result = execution.result.model_copy(update={"files": saved.files, "notices": saved.notices})
            return execution._replace(result=result, manifest=saved.digest)
        except SecretInBinaryError as error:
            failure = CallResult.failure(ErrorKind.DENIED, str(error))
        except UsageError as error:
            failure = CallResult.failure(ErrorKind.OUTPUT_TOO_LARGE, str(error))
        except UnavailableError as error:
            failure = results.unavailable(str(error))
        except StaleError:
            failure = results.crashed("its sandbox ended before its files were saved")
        except (OSError, FrameError) as error:
            failure = self.abandon(error, SYNC_SILENCE_SECONDS, attempt)
        result = execution.result.model_copy(update={"output": None, "images": (), "error": failure.error})
        return execution._replace(result=result, reusable=False)

    def interrupt(self) -> None:
        """End the call in progress, from any thread."""
        self._interrupted.set()
        self.stream.interrupt()

    def discard(self) -> None:
        self._containers.discard(self._container)

    def abandon(self, error: Exception, seconds: float, attempt: Attempt) -> CallResult:
        """Kill a sandbox that has stopped speaking the protocol, and say why the call has no answer."""
        is_overdue = isinstance(error, TimeoutError) and not attempt.stopped
        overdue = self._explain_silence(seconds) if is_overdue else None  # While it can still be seen.
        self.interrupt()
        self._containers.kill(self._container)
        return overdue or (results.cancelled() if attempt.stopped else self._explain_end(error))

    def _read_until_result(self, reader: CallReader, gate: Gate | None) -> CallResult:
        while True:
            kind, payload = self._receive(reader.clock)
            if kind is Kind.NETWORK and gate:
                gate.receive(payload)
            elif result := reader.feed(kind, payload):
                return result

    def _explain_silence(self, seconds: float, *, importing: bool = False) -> CallResult:
        try:
            cause = postmortem.outside_cause_of_silence(self._container.name, may_be_idle=importing)
        except UnavailableError as error:
            return results.unavailable(str(error))
        if cause:
            return results.unavailable(f"The sandbox did not answer: {cause}.")
        return results.timed_out(seconds, importing=importing)

    def _explain_end(self, error: Exception) -> CallResult:
        if isinstance(error, FrameError):
            return results.crashed(f"its sandbox sent {error}")
        try:
            if self._containers.ran_out_of_memory(self._container):
                return results.out_of_memory(self.spec.memory_bytes)
            cause = postmortem.outside_cause_of_end(self._container.name)
        except UnavailableError as failure:
            return results.unavailable(str(failure))
        if cause:
            return results.unavailable(f"The sandbox ended: {cause}.")
        return results.crashed(f"its sandbox ended. {self.stream.stderr}".rstrip(". "))

    def _receive_files(self) -> bytes:
        kind, payload = self._receive(Countdown(SYNC_SILENCE_SECONDS))
        if kind is not Kind.WORKSPACE:
            raise FrameError(f"{kind.name} in place of its files")
        return payload

    def _receive(self, countdown: Countdown) -> Frame:
        frame = self.stream.receive(countdown)
        if frame[0] is Kind.TAINTED:
            logger.info("A sandbox retired, because %s.", frame[1][:200].decode(errors="replace"))
            raise StaleError
        return frame
