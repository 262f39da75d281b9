"""A store whose writes wait out an outage, since a call's new files exist only in its sandbox."""

import logging
import threading
from typing import TYPE_CHECKING, Any

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.store import FileStore

if TYPE_CHECKING:
    from tenacity import RetryCallState

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 60


class PatientStore:
    """Reads do not wait. A call that cannot read its files has not begun, so it goes back to its queue."""

    def __init__(self, store: FileStore, interrupted: threading.Event) -> None:
        self._store = store
        self._interrupted = interrupted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def add(self, *arguments: Any, **options: Any) -> str:
        from tenacity import (  # Slow to import.
            Retrying,
            retry_if_exception_type,
            stop_after_delay,
            stop_when_event_set,
            wait_exponential,
        )

        retrying = Retrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=stop_after_delay(PATIENCE_SECONDS) | stop_when_event_set(self._interrupted),
            wait=wait_exponential(0.25, max=2),
            sleep=self._sleep,
            before_sleep=_log_first_failure,
            reraise=True,
        )
        return retrying(self._store.add, *arguments, **options)

    def _sleep(self, seconds: float) -> None:
        self._interrupted.wait(seconds)


def _log_first_failure(state: "RetryCallState") -> None:
    if state.attempt_number == 1 and state.outcome:
        logger.warning("A call's files wait for the store. %s", state.outcome.exception())
