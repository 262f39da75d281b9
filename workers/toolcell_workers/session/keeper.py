"""Looks after a worker's sessions between their calls: saves each, and lets it go when it is idle or over."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from toolcell_proto.errors import ToolcellError
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.hosting import Hosting, SessionGoneError, Standing
from toolcell_runtime.ledger.memory import Shortfall
from toolcell_runtime.settings import Settings
from toolcell_workers.sandbox.meter import Idle
from toolcell_workers.session.base import SANDBOX_LOST, Session
from toolcell_workers.session.hosted import Hosted

logger = logging.getLogger(__name__)

SAVE_AFTER_SECONDS = 0.5  # A model thinks for longer than this, and a program's next call comes sooner.

_TICK_SECONDS = 0.1
_CHECK_SECONDS = 2
_RETRY_SECONDS = 2
_LAST_SAVE_SECONDS = 30  # How long an ended session waits for a store that fails.
_CHORES_PER_TENANT = 4  # So that one tenant's slow saves hold up no other's.

Chore = Callable[[Hosted], None]
CheckSessions = Callable[[Sequence[Hosting]], list[Standing]]


class Keeper:
    def __init__(self, settings: Settings, check: CheckSessions, most_idle_bytes: int) -> None:
        self.hosted: dict[tuple[str, str], Hosted] = {}
        """By id and generation."""
        self.wake_up = threading.Event()
        self._settings, self._check, self._most_idle_bytes = settings, check, most_idle_bytes
        self._short_patience_seconds = min(
            max(settings.session_idle_seconds, _RETRY_SECONDS), settings.idle_seconds
        )
        self.on_growth: Callable[[], None] = lambda: None
        """Called when a call may have grown its session, before the ledger learns that the call has ended."""
        self._room: tuple[float, Shortfall] = (math.inf, Shortfall())
        """What the sessions may hold between them while the engine is short of memory, and why."""
        self._check_at = 0.0
        self._is_draining = self._is_closed = False
        threading.Thread(target=self._keep, name="session keeper", daemon=True).start()

    def nudge(self) -> None:
        """Some session may have ended."""
        self._check_at = 0
        self.wake_up.set()

    def measure(self) -> dict[str, Any]:
        """The sessions' fields of a `MemoryStatus`."""
        sizes = {each: size for each in self.hosted.copy().values() if (size := each.memory_bytes)}
        return {
            "sessions": {each.hosting.id: size for each, size in sizes.items()},
            "precious_bytes": sum(
                size for each, size in sizes.items() if not each.visits and _would_lose(each)
            ),
            "stuck_bytes": sum(size for each, size in sizes.items() if each.is_stuck),
        }

    def list_idle(self) -> list[Idle]:
        return [
            Idle(session.sandbox, each.last_visit_at, is_active=_may_grow(session))
            for each in self.hosted.copy().values()
            if (session := each.live_session) and not each.visits
        ]

    def make_room(self, held_bytes: int, shortfall: Shortfall) -> None:
        """Put away idle sessions, until they hold that much less than `held_bytes`."""
        self._room = (held_bytes - shortfall.size_bytes if shortfall.size_bytes else math.inf, shortfall)

    def drain(self) -> bool:
        """Save every session and let it go. Returns whether none is left but those in use."""
        self._is_draining = True
        self.wake_up.set()
        return all(each.visits and not each.has_chore for each in list(self.hosted.values()))

    def close(self) -> None:
        """Start no more saves. One could keep half of a call that the worker has handed back."""
        self._is_closed = True
        self.wake_up.set()

    def _keep(self) -> None:
        while not self._is_closed:
            self.wake_up.wait(_TICK_SECONDS if self.hosted else None)
            self.wake_up.clear()
            try:
                self._check_standing()
                self._start_chores()
            except ToolcellError as error:
                logger.warning("%s", error)
            except Exception:
                logger.exception("The sessions could not be tended.")

    def _check_standing(self) -> None:
        if time.monotonic() >= self._check_at and (all_hosted := list(self.hosted.values())):
            self._check_at = time.monotonic() + _CHECK_SECONDS
            standings = self._check([each.hosting for each in all_hosted])
            for hosted, standing in zip(all_hosted, standings, strict=True):
                if standing not in ("open", hosted.standing):
                    hosted.end(standing)

    def _start_chores(self) -> None:
        # The most recently used come first, and keep their sandboxes.
        all_hosted = sorted(self.hosted.copy().values(), key=lambda each: -each.last_visit_at)
        running = Counter(_tenant_of(each) for each in all_hosted if each.has_chore)
        self._mark_evicted(all_hosted)
        for hosted in all_hosted:
            must_wait = hosted.standing == "open" and running[_tenant_of(hosted)] >= _CHORES_PER_TENANT
            if not (hosted.has_chore or must_wait) and (chore := self._choose_chore(hosted)):
                hosted.has_chore = True
                running[_tenant_of(hosted)] += 1
                threading.Thread(
                    target=self._do, args=[chore, hosted], name="session chore", daemon=True
                ).start()

    def _mark_evicted(self, all_hosted: list[Hosted]) -> None:
        """Frees what the engine lacks, and what idle sessions, but for the latest, hold past their share.

        The longest idle go first. One that would lose something goes last, and only if that is urgent.
        """
        most_bytes, shortfall = self._room
        lacking_bytes = sum(each.memory_bytes for each in all_hosted) - most_bytes
        idle = [each for each in all_hosted if not each.visits]
        excess_bytes = sum(each.memory_bytes for each in idle[1:]) - self._most_idle_bytes
        for hosted in sorted(all_hosted, key=lambda each: (_would_lose(each), each.last_visit_at)):
            is_stale = time.monotonic() - hosted.last_visit_at >= self._short_patience_seconds
            hosted.may_lose = (lacking_bytes > 0 and shortfall.is_urgent) or (excess_bytes > 0 and is_stale)
            may_go = not hosted.visits and hosted.hosting.id != shortfall.waiting_session
            is_needed = lacking_bytes > 0 or excess_bytes > 0
            hosted.is_evicted = is_needed and may_go and (hosted.may_lose or not _would_lose(hosted))
            if hosted.is_evicted and not hosted.is_stuck:
                lacking_bytes -= hosted.memory_bytes
                excess_bytes -= hosted.memory_bytes

    def _choose_chore(self, hosted: Hosted) -> Chore | None:
        now, session = time.monotonic(), hosted.live_session
        idle_seconds = now - hosted.last_visit_at
        if self._is_closed or hosted.has_left or now < hosted.retry_at:
            return None
        if hosted.standing != "open":
            return None if hosted.visits else self._finish
        if hosted.is_evicted and session and idle_seconds >= SAVE_AFTER_SECONDS:
            return self._evict
        if not hosted.visits and (
            not session or self._is_draining or idle_seconds >= self._patience_seconds(session)
        ):
            return self._put_away
        # A command that runs for long, such as a server, does not hold up a save.
        is_quiet = idle_seconds >= SAVE_AFTER_SECONDS and not hosted.turn.locked()
        return self._save if session and is_quiet and session.is_due_to_save(is_leaving=False) else None

    def _patience_seconds(self, session: Session) -> float:
        """How long it may stay idle in its sandbox."""
        is_whole = session.is_saved and session.is_whole_when_saved
        return self._short_patience_seconds if is_whole else self._settings.idle_seconds

    def _do(self, chore: Chore, hosted: Hosted) -> None:
        session, hosted.chore_since = hosted.session, hosted.chore_since or time.monotonic()
        try:
            chore(hosted)
            hosted.chore_since = None
        except SessionGoneError:
            hosted.end("gone")
        except SANDBOX_LOST as error:
            if self._is_closed:
                logger.warning("The worker stopped before a session was saved.")
            else:
                logger.warning("A session's sandbox ended before it was saved: %r", error)
            if session:
                session.link.fail(ConnectionError(error))
        except Exception as error:
            is_expected = isinstance(error, ToolcellError)
            logger.warning("A session could not be saved: %s", error, exc_info=not is_expected)
            hosted.retry_at = time.monotonic() + _RETRY_SECONDS
        finally:
            hosted.has_chore = False
            if self._is_draining or hosted.standing != "open":
                self.wake_up.set()

    def _save(self, hosted: Hosted) -> None:
        if session := hosted.live_session:
            session.save("idle")

    def _evict(self, hosted: Hosted) -> None:
        if (session := hosted.live_session) and not session.is_saved:
            session.save("idle")  # Only a save finds out whether anything would be lost.
        if _would_lose(hosted) and not hosted.may_lose:
            return
        size_bytes = hosted.memory_bytes
        self._put_away(hosted)
        if hosted.has_left:
            logger.info("An idle session gave up %d MB, since memory is short.", size_bytes // MB)

    def _put_away(self, hosted: Hosted) -> None:
        session, last_visit_at = hosted.live_session, hosted.last_visit_at
        if session and session.is_due_to_save(is_leaving=True):
            session.save("leaving")
        with hosted.lock:
            if hosted.visits or hosted.last_visit_at != last_visit_at:
                return
            if not hosted.hosting.release(is_saved=bool(session and session.is_saved)):
                hosted.retry_at = time.monotonic() + _TICK_SECONDS
                return
            self._forget(hosted)

    def _finish(self, hosted: Hosted) -> None:
        standing = hosted.standing
        if session := hosted.live_session:
            session.close_gate()
            if (
                standing in ("closed", "job_ended")
                and time.monotonic() < hosted.ended_at + _LAST_SAVE_SECONDS
            ):
                session.save(standing)
        with hosted.lock:
            hosted.give_up_sandbox()  # Its processes must be gone when its owner is told that it has ended.
            with suppress(SessionGoneError):
                hosted.hosting.release(is_saved=bool(session and session.is_saved))
            self._forget(hosted)

    def _forget(self, hosted: Hosted) -> None:
        hosted.end("gone")
        hosted.has_left = True
        del self.hosted[hosted.hosting.id, hosted.hosting.generation]
        hosted.may_pass_sandbox_on &= not (self._is_draining or hosted.is_evicted)
        hosted.give_up_sandbox()


def _may_grow(session: Session) -> bool:
    """A thread of the kernel is known only as something that a save has left out."""
    return bool(session.status.processes) or (session.is_saved and not session.is_whole_when_saved)


def _would_lose(hosted: Hosted) -> bool:
    return bool((session := hosted.live_session) and not session.is_whole_when_saved)


def _tenant_of(hosted: Hosted) -> str:
    return hosted.key.tenant if hosted.key else ""
