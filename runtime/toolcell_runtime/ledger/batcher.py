"""Sends the same operation for several threads in one exchange, which Redis then syncs once."""

import threading
from collections.abc import Callable
from typing import Any

from toolcell_runtime.ledger.script import MAX_BATCH, Command, batch


class _Entry:
    def __init__(self, command: Command) -> None:
        self.command = command
        self.replies: list[Any] = []
        """Has its reply, if a batch has got one."""
        self.is_leader = False
        self.gate = threading.Lock()
        self.gate.acquire()


class Batcher:
    """One batch is on its way at a time. What comes meanwhile makes up the next, which waits for no more."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[_Entry] = []

    def run(self, command: Command, execute: Callable[[Command], Any]) -> Any:
        entry = _Entry(command)
        with self._lock:
            self._entries.append(entry)
            is_first = len(self._entries) == 1
        if not is_first:
            entry.gate.acquire()
        if is_first or entry.is_leader:
            self._lead(execute)
        return entry.replies[0] if entry.replies else execute(command)

    def _lead(self, execute: Callable[[Command], Any]) -> None:
        entries = self._entries[:MAX_BATCH]
        try:
            reply = execute(batch([entry.command for entry in entries]))
            for entry, own in zip(entries, reply if len(entries) > 1 else [reply], strict=False):
                entry.replies.append(own)
        finally:
            with self._lock:
                del self._entries[: len(entries)]
                if self._entries:
                    self._entries[0].is_leader = True
                    self._entries[0].gate.release()
            for entry in entries[1:]:
                entry.gate.release()
