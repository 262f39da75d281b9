"""A role's hold on one piece of work. Once the lease is lost, the ledger ignores all that is done with it."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Coroutine, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from toolcell_proto.calls import Call, CallError, CallResult, ErrorKind
from toolcell_proto.errors import BusyError, UnavailableError
from toolcell_proto.events import Event
from toolcell_proto.sessions import Inventory
from toolcell_proto.spans import Span
from toolcell_runtime.ledger.children import Children
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import BlockingConnection, run_now
from toolcell_runtime.ledger.history import Histories
from toolcell_runtime.ledger.hosting import Hosting
from toolcell_runtime.ledger.replies import SavedSession, Ticket
from toolcell_runtime.ledger.script import DAMAGED, DamagedValueError, key, operation
from toolcell_runtime.ledger.values import Account, Values
from toolcell_runtime.settings import Ceiling

log = logging.getLogger(__name__)

T = TypeVar("T")
RetryCount = Literal["failures", "early_reruns", "late_reruns"]

_STORE_RETRY_SECONDS = 2
_ROOM_RETRY_SECONDS = 0.25


class SessionNews(NamedTuple):
    """What a call has done to its session."""

    has_begun: bool
    lost_sandbox: bool
    inventory: Inventory | None
    """If it has changed."""

    def as_options(self) -> dict[str, Any]:
        inventory = self.inventory and self.inventory.model_dump_json()
        return {"never_began": not self.has_begun, "lost_sandbox": self.lost_sandbox, "inventory": inventory}


class Lease:
    def __init__(self, connection: BlockingConnection, ticket: Ticket, values: Values) -> None:
        self._connection = connection
        self._values = values
        self._account = Account(ticket.job_id or ticket.id, ticket.tenant)
        self._payload = ticket.payload
        self._batches = itertools.count(1)
        self._emitting = threading.Lock()
        self._interrupt: Callable[[], None] | None = None
        self._interrupting = threading.RLock()
        self.id, self.token, self.job_id, self.session = (
            ticket.id,
            ticket.token,
            ticket.job_id,
            ticket.session,
        )
        self.attempt, self.failures, self.lost = ticket.attempt, ticket.failures, ticket.lost
        self.early_reruns, self.late_reruns = ticket.early_reruns, ticket.late_reruns
        self.submitted_ns, self.queued_ns = ticket.submitted_us * 1000, ticket.queued_us * 1000
        self.manifest = ticket.manifest or None
        self.memory = ticket.memory
        self.large_arguments: bytes | memoryview = b""
        """Read with the payload, which then has none of its own."""
        self.stopped = threading.Event()
        self.has_left_spans = False
        """Whether the attempt's spans are among its job's events, from which an orchestrator exports them."""
        self.delayed = False
        """The work was put off, so the role's next heartbeat may be due sooner."""

    def payload(self) -> bytes | None:
        """The call or the load. None if it cannot be read, and then the lease is over."""

        async def read() -> bytes:
            fetch = ("HGET", key("work", self.id), "payload")
            if not (record := self._payload.encode() if self._payload else await self._values.send(fetch)):
                raise DamagedValueError(DAMAGED)
            record, self.large_arguments = await self._values.unpack_work(record)
            return record

        return self._try_reading(read())

    def stop(self) -> None:
        with self._interrupting:
            self.stopped.set()
            if self._interrupt:
                self._interrupt()

    def on_stop(self, interrupt: Callable[[], None] | None) -> None:
        """Set what `stop` calls. Once this returns, the one set before is not running and never will."""
        with self._interrupting:
            self._interrupt = interrupt
            if interrupt and self.stopped.is_set():
                interrupt()

    def emit(self, *events: Event) -> None:
        with self._emitting:
            self._run("emit", number=next(self._batches), events=list(map(self._pack_event, events)))

    def report_waiting(self, reason: str) -> None:
        self._run("report_waiting", reason=reason)

    def begin_effect(self, *, once: bool) -> bool:
        """Whether the lease still holds. With `once`, losing it from now on means `outcome_unknown`."""
        return bool(self._run("begin_effect", once=once))

    def make_children(self) -> Children:
        client = LedgerClient(self._connection, self._account.tenant, values=self._values)
        return Children(client, self.id, self.token, bool(self.job_id), self._pack, self._pack_call)

    def host_session(self) -> Hosting:
        assert self.session
        return Hosting(self._connection, self.session)

    def wake_session(self, ceiling: Ceiling | None) -> SavedSession | Literal["ended", "too_many"]:
        """The ceiling limits a new session's life, and how many the tenant has. An MCP server has none."""
        assert self.session
        limits = ceiling and {"sessions": ceiling.sessions, "life_ms": round(ceiling.session_seconds * 1000)}
        reply = self._run("wake_session", generation=self.session.generation, limits=limits)
        if reply in (None, b"ended", b"too_many"):
            return "too_many" if reply == b"too_many" else "ended"
        return SavedSession.model_validate_json(reply)

    def finish(
        self,
        result: CallResult,
        spans: Sequence[Span] = (),
        manifest: str | None = None,
        session: SessionNews | None = None,
        encoded: bytes | None = None,
    ) -> bool:
        """Record the result, and with it the workspace's new manifest. False if the lease was lost.

        `encoded` is the result as JSON, for one whose output is too large to be worth parsing.
        """
        error = result.error
        reply = self._run(
            "finish",
            self._pack(encoded or result.model_dump_json(exclude_defaults=True)),
            spans=self._pack(_encode_spans(spans)) if self.job_id else None,
            manifest=manifest,
            **(session.as_options() if session else {}),
            failed=not result.ok,
            had_no_effect=error and (error.retryable or error.kind is ErrorKind.INVALID_ARGUMENTS),
        )
        self.has_left_spans = bool(reply and self.job_id)
        return bool(reply)

    def retry(
        self, error: CallError, seconds: float, spans: Sequence[Span], *, count: RetryCount = "failures"
    ) -> None:
        """`count` is the field of later tickets that this adds to. `failures` use up the tool's `retries`."""
        self.delayed = True
        reply = self._run(
            "retry",
            error=self._pack(error.model_dump_json()) if self.job_id else None,
            seconds=round(seconds, 3),
            count=count,
            spans=self._pack(_encode_spans(spans)) if self.job_id else None,
            reason=f"backoff after attempt {self.attempt} ({error.kind})",
        )
        self.has_left_spans = bool(reply and self.job_id)

    def give_back(self, max_lost: int | None = None, outage: str | None = None) -> None:
        """Leave the work to other roles.

        With `max_lost`, this counts as a lost attempt. With `outage`, this role is given no more work.
        """
        self._run("give_back", max_lost=max_lost, outage=outage)

    def _pack(self, record: str | bytes, *shared: Any) -> bytes:
        return self._wait_for_room(lambda: self._values.pack(self._account, record, shared))

    def _pack_call(self, call: Call) -> bytes:
        return self._wait_for_room(lambda: self._values.pack_work(self._account, call, [call.context]))

    def _pack_event(self, event: Event) -> str | bytes:
        if not self.job_id:  # It is a piece of the call's prints, which are limited.
            return event.model_dump_json(exclude={"id"})
        return self._wait_for_room(lambda: Histories(self._values).pack_event(self._account, event))

    def _wait_for_room(self, pack: Callable[[], Coroutine[Any, Any, bytes]]) -> bytes:
        """A large value that no store takes waits while Redis is full, until the lease ends."""
        while True:
            try:
                return run_now(pack())
            except BusyError:
                self.report_waiting("room in Redis, or a file store that all roles share")
                if self.stopped.wait(_ROOM_RETRY_SECONDS):
                    raise

    def _try_reading(self, reading: Coroutine[Any, Any, T]) -> T | None:
        """If the work's records cannot be read, it ends or waits, and this returns None."""
        try:
            return run_now(reading)
        except (DamagedValueError, ValidationError) as error:
            if self._run("abandon", message=DAMAGED):
                log.error("%s was ended, because its records cannot be read. %s", self.id, error)
        except UnavailableError as error:
            log.warning("%s has to wait. %s", self.id, error)
            self.delayed = True
            self._run("put_off", seconds=_STORE_RETRY_SECONDS, reason="the file store to answer")
        return None

    def _run(self, name: str, blob: bytes | str = "", /, **options: Any) -> Any:
        command = operation(name, blob, id=self.id, token=self.token, **options)
        execute = self._connection.execute_in_batch if name == "finish" else self._connection.execute
        reply = execute(command, math.inf)  # However long Redis is away, a result is worth keeping for it.
        if reply is None:
            self.stopped.set()
        return reply


@cache
def _spans_adapter() -> TypeAdapter[Sequence[Span]]:
    return TypeAdapter(Sequence[Span])


def _encode_spans(spans: Sequence[Span]) -> str:
    return _spans_adapter().dump_json(spans).decode()
