"""What workers and orchestrators share: a Celery consumer, a heartbeat, and a graceful end."""

import gc
import logging
import math
import re
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from toolcell_proto.errors import BusyError, ToolcellError, UnavailableError
from toolcell_runtime.ledger.connection import BlockingConnection, identify, run_now
from toolcell_runtime.ledger.deletion import tend_log
from toolcell_runtime.ledger.lease import Lease
from toolcell_runtime.ledger.membership import Membership
from toolcell_runtime.ledger.replies import Ticket
from toolcell_runtime.ledger.script import UnreachableError
from toolcell_runtime.ledger.status import RoleStatus
from toolcell_runtime.ledger.values import Values
from toolcell_runtime.local_roles import new_role_id, register_local_role
from toolcell_runtime.probes import Vitals, serve_probes
from toolcell_runtime.settings import Settings
from toolcell_runtime.store.objects import FileStore

log = logging.getLogger(__name__)

L = TypeVar("L", bound=Lease)

SAVING_SECONDS = 120
"""How far past its end a drain waits for a worker to save its sessions."""

_DISCARD_SECONDS = 2
_COUNT_SECONDS = 0.5
_PING_SECONDS = 2
_WARNING_SECONDS = 600
_HOLDING_SECONDS = 0.05
_STOP_SECONDS = 5  # For stopped tasks to end their tools and record what they can.


class OutageError(Exception):
    """This role can do no work for now, though another may. The message completes "waiting for"."""


@dataclass(frozen=True)
class RoleOptions:
    concurrency: int | None = None
    queues: tuple[str, ...] = ()
    """The classes of permission that a worker serves. Empty means all."""
    stack_id: str = ""
    on_ready: Callable[[], None] | None = None
    json_logs: bool = False
    probe_address: tuple[str, int] | None = None
    id: str = ""
    """Set if the role needed an id before it started, as a worker does to label a container."""


class Role:
    def __init__(
        self, name: str, settings: Settings, options: RoleOptions, queues: tuple[str, ...], slots: int
    ) -> None:
        if settings.redis_url is None:
            raise UnavailableError("A role needs a Redis. Set TOOLCELL_REDIS_URL, or use `toolcell up`.")
        url = settings.redis_url.get_secret_value()
        self.ledger_id = identify(url)
        self.id = options.id or new_role_id(name)
        self._status = RoleStatus(
            id=self.id, name=name, host=socket.gethostname(), queues=queues, slots=slots
        )
        self._settings = settings
        self._on_ready, self._probe_address = options.on_ready, options.probe_address
        self._connection = BlockingConnection(url, patience_seconds=math.inf)  # Work outlasts any outage.
        self._values = Values(self._connection, _store_for_values(settings, url, self.ledger_id), math.inf)
        self.membership = Membership(self._connection, settings, options.stack_id)
        # Leases must be renewed while other exchanges wait, for their turn or for a replica.
        self._own_connection = BlockingConnection(url, waits_for_replicas=False)
        self._heartbeats = Membership(self._own_connection, settings, options.stack_id)
        # A heartbeat to a frozen Redis may wait out the socket's timeout twice, and that is no stall.
        socket_seconds = self._own_connection.endpoint.options["socket_timeout"]
        self._vitals = Vitals(3 * max(settings.lease_seconds, _PING_SECONDS) + 2 * socket_seconds)
        self._tasks: dict[str, Callable[[Any], str | None]] = {
            "ping": self._answer_ping,
            "relay": lambda name: run_now(self._values.relay(name)),
        }
        self.outage = ""
        """Set when a task raises `OutageError`. The role takes no work until this is cleared."""
        self._leases: dict[str, Lease] = {}
        self._wake = threading.Event()
        self._deadline: float | None = None
        self._saving_seconds = SAVING_SECONDS
        self._leaving = threading.Event()

    def serve(self, task: str, lease_type: type[L], handle: Callable[[L], str | None]) -> None:
        """Run `handle` as the Celery task of that name, and renew its lease for as long as it runs."""

        def run(ticket: dict[str, Any]) -> str | None:
            lease = lease_type(self._connection, Ticket(**ticket), self._values)
            name = f"{lease.id}@{lease.token}"
            if self._leases.setdefault(name, lease) is not lease:
                return None  # Delivered twice. The token could not tell the two runs apart.
            try:
                if not self._leaving.is_set():
                    return handle(lease)
            except BusyError:  # It was stopped while it waited for room in Redis.
                lease.give_back()
            except OutageError as error:
                self.outage = str(error)
                log.warning("%s takes no work while waiting for %s.", self.id, error)
                lease.give_back(outage=str(error))
            except Exception:
                log.exception("The %s %s failed in toolcell itself.", task, lease.id)
                lease.give_back(self._settings.max_lost_workers)
            finally:
                del self._leases[name]
                if lease.delayed or self._deadline:
                    self._wake.set()
            return "given back"

        self._tasks[task] = run

    def on_message(self, task: str, handle: Callable[[], None]) -> None:
        """Run `handle` for a task that carries no work, but says that something in the ledger has ended."""

        def run(_: object) -> None:
            self._wake.set()
            handle()

        self._tasks[task] = run

    def every(self, seconds: float, chore: Callable[[], None]) -> None:
        """Do a chore now and then, where it cannot hold up the heartbeat."""

        def repeat() -> None:
            while not self._leaving.wait(seconds):
                try:
                    chore()
                except ToolcellError as error:
                    log.warning("%s", error)
                except Exception:
                    log.exception("A periodic chore failed.")

        threading.Thread(target=repeat, daemon=True).start()

    def run(
        self,
        report: Callable[[], dict[str, Any]] = dict,
        let_go: Callable[[], bool] = lambda: True,
        before_leaving: Callable[[], None] = lambda: None,
    ) -> None:
        """Serve until SIGTERM or SIGINT, then drain. A second signal cuts the drain short.

        `report` gives fields of the `RoleStatus` for each heartbeat.
        A drain calls `let_go`, which saves what the role holds besides its work, until that returns True.
        `before_leaving` is called before the work that is left is handed back.
        """
        from toolcell_runtime.broker.consumer import Consumer

        for fault in self._heartbeats.durability_faults():
            log.warning("This Redis could lose accepted jobs: %s.", fault)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._drain())
        if not (remote_control := self._heartbeats.may_broadcast()):
            log.warning(
                "Celery's commands will not see this role. Allow its Redis user the channels toolcell:*."
            )
        threading.Thread(target=self._values.probe, daemon=True).start()  # An object store may be slow.
        self.every(_DISCARD_SECONDS, lambda: run_now(self._values.delete_discarded()))
        self.every(_DISCARD_SECONDS, lambda: tend_log(self._connection))
        self.every(_COUNT_SECONDS, self._count_replicas)
        consumer = Consumer(self._own_connection, self.id, remote_control=remote_control)
        consumer.obey(self._revoke, self._drain)
        # A slot can hold a cell and a call that the cell has made, and the ledger may lend one extra slot.
        # Each task gets two threads, since a stopped one may still be ending. One more answers pings.
        consuming = consumer.start(
            self._tasks, 4 * (self._status.slots + 1) + 1, lambda: bool(self._deadline)
        )
        if self._probe_address:
            serve_probes(*self._probe_address, self._vitals, lambda: self._heartbeats.status(0).queues)
            self.every(_PING_SECONDS, lambda: self._heartbeats.ping_self(self.id))
        gc.freeze()  # Or each full collection would pause a call to look through all that is imported.
        try:
            self._beat_until_drained(report, let_go, consuming, consumer.message_template())
        finally:
            before_leaving()
            self._leave()

    def _count_replicas(self) -> None:
        try:
            self._own_connection.count_replicas()
        except UnreachableError:
            pass  # The heartbeat says so.
        except UnavailableError as error:
            log.warning("No replica can be waited for, so a failover could repeat an effect. %s", error)
            self._leaving.wait(_WARNING_SECONDS)

    def _answer_ping(self, id: str) -> None:
        self._vitals.note_ping()
        if id != self.id and not self.outage:
            self.membership.answer_ping(id)

    def _revoke(self, task_id: str) -> bool:
        found = self.membership.revoke(task_id)
        self._wake.set()  # The next heartbeat finds the lease lost, and stops the task.
        return found

    def _drain(self) -> None:
        now = time.monotonic()  # First, because a second signal's handler can run during any call.
        if self._deadline:
            self._deadline, self._saving_seconds = now, 0
        else:
            self._deadline = now + self._settings.drain_seconds
        # A signal handler must not take a lock that the interrupted code may hold.
        threading.Thread(target=self._wake.set).start()

    def _beat_until_drained(
        self,
        report: Callable[[], dict[str, Any]],
        let_go: Callable[[], bool],
        consumer: threading.Thread,
        message: str,
    ) -> None:
        announced = cut_off = is_holding = False
        while not self._deadline or time.monotonic() < self._deadline + is_holding * self._saving_seconds:
            if not consumer.is_alive():
                raise UnavailableError("Celery's consumer has stopped; the log above says why.")
            self._wake.clear()
            draining, outage = self._deadline is not None, self.outage
            slots = 0 if draining or outage else self._status.slots
            update = {**report(), "slots": slots, "outage": outage}
            try:
                beat = self._heartbeats.beat(
                    self._status.model_copy(update=update),
                    list(self._leases.values()),
                    message,
                    self._values.store_id,
                )
            except UnavailableError as error:
                if not (announced or isinstance(error, UnreachableError | BusyError)):
                    raise
                if not cut_off:
                    log.warning("%s", error)
                cut_off = True
                self._vitals.note_redis_away()
                if draining and not self._leases:
                    return
                self._wake.wait(self.membership.beat_seconds / 2)
                continue
            if cut_off:
                log.info("Redis answers again.")
            cut_off = False
            self._vitals.note_beat("It is draining." if draining else outage and f"It waits for {outage}.")
            self.membership.shortfall = beat.shortfall
            for fault in beat.faults:
                log.error("The ledger has a damaged record. Was a key evicted or deleted? %s", fault)
            for name in beat.ended_leases:
                if lease := self._leases.get(name):
                    lease.stop()
            if not announced:
                announced = True
                register_local_role(self._settings, self.ledger_id, self.id)
                log.info("%s serves %s.", self.id, ", ".join(self._status.queues))
                if self._on_ready:
                    self._on_ready()
            is_holding = draining and not let_go()
            if draining and not (beat.held or self._leases or is_holding):
                return
            self._wake.wait(
                min(
                    _HOLDING_SECONDS if is_holding else self.membership.beat_seconds,
                    max(beat.next_due_ms / 1000, 0.005),
                )
            )

    def _leave(self) -> None:
        """Give back what is left before stopping it, so that it runs elsewhere and is not `cancelled`."""
        self._leaving.set()
        farewell = threading.Thread(target=self._heartbeats.leave, args=[self.id], daemon=True)
        farewell.start()
        farewell.join(_STOP_SECONDS)
        for lease in list(self._leases.values()):
            lease.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._leases and time.monotonic() < deadline:
            time.sleep(0.01)


def _store_for_values(settings: Settings, redis_url: str, ledger_id: str) -> FileStore | None:
    """None for the default folder and a remote Redis, since that folder may be lost while Redis lives on."""
    if settings.store or re.search(r"[/@](localhost|127\.0\.0\.1|\[::1\])[:/,?]", redis_url + "/"):
        return FileStore(settings.store_url, ledger_id, "values")
    log.warning("TOOLCELL_STORE is not set, so large values and finished jobs stay in Redis.")
    return None
