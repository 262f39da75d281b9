"""Runs each call of a session in that session's sandbox, which it wakes if need be."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_runtime.ledger.hosting import SessionGoneError
from toolcell_runtime.ledger.lease import Lease
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore
from toolcell_workers.sandbox.provisioner import Provisioner, SandboxKey
from toolcell_workers.sandbox.sandbox import Execution, SetupError
from toolcell_workers.session.base import SANDBOX_LOST, Order, Session
from toolcell_workers.session.code import CodeSession
from toolcell_workers.session.hosted import Hosted, Visit
from toolcell_workers.session.keeper import Keeper
from toolcell_workers.session.server import ServerSession

_MAX_WAKES = 4
_GROWING_SECONDS = 0.05  # A quicker call cannot have added much to its session.
_ENDED = "The session was closed, or has reached the end of its life."


class _RefusedError(Exception):
    """The call may not use the session."""


class Sessions:
    def __init__(self, settings: Settings, store: FileStore, sandboxes: Provisioner, keeper: Keeper) -> None:
        self.keeper = keeper
        self._settings, self._store, self._sandboxes = settings, store, sandboxes
        self._counting = threading.Lock()

    @contextmanager
    def visit(self, lease: Lease) -> Iterator[Visit]:
        assert lease.session
        with self._counting:
            if hosted := self.keeper.hosted.get(name := (lease.session.id, lease.session.generation)):
                hosted.visits += 1
            else:
                hosted = Hosted(lease.host_session(), self._sandboxes)
                hosted.visits, self.keeper.hosted[name] = 1, hosted
                self.keeper.wake_up.set()
        visit = Visit(lease, hosted)
        try:
            yield visit
        finally:
            if session := hosted.session:
                session.losses.add(visit.untold)
                # Only now, because a save that began before the ledger had counted the call would be stale.
                session.changes += visit.outdates_save
            with self._counting:
                hosted.last_visit_at, hosted.visits = time.monotonic(), hosted.visits - 1
            if hosted.standing != "open":
                self.keeper.wake_up.set()

    def run(self, visit: Visit, key: SandboxKey, order: Order) -> Execution:
        overlap, turn = order.call.overlap, visit.hosted.turn
        if overlap == "later":
            with turn:
                pass
        with nullcontext() if overlap else turn:
            try:
                execution = self._run_awake(visit, key, order)
            except (_RefusedError, SessionGoneError) as error:
                return Execution(CallResult.failure(ErrorKind.DENIED, str(error) or _ENDED))
            except SetupError as error:
                return Execution(error.result, cold_start=True)
            finally:
                visit.outdates_save = (
                    order.attempt.has_begun and order.call.tool.permissions.filesystem is True
                )
        if lost := execution.result.lost:  # The save has it too, and would tell it again.
            visit.untold, visit.outdates_save = lost, True
        return execution

    def _run_awake(self, visit: Visit, key: SandboxKey, order: Order) -> Execution:
        """Tries again if the sandbox turns out to have ended before the call."""
        hosted, cold_start = visit.hosted, False
        for _ in range(_MAX_WAKES):
            session = None
            try:
                with hosted.lock:
                    if hosted.standing != "open":
                        raise _RefusedError(_ENDED)
                    if not (session := hosted.live_session):
                        session, is_cold = self._wake(visit, key, order)
                        cold_start |= is_cold
                    elif key != hosted.key:
                        raise _RefusedError("The session belongs to another toolset.")
                execution = session.run(order)
                if execution.reusable and time.time_ns() - order.attempt.start_ns > _GROWING_SECONDS * 1e9:
                    self._note_growth(session)
                return execution._replace(cold_start=True) if cold_start else execution
            except SANDBOX_LOST as error:
                if session:
                    session.link.fail(ConnectionError(error))
                    if order.attempt.has_begun:
                        return session.explain_loss(error, order.attempt)
        raise UnavailableError("Each sandbox ended before the call could begin.")

    def _note_growth(self, session: Session) -> None:
        """The call's claim on memory ends with its result, so what it leaves must be counted by then."""
        with suppress(*SANDBOX_LOST, UnavailableError):
            session.status = session.status._replace(memory_bytes=session.link.ask_status().memory_bytes)
            self.keeper.on_growth()

    def _wake(self, visit: Visit, key: SandboxKey, order: Order) -> tuple[Session, bool]:
        """Also returns whether that took a cold start."""
        hosted, toolset = visit.hosted, order.call.toolset
        hosted.give_up_sandbox()
        ceiling = self._settings.ceiling_for(key.tenant)
        saved = visit.lease.wake_session(ceiling if toolset.has_kernel else None)
        if isinstance(saved, str):
            raise _RefusedError(_ENDED if saved == "ended" else _too_many(key.tenant, ceiling.sessions))
        while (warm := self._sandboxes.take_warm(key)) and not warm.stream.is_quiet():
            self._sandboxes.give_back(key, warm, reusable=False)
        sandbox = warm or self._sandboxes.start_cold(key, toolset, order.attempt)
        hosted.key, hosted.may_pass_sandbox_on = key, toolset.isolation != "container"
        if toolset.has_kernel:
            session: Session = CodeSession(sandbox, self._settings, self._store, hosted.hosting, order)
        else:
            session = ServerSession(sandbox, self._settings)
        try:
            session.wake(saved, order)
        except BaseException as error:
            session.link.fail(ConnectionError())  # Half woken, it must never be saved.
            if isinstance(error, UsageError):
                raise SetupError(CallResult.failure(ErrorKind.OUTPUT_TOO_LARGE, str(error))) from None
            raise
        finally:
            hosted.session = session
        if toolset.has_kernel:
            self._sandboxes.start_ahead(key, 1)
        return session, not warm


def _too_many(tenant: str, most: int) -> str:
    return (
        f"The tenant {tenant} already has {most} open sessions, the most that it may. Close some "
        "(`toolcell sessions` lists them), or the operator can raise `sessions` in the tenant's ceiling."
    )
