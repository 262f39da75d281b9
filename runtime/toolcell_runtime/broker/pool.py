"""The threads that run a role's tasks. Celery's own pool makes a future for each, which nothing reads."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from celery.concurrency.base import BasePool, apply_target

log = logging.getLogger(__name__)


class ThreadPool(BasePool):  # type: ignore[misc]
    body_can_be_buffer = True
    signal_safe = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tasks: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    def on_apply(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        callback: Callable[..., Any] | None = None,
        accept_callback: Callable[..., Any] | None = None,
        **_: Any,
    ) -> None:
        with self._lock:
            self._unfinished += 1
        self._tasks.put((target, args, kwargs, callback, accept_callback))
        if self._threads < min(self._unfinished, self.limit):
            threading.Thread(target=self._work, name=f"task-{self._threads}", daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        while True:
            try:
                apply_target(*self._tasks.get())
            except Exception:
                log.exception("Celery failed to run a task.")
            with self._lock:
                self._unfinished -= 1

    def _get_info(self) -> dict[str, Any]:
        return {**super()._get_info(), "max-concurrency": self.limit, "threads": self._threads}
