"""The sessions that live on this worker: wakes each for its calls, and saves and puts it away when idle."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.errors import ToolcellError, UnavailableError, UsageError
from toolcell_proto.sessions import Lost
from toolcell_proto.wire.frames import FrameError
from toolcell_runtime.ledger.hosting import Hosting, SessionGoneError, Standing
from toolcell_runtime.ledger.lease import Lease
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore
from toolcell_workers import policy
from toolcell_workers.sandbox import results
from toolcell_workers.sandbox.provisioner import Provisioner, SandboxKey
from toolcell_workers.sandbox.sandbox import Execution, SetupError, StaleError
from toolcell_workers.session.base import Order, Session
from toolcell_workers.session.code import CodeSession
from toolcell_workers.session.server import ServerSession

logger = logging.getLogger(__name__)

SAVE_AFTER_SECONDS = 0.5  # A model thinks for longer than this, and a program's next call comes sooner.

_TICK_SECONDS = 0.1
_CHECK_SECONDS = 2
_RETRY_SECONDS = 5
_CHORES_AT_ONCE = 4
_MAX_WAKES = 4
_SANDBOX_LOST = (OSError, FrameError, StaleError)


class _RefusedError(Exception):
    """The session may not wake."""


class _Hosted:
    def __init__(self, hosting: Hosting) -> None:
        self.hosting = hosting
        self.standing: Standing = "open"
        self.key: SandboxKey | None = None
        self.session: Session | None = None
        self.is_single_use = False
        self.visits = 0
        self.idle_since = self.retry_at = 0.0
        self.has_chore = False
        self.lock = threading.RLock()
        """Held while its sandbox is being set up or given up."""


class Visit:
    """One call's use of its session, which lasts until the call's result has been recorded."""

    def __init__(self, lease: Lease, hosted: _Hosted) -> None:
        self.lease, self.hosted = lease, hosted
        self.untold: Lost | None = None
        """Clear it once the ledger has the result. Otherwise the next result tells of it."""


class Sessions:
    def __init__(
        self,
        settings: Settings,
        store: FileStore,
        sandboxes: Provisioner,
        check: Callable[[Sequence[Hosting]], list[Standing]],
        most_idle_bytes: int,
    ) -> None:
        self._settings, self._store, self._sandboxes, self._check = settings, store, sandboxes, check
        self._most_idle_bytes = most_idle_bytes
        self._hosted: dict[tuple[str, str], _Hosted] = {}
        self._lock = threading.Lock()
        self._chores = ThreadPoolExecutor(_CHORES_AT_ONCE, "session chore")
        self._nudged = threading.Event()
        self._check_at = 0.0
        self._is_draining = self._is_closed = False
        threading.Thread(target=self._keep, name="session keeper", daemon=True).start()

    @contextmanager
    def visit(self, lease: Lease) -> Iterator[Visit]:
        assert lease.session
        with self._lock:
            if not (hosted := self._hosted.get(name := (lease.session.id, lease.session.generation))):
                hosted = self._hosted[name] = _Hosted(lease.host_session())
                self._nudged.set()
            hosted.visits += 1
        visit = Visit(lease, hosted)
        try:
            yield visit
        finally:
            if visit.untold and (session := hosted.session):
                session.losses.add(visit.untold)
            with self._lock:
                hosted.visits, hosted.idle_since = hosted.visits - 1, time.monotonic()

    def run(self, visit: Visit, key: SandboxKey, order: Order) -> Execution:
        """Wakes the session if need be, and again if its sandbox turns out to have ended before the call."""
        cold_start = False
        for _ in range(_MAX_WAKES):
            session = None
            try:
                with visit.hosted.lock:
                    if not (session := visit.hosted.session) or session.link.error:
                        session, is_cold = self._wake(visit, key, order)
                        cold_start |= is_cold
                    elif key != visit.hosted.key:
                        raise _RefusedError("The session belongs to another toolset.")
                execution = session.run(order)
                visit.untold = execution.result.lost
                return execution._replace(cold_start=cold_start)
            except _SANDBOX_LOST as error:
                if session:
                    session.link.fail(ConnectionError(error))
                if order.attempt.has_begun:
                    return Execution(results.crashed("the session's sandbox ended"), reusable=False)
            except (_RefusedError, SessionGoneError) as error:
                return Execution(CallResult.failure(ErrorKind.DENIED, str(error) or _ENDED))
            except SetupError as error:
                return Execution(error.result, cold_start=True)
        raise UnavailableError("Each sandbox ended before the call could begin.")

    def nudge(self) -> None:
        """Some session has ended."""
        self._check_at = 0
        self._nudged.set()

    def drain(self) -> bool:
        """Save every session and let it go. Returns whether none is left but those in use."""
        self._is_draining = True
        self._nudged.set()
        return all(hosted.visits for hosted in list(self._hosted.values()))

    def close(self) -> None:
        self._is_closed = True
        self._nudged.set()
        self._chores.shutdown(wait=False, cancel_futures=True)

    def _wake(self, visit: Visit, key: SandboxKey, order: Order) -> tuple[Session, bool]:
        hosted, toolset = visit.hosted, order.call.toolset
        self._give_up_sandbox(hosted)
        ceiling = policy.ceiling_for(key.tenant, self._settings)
        saved = visit.lease.wake_session(ceiling.sessions, ceiling.session_seconds)
        if isinstance(saved, str):
            raise _RefusedError(_ENDED if saved == "ended" else _too_many(key.tenant, ceiling.sessions))
        while (warm := self._sandboxes.take_warm(key)) and not warm.stream.is_quiet():
            self._sandboxes.give_back(key, warm, reusable=False)
        sandbox = warm or self._sandboxes.start_cold(key, toolset, order.attempt)
        hosted.key, hosted.is_single_use = key, toolset.isolation == "container"
        if toolset.has_kernel:
            session: Session = CodeSession(sandbox, self._settings, self._store, hosted.hosting, order)
        else:
            session = ServerSession(sandbox, self._settings)
        hosted.session = session
        try:
            session.wake(saved, order)
        except BaseException as error:
            session.link.fail(ConnectionError())  # Half woken, it must never be saved.
            if isinstance(error, UsageError):
                raise SetupError(CallResult.failure(ErrorKind.OUTPUT_TOO_LARGE, str(error))) from None
            raise
        if toolset.has_kernel:
            self._chores.submit(self._sandboxes.start_ahead, key, 1)
        return session, not warm

    def _keep(self) -> None:
        while not self._is_closed:
            self._nudged.wait(_TICK_SECONDS if self._hosted else None)
            self._nudged.clear()
            try:
                self._check_standing()
                self._start_chores()
            except ToolcellError as error:
                logger.warning("%s", error)
            except Exception:
                if not self._is_closed:
                    logger.exception("The sessions could not be tended.")

    def _check_standing(self) -> None:
        if time.monotonic() >= self._check_at and (all_hosted := list(self._hosted.values())):
            self._check_at = time.monotonic() + _CHECK_SECONDS
            for hosted, standing in zip(
                all_hosted, self._check([each.hosting for each in all_hosted]), strict=True
            ):
                hosted.standing = standing

    def _start_chores(self) -> None:
        now = time.monotonic()
        idle = sorted(
            (each for each in list(self._hosted.values()) if not each.visits),
            key=lambda each: -each.idle_since,
        )
        held_bytes = 0
        for hosted in idle:  # The most recently used come first, and keep their sandboxes.
            session, idle_seconds = hosted.session, now - hosted.idle_since
            is_crowded = held_bytes > self._most_idle_bytes
            held_bytes += session.memory_bytes if session else 0
            if hosted.has_chore or now < hosted.retry_at:
                continue
            if (
                not session
                or session.link.error
                or hosted.standing != "open"
                or self._is_draining
                or idle_seconds >= self._patience_seconds(session, is_crowded)
            ):
                chore = self._put_away
            elif idle_seconds >= SAVE_AFTER_SECONDS and session.is_due_to_save(is_leaving=False):
                chore = self._save
            else:
                continue
            hosted.has_chore = True
            self._chores.submit(self._do, chore, hosted)

    def _patience_seconds(self, session: Session, is_crowded: bool) -> float:
        """How long it may stay idle in its sandbox."""
        short, long = self._settings.session_idle_seconds, self._settings.idle_seconds
        if session.is_saved and session.is_whole_when_saved:
            return SAVE_AFTER_SECONDS if is_crowded else min(max(short, SAVE_AFTER_SECONDS), long)
        return min(max(short, _RETRY_SECONDS), long) if is_crowded else long

    def _do(self, chore: Callable[[_Hosted], None], hosted: _Hosted) -> None:
        session = hosted.session
        try:
            chore(hosted)
        except SessionGoneError:
            hosted.standing = "gone"
        except _SANDBOX_LOST as error:
            logger.warning("A session's sandbox ended before it was saved: %r", error)
            if session:
                session.link.fail(ConnectionError(error))
        except Exception as error:
            logger.warning(
                "A session could not be saved: %s", error, exc_info=not isinstance(error, ToolcellError)
            )
            hosted.retry_at = time.monotonic() + _RETRY_SECONDS
            if session and hosted.standing != "open":  # Whoever has ended it is waiting.
                session.link.fail(ConnectionError(error))
                hosted.retry_at = 0
        finally:
            hosted.has_chore = False
            if self._is_draining or hosted.standing != "open":
                self._nudged.set()

    def _save(self, hosted: _Hosted) -> None:
        if hosted.session and not hosted.visits:
            hosted.session.save("idle")

    def _put_away(self, hosted: _Hosted) -> None:
        session, standing, idle_since = hosted.session, hosted.standing, hosted.idle_since
        is_alive = bool(session and not session.link.error)
        if session and standing != "open":
            session.close_gate()
        if session and is_alive and standing in ("closed", "job_ended"):
            session.save(standing)
        elif session and is_alive and standing == "open" and session.is_due_to_save(is_leaving=True):
            session.save("leaving")
        with hosted.lock:
            if hosted.visits or hosted.idle_since != idle_since:
                return
            is_saved = bool(session and is_alive and session.is_saved)
            if standing != "open":  # Its processes must be gone when its owner is told that it has ended.
                self._give_up_sandbox(hosted)
            with suppress(SessionGoneError):
                if not hosted.hosting.release(is_saved=is_saved):
                    hosted.retry_at = time.monotonic() + _TICK_SECONDS
                    return
            with self._lock:
                del self._hosted[hosted.hosting.id, hosted.hosting.generation]
            self._give_up_sandbox(hosted)

    def _give_up_sandbox(self, hosted: _Hosted) -> None:
        if (session := hosted.session) and hosted.key:
            hosted.session = None
            session.close_gate()
            is_reusable = not (hosted.is_single_use or self._is_draining) and session.clean()
            session.link.fail(ConnectionError())
            self._sandboxes.give_back(hosted.key, session.sandbox, is_reusable)


_ENDED = "The session was closed, or has reached the end of its life."


def _too_many(tenant: str, most: int) -> str:
    return (
        f"The tenant {tenant} already has {most} open sessions, the most that it may. Close some "
        "(`toolcell sessions` lists them), or the operator can raise `sessions` in the tenant's ceiling."
    )
