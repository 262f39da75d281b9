"""What a role tells a supervisor such as Kubernetes about itself, over HTTP.

`/live` fails only for what a restart would mend, so an outage of Redis fails `/ready` alone.
Nothing here needs a token, so the answers hold nothing about any job.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_runtime.ledger.status import QueueStatus


class Vitals:
    """Judges a role by its heartbeats, and by pings that it sends itself through its Celery queue."""

    def __init__(self, stall_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._stall_seconds, self._clock = stall_seconds, clock
        self._last_beat_at = self._ping_awaited_since = clock()
        self._has_read_a_ping = False
        self._obstacle = "It is starting."

    def note_beat(self, obstacle: str) -> None:
        """Redis has answered a heartbeat. `obstacle` says why the role takes no work, if it takes none."""
        self._last_beat_at, self._obstacle = self._clock(), obstacle

    def note_redis_away(self) -> None:
        self.note_beat("Redis does not answer.")
        self._ping_awaited_since = self._clock()  # No ping can arrive meanwhile.

    def note_ping(self) -> None:
        self._ping_awaited_since, self._has_read_a_ping = self._clock(), True

    def why_not_live(self) -> str:
        if self._clock() - self._last_beat_at > self._stall_seconds:
            return "Its heartbeat has stopped."
        if self._clock() - self._ping_awaited_since > self._stall_seconds:
            return "Redis answers, but the role does not read its queue."
        return ""

    def why_not_ready(self) -> str:
        return self.why_not_live() or self._obstacle or ("" if self._has_read_a_ping else "It is starting.")


def serve_probes(
    host: str, port: int, vitals: Vitals, read_queues: Callable[[], Sequence[QueueStatus]]
) -> None:
    """Answer from a thread of its own, until the process ends."""
    checks = {"/live": vitals.why_not_live, "/ready": vitals.why_not_ready}

    def answer(path: str) -> tuple[int, object]:
        if path in checks:
            return (503, {"detail": reason}) if (reason := checks[path]()) else (200, {"status": "ok"})
        if path != "/queues":
            return 404, {"detail": "Ask for /live, /ready or /queues."}
        try:
            return 200, {queue.name: queue.model_dump(exclude={"name"}) for queue in read_queues()}
        except UnavailableError:
            return 503, {"detail": "Redis does not answer."}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path)
            with suppress(ConnectionError):  # A prober hangs up once it has the status.
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError) as error:  # TypeError is for a name that IDNA cannot encode.
        reason = getattr(error, "strerror", error)
        raise UsageError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another --probe-port or --probe-host."
        ) from None
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
