"""What the host asks of any session that has a sandbox, and what the two kinds share."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Literal, NamedTuple

from toolcell_proto.calls import Call, CallResult
from toolcell_proto.spans import SpanName
from toolcell_proto.wire.frames import FrameError, Kind
from toolcell_proto.wire.messages import Invocation, Status
from toolcell_runtime.ledger.replies import SavedSession
from toolcell_workers.attempt import Attempt
from toolcell_workers.nested import NestedCalls
from toolcell_workers.network import Gate
from toolcell_workers.sandbox import results
from toolcell_workers.sandbox.call_reader import CallReader
from toolcell_workers.sandbox.requests import ServiceTable
from toolcell_workers.sandbox.sandbox import (
    SYNC_SILENCE_SECONDS,
    UNMEASURED_BYTES,
    Execution,
    Sandbox,
    StaleError,
)
from toolcell_workers.secrets import Secrets
from toolcell_workers.session.link import Link
from toolcell_workers.session.losses import Losses

SANDBOX_LOST = (OSError, FrameError, StaleError)
"""What any method of a session raises if its sandbox has ended."""

Occasion = Literal["idle", "fork", "leaving", "job_ended", "closed"]
"""Why a session is saved. Of a closed one, only the workspace is."""


class Order(NamedTuple):
    """A call, with all that it takes to run it."""

    call: Call
    attempt: Attempt
    invocation: Invocation
    secrets: Secrets
    services: ServiceTable
    nested: NestedCalls | None = None


class Session(ABC):
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.losses = Losses()
        self.status = Status()
        self.changes = 0
        """How often a call has outdated the save."""
        self._gate: Gate | None = None
        self.link = Link(sandbox.stream, self._receive_network, self.losses)

    @property
    def memory_bytes(self) -> int:
        return max(self.sandbox.memory_bytes, self.status.memory_bytes + UNMEASURED_BYTES)

    @property
    def is_saved(self) -> bool:
        """Whether the ledger's save includes every call."""
        return False

    @property
    def is_whole_when_saved(self) -> bool:
        """Whether giving up the sandbox would lose nothing."""
        return False

    @abstractmethod
    def wake(self, saved: SavedSession, order: Order) -> None: ...

    @abstractmethod
    def run(self, order: Order) -> Execution: ...

    def is_due_to_save(self, *, is_leaving: bool) -> bool:
        return False

    def save(self, occasion: Occasion) -> None:  # noqa: B027  (An MCP server cannot be saved.)
        pass

    def abandon_save(self) -> None:  # noqa: B027
        """Cut short a save that is under way, without waiting."""

    def close_gate(self) -> None:
        if gate := self._gate:
            gate.close()

    def clean(self) -> bool:
        """Returns whether the sandbox can serve another session."""
        with suppress(OSError):
            return not self.link.error and self.link.clean()
        return False

    def explain_loss(self, error: Exception, attempt: Attempt) -> Execution:
        """For one of SANDBOX_LOST that came after the call had begun, as while its files were committed."""
        cause = self.link.error if isinstance(error, StaleError) and self.link.error else error
        return Execution(self.sandbox.abandon(cause, SYNC_SILENCE_SECONDS, attempt), reusable=False)

    def _invoke(self, kind: Kind, order: Order) -> tuple[Execution | None, Status]:
        """No execution if the call has not begun, because there is no kernel."""
        attempt, seconds = order.attempt, order.invocation.timeout_seconds
        memory_bytes = self.sandbox.spec.memory_bytes
        result: CallResult | None
        with self.link.channel() as channel, attempt.span(SpanName.SANDBOX) as timer:
            if not attempt.begin_in_session():
                return Execution(results.cancelled()), self.status._replace(kernel_end="")
            reader = CallReader(
                seconds, memory_bytes, order.secrets, order.services, attempt.report_print, channel.send
            )
            attempt.pause_clock = reader.clock.paused
            attempt.on_stop(channel.cancel)
            try:
                result = channel.call(kind, order.invocation, reader)
            except (OSError, FrameError) as error:
                self.link.fail(error)
                result = self.sandbox.abandon(error, seconds, attempt)
            finally:
                attempt.on_stop(None)
            timer.error = result.error.kind if result and result.error else None
        self.status = channel.status
        if not result:
            return None, channel.status
        return Execution(
            reader.with_prints(result), not self.link.error, reader.tool_spans(timer.span)
        ), channel.status

    def _receive_network(self, payload: bytes) -> None:
        if not (gate := self._gate):
            raise FrameError("an unexpected NETWORK")
        gate.receive(payload)
