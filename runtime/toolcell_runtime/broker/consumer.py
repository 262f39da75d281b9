"""The Celery worker inside a role. It reads the role's own queue, which only the ledger writes."""

import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from celery.app.trace import setup_worker_optimizations
from celery.exceptions import Ignore
from celery.worker.consumer import Consumer as CeleryConsumer
from celery.worker.control import control_command
from celery.worker.request import Request
from kombu import Connection, Queue

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.broker.app import RECONNECT_SECONDS, create_app
from toolcell_runtime.broker.pool import ThreadPool
from toolcell_runtime.broker.transport import INBOX
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.script import key

log = logging.getLogger(__name__)

Task = Callable[[Any], str | None]
"""Is given the message's ticket, and returns "ok" or a word for its failure, which monitors show."""

_HEADERS = "task", "id", "shadow", "argsrepr", "kwargsrepr", "ticket"
# Celery would report these as done, and they would change nothing or do harm.
_REFUSED_COMMANDS = {
    "time_limit": "@tool(timeout=...)",
    "rate_limit": "TOOLCELL_RATE_LIMITS",
    **dict.fromkeys(("pool_grow", "pool_shrink", "autoscale"), "toolcell worker --concurrency"),
    **dict.fromkeys(("add_consumer", "cancel_consumer"), "toolcell worker --queues"),
}


class TaskFailed(Exception):
    """Only so that monitors count the task as failed. The ledger already has its outcome."""


class _Request(Request):  # type: ignore[misc]
    def acknowledge(self) -> None:
        """The lease stands in for this, which would wake the consumer's thread once more for each task."""
        self.acknowledged = True


class _PromptConsumer(CeleryConsumer):  # type: ignore[misc]
    """Connects as soon as Redis takes writes. Celery's own waits grow to 30 s, and it logs each try."""

    def __init__(self, *args: Any, ledger: BlockingConnection, **kwargs: Any) -> None:
        self._ledger = ledger
        super().__init__(*args, **kwargs)

    def ensure_connected(self, connection: Connection) -> Connection:
        reported = False
        while True:
            try:
                self._ledger.execute(("DEL", key("probe")), patience_seconds=0)
                connection.connect()
                return connection
            except (UnavailableError, *connection.connection_errors) as error:
                if self.init_callback and not reported:  # Once the role has started, its heartbeat says so.
                    log.warning("%s", error)
                reported = True
            time.sleep(RECONNECT_SECONDS)


class Consumer:
    def __init__(self, ledger: BlockingConnection, role_id: str, *, remote_control: bool) -> None:
        # Celery logs two lines for each task, and formats its arguments and result to do so.
        logging.getLogger("celery").setLevel(logging.WARNING)
        self._ledger = ledger
        self._hostname = f"{role_id}@{socket.gethostname()}"
        self._queue = Queue(INBOX + role_id, no_declare=True, no_ack=True)
        self._running: dict[str, bool] = {}
        """By id, whether each running task has been revoked."""
        self._app = create_app(ledger.url)
        self._app.conf.update(
            task_queues=[self._queue],
            task_default_queue=self._queue.name,
            broker_connection_max_retries=None,
            worker_prefetch_multiplier=0,  # The ledger never sends more than the role has slots for.
            worker_enable_remote_control=remote_control,
            worker_disable_rate_limits=True,
            worker_enable_prefetch_count_reduction=False,
        )

    def message_template(self) -> str:
        """A task's message as Celery writes it, with blanks for the ledger to fill.

        The ticket goes in a header, because monitors show a task's arguments and a ticket holds the tool's.
        """
        with Connection("memory://") as connection:
            blanks = {"task_id": "<id>", "shadow": "<title>", "headers": {"ticket": "<ticket>"}}
            self._app.send_task(
                "<task>", **blanks, queue=self._queue, connection=connection, ignore_result=True
            )
            message = connection.default_channel.basic_get(self._queue.name, no_ack=True).serializable()
        # The rest is optional, and each part costs Redis and the worker time for every task.
        message["body"] = "[[],{},null]"
        message["properties"] = {
            "delivery_tag": "<tag>",
            "delivery_info": message["properties"]["delivery_info"],
        }
        message["headers"] = {name: message["headers"][name] for name in _HEADERS}
        return json.dumps(message, separators=(",", ":"))

    def obey(self, revoke: Callable[[str], bool], shut_down: Callable[[], None]) -> None:
        """Replace the remote commands that a pool of threads cannot carry out."""

        def on_revoke(state: Any, task_id: str | list[str], **_: Any) -> dict[str, str]:
            ids = [task_id] if isinstance(task_id, str) else task_id
            running = {id: True for id in ids if id in self._running}
            self._running.update(running)
            try:
                cancelled = [id for id in ids if revoke(id) or id in running]
            except UnavailableError as error:
                return {"error": str(error)}
            return {"ok": f"cancelled {', '.join(cancelled)}" if cancelled else "found nothing to cancel"}

        def on_shutdown(state: Any, **_: Any) -> None:
            shut_down()

        control_command(name="revoke", alias="terminate", variadic="task_id")(on_revoke)
        control_command(name="shutdown")(on_shutdown)
        for name, remedy in _REFUSED_COMMANDS.items():
            refusal = {"error": f"toolcell does not obey {name}. Use {remedy}."}
            control_command(name=name)(lambda *_, refusal=refusal, **__: refusal)

    def start(
        self, tasks: Mapping[str, Task], threads: int, is_stopping: Callable[[], bool]
    ) -> threading.Thread:
        """Returns once the worker is reading its queue, or the role has been told to stop."""
        for name, task in tasks.items():
            self._register(name, task)
        setup_worker_optimizations(self._app, self._hostname)
        ready = threading.Event()
        worker = self._app.WorkController(
            hostname=self._hostname,
            pool_cls=ThreadPool,
            consumer_cls=partial(_PromptConsumer, ledger=self._ledger),
            concurrency=threads,
            ready_callback=lambda _: ready.set(),
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=not self._app.conf.worker_enable_remote_control,
        )
        thread = threading.Thread(target=worker.start, name="celery", daemon=True)
        thread.start()
        while not (ready.wait(0.1) or is_stopping()):
            if not thread.is_alive():
                raise UnavailableError("Celery's consumer did not start; the log above says why.")
        return thread

    def _register(self, name: str, task: Task) -> None:
        def run(celery_task: Any) -> str | None:
            request = celery_task.request
            self._running[request.id] = False
            try:
                outcome = task(request.ticket)
            finally:
                revoked = self._running.pop(request.id, False)
            if revoked:
                celery_task.send_event("task-revoked", terminated=True)
                raise Ignore
            if outcome not in (None, "ok"):
                raise TaskFailed(outcome)
            return outcome

        options = {
            "bind": True,
            "typing": False,
            "shared": False,
            "throws": (TaskFailed,),
            "Request": _Request,
        }
        self._app.task(name=f"toolcell.{name}", **options)(run)
