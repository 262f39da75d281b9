"""Answers the requests that a tool's code makes of the worker during one call. All of them are untrusted."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from queue import SimpleQueue

from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_RESULT_BYTES, MB
from toolcell_proto.wire.frames import FrameError
from toolcell_proto.wire.messages import CALL_SERVICE, MAX_PENDING_REQUESTS, Reply, Request, pack_message
from toolcell_workers.sandbox.call_clock import CallClock

logger = logging.getLogger(__name__)

ServiceTable = Mapping[str, Callable[[bytes], bytes]]
"""By name, what turns a request's body into a reply's. It may block, and refuses by raising UsageError."""

NO_SERVICES: ServiceTable = {}


class RequestHandler:
    """Other threads serve the requests, so that the call's own goes on reading from the sandbox."""

    def __init__(self, services: ServiceTable, send: Callable[[bytes], None], clock: CallClock) -> None:
        self._services = services
        self._send = send
        self._clock = clock
        self._slots = threading.Semaphore(MAX_PENDING_REQUESTS)
        self._sending = threading.Lock()
        self._closed = False
        self._waiting: SimpleQueue[Request | None] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def receive(self, request: Request) -> None:
        if not self._slots.acquire(blocking=False):
            raise FrameError(f"more than {MAX_PENDING_REQUESTS} requests at once")
        self._waiting.put(request)
        # Not a ThreadPoolExecutor: a thread of one that waits for Redis keeps the worker from exiting.
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._answer_all, name="sandbox request", daemon=True).start()

    def close(self) -> None:
        """Send no more replies, since the sandbox's next call may be another job's."""
        with self._sending:
            self._closed = True
        self._waiting.put(None)

    def _answer_all(self) -> None:
        while request := self._waiting.get():
            self._answer(request)
        self._waiting.put(None)  # For the next thread.

    def _answer(self, request: Request) -> None:
        try:
            reply = Reply(request.id, "", self._serve(request))
        except UsageError as error:
            reply = Reply(request.id, str(error)[:2000] or "The request was refused.")
        except Exception:
            logger.exception("The service %s failed.", request.service)
            reply = Reply(request.id, "The worker failed to serve the request. Its log has the cause.")
        with self._sending, suppress(OSError):  # The call's thread notices that the sandbox is gone.
            self._idle_threads.release()
            self._slots.release()
            if not self._closed:
                self._send(pack_message(reply))

    def _serve(self, request: Request) -> bytes:
        if request.service not in self._services:
            raise UsageError(f"The worker offers this call no service named {request.service[:100]!r}.")
        # The time that other tools take is the cell's own.
        with nullcontext() if request.service == CALL_SERVICE else self._clock.paused():
            body = self._services[request.service](request.body)
        if len(body) > MAX_RESULT_BYTES:
            raise UsageError(f"The reply is over the limit of {MAX_RESULT_BYTES // MB} MB.")
        return body
