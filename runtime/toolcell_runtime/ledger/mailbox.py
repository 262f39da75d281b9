"""Waiting for any number of things over one connection. `lua/mailboxes.lua` is the other half.

A thread or a task adds a `Watch` and sleeps. One reader thread, which lives only while there are watches, has
the ledger look at them in batches, and again whenever a notice names one. It runs none of the caller's code,
so a caller that is slow holds up no other.

Some things change with no notice, as when the last worker dies. So twice a second a few waiters of each
group, in rotation, are woken to check on their work. Redis's load is the same however many are waiting.
"""

import asyncio
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from copy import copy
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.ledger.cancellations import Cancellations
from toolcell_runtime.ledger.connection import MAX_EXCHANGES, BlockingConnection, Connection, run_now
from toolcell_runtime.ledger.script import Command, key, operation, present

K = TypeVar("K")
G = TypeVar("G", bound=dict["Watch", None])

CHECK_SECONDS = 0.5
_CHECKS_PER_GROUP = 5
_WATCHES_PER_READING = 200  # Redis serves nobody else meanwhile.
_IDS_PER_RENEWAL = 1000
# A client with a backlog of calls lets their results gather between readings, each of which costs a sync.
_BACKLOG = 32
_PAUSE_SECONDS_PER_CALL = 50e-6
_LONGEST_PAUSE_SECONDS = 0.01

OnCheck = Callable[[], Awaitable[object]]


class Outcome(IntEnum):
    OVER = 0
    """Nothing more will happen: the thing has ended, or its record is gone."""
    CHANGED = 1
    """There is something for the waiter to read."""


class _ThreadSignal:
    def __init__(self) -> None:
        self._queue: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, it survives Ctrl-C at any moment.

    def send(self) -> None:
        self._queue.put(None)

    async def receive(self, seconds: float) -> None:
        with suppress(Empty):
            self._queue.get(timeout=None if seconds > threading.TIMEOUT_MAX else seconds)


class _TaskSignal:
    def __init__(self) -> None:
        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()

    def send(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._event.set)

    async def receive(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._event.set) if seconds < math.inf else None
        try:
            await self._event.wait()
        finally:
            self._event.clear()
            if timer:
                timer.cancel()


@dataclass(eq=False, slots=True)
class Watch:
    """One wait for one thing. It ends with its first outcome."""

    kind: Literal["result", "upload", "finish", "request", "event", "changes", "release"]
    tenant: str
    id: str
    after: str | int | None = None
    """The last event that the waiter has, or how many of a job's requests or of a call's prints."""
    queue: str = ""
    """A call's queue. Waiters are checked by group, so that a crowd does not hide another kind of wait."""
    outcome: bytes | Outcome | Exception | None = None
    """Bytes are a call's result, as the ledger keeps it."""
    signal: _ThreadSignal | _TaskSignal | None = None
    check_after: float = 0
    must_check: bool = False

    @property
    def group(self) -> tuple[str, str, str]:
        return self.tenant, self.kind, self.queue

    def wake(self) -> None:
        if self.signal:
            self.signal.send()


class _Reading(NamedTuple):
    outcomes: list[bytes | int | None]
    notices: list[bytes]
    results: list[bytes | None]
    """For each notice that is of a call with a small result."""
    receipt: bytes
    has_missed: int
    wanted_ms: int


class _UnwatchedError(Exception):
    """Ends a reader that has already given up its place."""


class Mailbox:
    def __init__(self, url: str) -> None:
        self._url, self._id, self._receipt = url, os.urandom(10).hex(), ""
        self.cancellations = Cancellations()
        self._direct_places = threading.Semaphore(MAX_EXCHANGES // 2)
        self._lock = threading.RLock()  # A finalizer can run, and discard a watch, at any point.
        self._watches: dict[str, dict[Watch, None]] = {}
        self._calls: set[Watch] = set()
        self._due: OrderedDict[Watch, None] = OrderedDict()
        """Those that the ledger has yet to look at."""
        self._rotations: dict[tuple[str, str, str], OrderedDict[Watch, None]] = {}
        """Those that someone is waiting on, by group."""
        self._reader: threading.Thread | None = None
        self._is_blocked = self._checks_all = False
        self._wanted_ms, self._renewed = math.inf, 0.0

    @contextmanager
    def direct(self, seconds: float) -> Iterator[float]:
        """How long the caller may block on a connection of its own. That is quicker, but only for a few."""
        has_place = self._direct_places.acquire(blocking=False)
        try:
            yield seconds if has_place else 0
        finally:
            if has_place:
                self._direct_places.release()

    def add(self, watch: Watch) -> None:
        """From now on the watch may get its outcome, and its call stays wanted."""
        with self._lock:
            self._watches.setdefault(watch.id, {})[watch] = None
            self._due[watch] = None
            if watch.kind == "result":
                self._calls.add(watch)
            if self._reader and self._reader.is_alive():
                return
            read = partial(Context().run, self._read)  # It must not inherit this caller's deadline.
            self._reader = threading.Thread(target=read, name="toolcell-mailbox", daemon=True)
            with suppress(RuntimeError):  # Python starts no thread once it has begun to exit.
                self._reader.start()
                return
        self._read()

    def discard(self, watch: Watch) -> None:
        with self._lock:
            _remove(self._watches, watch.id, watch)
            self._calls.discard(watch)
            self._due.pop(watch, None)

    async def wait(
        self, connection: Connection, watch: Watch, on_check: OnCheck | None, deadline: float = math.inf
    ) -> bytes | Outcome | None:
        """The outcome of a watch that has been added, or None at the deadline, by `time.monotonic`."""
        signal = _ThreadSignal() if isinstance(connection, BlockingConnection) else _TaskSignal()
        try:
            with self._lock:
                watch.signal, watch.check_after = signal, time.monotonic() + CHECK_SECONDS / 2
                self._rotations.setdefault(watch.group, OrderedDict())[watch] = None
                if must_wake := self._is_blocked and watch in self._due:
                    self._is_blocked = False
            if must_wake:
                with suppress(UnavailableError):  # The reader soon wakes by itself.
                    await connection.send(operation("wake_mailbox", mailbox=self._id), patience_seconds=0)
            while watch.outcome is None and (seconds := deadline - time.monotonic()) > 0:
                if watch.must_check and on_check:
                    watch.must_check = False
                    await on_check()
                else:
                    await signal.receive(seconds)
        finally:
            with self._lock:
                watch.signal = None
                _remove(self._rotations, watch.group, watch)
        if isinstance(watch.outcome, Exception):
            raise copy(watch.outcome)
        return watch.outcome

    def check_all(self) -> None:
        """Have every waiter check soon. One has had to act, and others may be in the same trouble."""
        self._checks_all = True

    def _read(self) -> None:
        connection = BlockingConnection(self._url, on_failure=self._leave_if_unwatched)
        try:
            while self._read_until_check(connection):
                self._check(connection)
                self._keep_wanted(connection)
        except _UnwatchedError:
            pass
        except Exception as error:
            with self._lock:
                self._reader, self._is_blocked = None, False
                for watch in self._all_watches():
                    self._settle(watch, error)
        finally:
            run_now(connection.close())

    def _leave_if_unwatched(self) -> None:
        """An outage is not waited out for nobody, or the reader would outlive a client that has closed."""
        with self._lock:
            if not self._watches:
                self._reader, self._is_blocked = None, False
                raise _UnwatchedError

    def _read_until_check(self, connection: BlockingConnection) -> bool:
        """False if nothing is watched any more, and the reader must end."""
        check_at = time.monotonic() + CHECK_SECONDS
        while (seconds := check_at - time.monotonic()) > 0:
            with self._lock:
                if not self._watches and self._reader is not threading.current_thread():
                    return False  # This is a waiter's own thread, which must not linger.
                due = list(islice(self._due, _WATCHES_PER_READING))
                for watch in due:
                    self._due.pop(watch, None)
                self._is_blocked = not due
            block = ("XREAD", "COUNT", 1, "BLOCK", math.ceil(seconds * 1000))
            waits = [] if due else [(*block, "STREAMS", key("mailbox", self._id), 0)]
            reading = self._look(connection, due, *waits)
            is_behind = len(self._due) >= _WATCHES_PER_READING or len(reading.notices) >= _WATCHES_PER_READING
            if any(reading.results) and len(self._calls) >= _BACKLOG and not is_behind:
                time.sleep(min(len(self._calls) * _PAUSE_SECONDS_PER_CALL, _LONGEST_PAUSE_SECONDS))
        with self._lock:
            if not self._watches:
                self._reader = None
            return bool(self._watches)

    def _look(
        self, connection: BlockingConnection, watches: list[Watch], *first: Command, is_check: bool = False
    ) -> _Reading:
        read = operation(
            "read_mailbox",
            mailbox=self._id,
            receipt=self._receipt,
            watches=[present(kind=w.kind, tenant=w.tenant, id=w.id, after=w.after) for w in watches],
            is_check=is_check,
        )
        reading = _Reading(*run_now(connection.send(*first, read)))
        self._receipt = reading.receipt.decode()
        self._wanted_ms = min(self._wanted_ms, reading.wanted_ms)
        with self._lock:
            self._is_blocked = False
            for watch, outcome in zip(watches, reading.outcomes, strict=True):
                if outcome is not None:
                    self._settle(watch, Outcome(outcome) if isinstance(outcome, int) else outcome)
            for id, result in zip(reading.notices, reading.results, strict=True):
                for watch in list(self._watches.get(id.decode(), ())):
                    # A watch that is still due may be for a later call under the same key.
                    if result and watch.kind == "result" and watch not in self._due:
                        self._settle(watch, result)
                    else:
                        self._due[watch] = None
            if reading.has_missed:
                self._due.update(dict.fromkeys(self._all_watches()))
        return reading

    def _check(self, connection: BlockingConnection) -> None:
        with self._lock:
            count, self._checks_all = None if self._checks_all else _CHECKS_PER_GROUP, False
            chosen = []
            for rotation in list(self._rotations.values()):
                for watch in list(islice(rotation, count)):
                    if watch.check_after < time.monotonic() and watch in rotation:
                        rotation.move_to_end(watch)
                        chosen.append(watch)
                        watch.must_check = True
                        watch.wake()
        for start in range(0, len(chosen), _WATCHES_PER_READING):
            self._look(connection, chosen[start : start + _WATCHES_PER_READING], is_check=True)

    def _keep_wanted(self, connection: BlockingConnection) -> None:
        """The ledger drops a queued call or upload whose caller has not been heard from for a while."""
        if time.monotonic() - self._renewed < self._wanted_ms / 1000 / 3:
            return
        self._renewed = time.monotonic()
        ids = [watch.id for watch in self._all_watches() if watch.kind in ("result", "upload")]
        for start in range(0, len(ids), _IDS_PER_RENEWAL):
            batch = ids[start : start + _IDS_PER_RENEWAL]
            connection.execute(operation("keep_wanted", ids=batch, ms=self._wanted_ms))

    def _settle(self, watch: Watch, outcome: bytes | Outcome | Exception) -> None:
        self.discard(watch)
        if watch.outcome is None:
            watch.outcome = outcome
            watch.wake()

    def _all_watches(self) -> list[Watch]:
        with self._lock:
            return [watch for watches in list(self._watches.values()) for watch in list(watches)]


_mailboxes: WeakKeyDictionary[Connection, dict[int, Mailbox]] = WeakKeyDictionary()


def mailbox_of(connection: Connection) -> Mailbox:
    """All tenants, threads and event loops share it. A forked process has its own."""
    by_process, pid = _mailboxes.setdefault(connection, {}), os.getpid()
    return by_process.get(pid) or by_process.setdefault(pid, Mailbox(connection.url))


def _remove(groups: dict[K, G], name: K, watch: Watch) -> None:
    if (group := groups.get(name)) is not None:
        group.pop(watch, None)
        if not group:
            groups.pop(name, None)
