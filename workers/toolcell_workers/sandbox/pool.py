"""Warm sandboxes, by key.

A call that finds none idle takes whichever comes first: a new one, or one that another call gives back.
Idle ones are bounded by the memory that they hold, and busy ones by what the ledger admits.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

_GIVE_BACK_SECONDS = 0.03  # How long to wait for a busy sandbox before starting a new one.
_RESET_SECONDS = 0.01  # About how long a sandbox takes to have its next child ready.
_SHORT_WAITS_TO_GROW = 30
_SPARE_SECONDS = 1  # An extra sandbox counts as spare once it has been idle for this long.
_ENOUGH_SANDBOXES = 2 * (os.cpu_count() or 1)  # With this many, quick calls keep every core busy.


class Poolable(Protocol):
    @property
    def workspace_id(self) -> str | None: ...

    @property
    def memory_bytes(self) -> int: ...

    def discard(self) -> None: ...


Key = TypeVar("Key", bound=Hashable)
Member = TypeVar("Member", bound=Poolable)


@dataclass
class _Group(Generic[Member]):
    changed: threading.Condition
    idle: list[Member] = field(default_factory=list)
    """The longest idle first."""
    busy: int = 0
    starting: int = 0
    waiting: int = 0
    short_waits: int = 0
    """How many calls in a row have found no sandbox with its next child ready."""
    member_bytes: int = 0
    """What its latest sandbox held when it became idle."""
    start: Callable[[], Member] | None = None
    failure: Exception | None = None


class Pool(Generic[Key, Member]):
    def __init__(self, max_idle_bytes: int) -> None:
        self._max_idle_bytes = max_idle_bytes
        self._idle_bytes = 0
        self._counted_bytes: dict[Member, int] = {}
        """What each idle sandbox added to that total. Its own figure may have changed since."""
        self._lock = threading.RLock()
        self._groups: dict[Key, _Group[Member]] = {}
        self._idle_since: dict[Member, tuple[float, Key]] = {}
        """In the order in which they became idle."""

    def take(self, key: Key, workspace_id: str | None = None) -> Member | None:
        """An idle sandbox, or one that is given back in a moment."""
        with self._lock:
            group = self._groups.get(key)
            if group and (group.idle or group.busy):
                self._grow_if_needed(key, group)
            if group and not group.idle and group.busy:
                group.changed.wait_for(lambda: group.idle, _GIVE_BACK_SECONDS)
            return self._choose(group, workspace_id) if group and group.idle else None

    def wait_for(self, key: Key, start: Callable[[], Member], stopped: Callable[[], bool]) -> Member | None:
        """Start a sandbox, and wait for any. Raises what `start` raised; None if stopped."""
        with self._lock:
            group = self._groups.setdefault(key, _Group(threading.Condition(self._lock)))
            group.start, earlier_failure = start, group.failure
            group.waiting += 1
            try:
                while not group.idle:
                    if group.failure and group.failure is not earlier_failure:
                        raise group.failure
                    if stopped():
                        return None
                    self.start_ahead(key, 0)
                    group.changed.wait(0.1)
                return self._choose(group, None)
            finally:
                group.waiting -= 1

    def start_ahead(self, key: Key, count: int) -> None:
        """Have this many ready or on their way, beyond those that calls are waiting for."""
        with self._lock:
            group = self._groups[key]
            while len(group.idle) + group.starting < group.waiting + count:
                group.starting += 1
                threading.Thread(
                    target=self._start, args=[key, group], name="sandbox start", daemon=True
                ).start()

    def give_back(self, key: Key, member: Member, *, reusable: bool) -> None:
        with self._lock:
            group = self._groups[key]
            group.busy -= 1
            if reusable:
                self._add_idle(key, group, member)
            else:
                member.discard()

    def has_enough_idle(self, key: Key) -> bool:
        with self._lock:
            return len(self._groups[key].idle) + self._groups[key].starting >= _ENOUGH_SANDBOXES

    def counts(self) -> dict[Key, int]:
        with self._lock:
            return {
                key: count for key, group in self._groups.items() if (count := len(group.idle) + group.busy)
            }

    @property
    def idle_bytes(self) -> int:
        """Spares that are still starting count too, each at the size of its group's latest sandbox."""
        with self._lock:
            spares = (
                max(0, each.starting - each.waiting) * each.member_bytes for each in self._groups.values()
            )
            return self._idle_bytes + sum(spares)

    def list_idle(self) -> list[tuple[Member, float]]:
        """Each with the time since which it has been idle."""
        with self._lock:
            return [(member, since) for member, (since, _) in self._idle_since.items()]

    def recount(self, member: Member) -> None:
        """Update the total after a sandbox's memory has been measured again."""
        with self._lock:
            if member in self._idle_since:
                self._count(member)

    def evict(self, size_bytes: int) -> int:
        """Try to free this much, and return what was freed. Those in constant use are kept."""
        with self._lock:
            before = self._idle_bytes
            for keep in (1, 0):
                self._make_room(before - size_bytes, keep, _SPARE_SECONDS)
            return before - self._idle_bytes

    def evict_if(self, is_unwanted: Callable[[Key, Member], bool]) -> None:
        """`is_unwanted` may be slow, so no lock is held while it is asked."""
        with self._lock:
            idle = list(self._idle_since.items())
        for member, (since, key) in idle:
            if is_unwanted(key, member):
                with self._lock:
                    if self._idle_since.get(member) == (since, key):
                        self._evict(member)

    def reclaim(self, idle_seconds: float) -> None:
        with self._lock:
            for member, (since, _) in list(self._idle_since.items()):
                if time.monotonic() - since >= idle_seconds:
                    self._evict(member)
            for key, group in list(self._groups.items()):
                if not (group.idle or group.busy or group.starting or group.waiting):
                    del self._groups[key]

    def _grow_if_needed(self, key: Key, group: _Group[Member]) -> None:
        """Quick calls never wait long enough to start a sandbox, so a run of short waits starts one."""
        group.short_waits = 0 if self._ready(group) else group.short_waits + 1
        wanted = len(group.idle) + group.busy + 1
        fits = wanted * group.member_bytes <= self._max_idle_bytes  # Or it would be evicted at once.
        if (
            group.short_waits >= _SHORT_WAITS_TO_GROW
            and not group.starting
            and fits
            and wanted <= _ENOUGH_SANDBOXES
        ):
            group.short_waits = 0
            self.start_ahead(key, len(group.idle) + 1)

    def _ready(self, group: _Group[Member]) -> list[Member]:
        ready_by = time.monotonic() - _RESET_SECONDS
        return [each for each in group.idle if self._idle_since[each][0] < ready_by]

    def _start(self, key: Key, group: _Group[Member]) -> None:
        assert group.start
        try:
            member = group.start()
        except Exception as error:
            with self._lock:
                group.starting -= 1
                group.failure = error
                group.changed.notify_all()
        else:
            with self._lock:
                group.starting -= 1
                self._add_idle(key, group, member)

    def _choose(self, group: _Group[Member], workspace_id: str | None) -> Member:
        # Prefer one that holds the workspace, then the ready one used last, so that extra ones go idle.
        holding = [each for each in group.idle if workspace_id and each.workspace_id == workspace_id]
        member = (holding or self._ready(group) or group.idle[:1])[-1]
        self._remove_idle(member)
        group.busy += 1
        return member

    def _add_idle(self, key: Key, group: _Group[Member], member: Member) -> None:
        group.idle.append(member)
        self._idle_since[member] = (time.monotonic(), key)
        group.changed.notify()
        self._count(member)

    def _count(self, member: Member) -> None:
        size_bytes = self._groups[self._idle_since[member][1]].member_bytes = member.memory_bytes
        self._idle_bytes += size_bytes - self._counted_bytes.get(member, 0)
        self._counted_bytes[member] = size_bytes
        if self._idle_bytes > self._max_idle_bytes:
            # Spares go first, and a group's last sandbox only if that is not enough.
            self._make_room(self._max_idle_bytes, 1, _SPARE_SECONDS)
            self._make_room(self._max_idle_bytes)

    def _make_room(self, most_bytes: int, keep: int = 0, idle_seconds: float = 0) -> None:
        for oldest, (since, key) in list(self._idle_since.items()):
            if self._idle_bytes <= most_bytes or time.monotonic() - since < idle_seconds:
                return
            group = self._groups[key]
            if len(group.idle) > keep and not group.waiting:
                self._evict(oldest)

    def _remove_idle(self, member: Member) -> None:
        _, key = self._idle_since.pop(member)
        self._groups[key].idle.remove(member)
        self._idle_bytes -= self._counted_bytes.pop(member)

    def _evict(self, member: Member) -> None:
        self._remove_idle(member)
        member.discard()
