"""What a client's toolsets, jobs and workspaces share: the ledger, the store and the stack."""

import hashlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, ParamSpec, Self, TypeVar

from pydantic_core import to_json

from toolcell.client.checks import check_label
from toolcell.client.ownership import OwnedSessions
from toolcell.client.pending import Archive as Archive
from toolcell.stack.joining import Stack, join_stack
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import Connection, identify
from toolcell_runtime.ledger.script import MissingBundleError
from toolcell_runtime.ledger.status import WorkStatus
from toolcell_runtime.ledger.values import Values
from toolcell_runtime.settings import Settings, load_settings
from toolcell_runtime.store import FileStore

P = ParamSpec("P")
T = TypeVar("T")

OnWaiting = Callable[[str], None]

_RESULTS_PER_DELETION = 32
_STRANDED_GAP_SECONDS = 5  # After this long with no check, a worker may have come and gone unseen.


class _Stranding(NamedTuple):
    since: float
    last_seen: float


@dataclass(frozen=True)
class Services:
    settings: Settings
    stack: Stack
    ledger: LedgerClient
    store: FileStore
    sessions: OwnedSessions
    on_waiting: OnWaiting | None = None
    runs_jobs: bool = True
    patience_seconds: float = math.inf
    """A call that has no result after this long is cancelled, and raises UnavailableError."""
    read_results: list[str] = field(default_factory=list)
    """Small results of sessions' calls. They are deleted together, which saves each cell an exchange."""
    paused_maps: set[Callable[[], Awaitable[None]]] = field(default_factory=set)
    """Cancels each `map` whose consumer has not come back for the next result."""
    stranded: dict[str, _Stranding] = field(default_factory=dict)
    """The queues that no worker was serving when a call was last checked."""

    @cached_property
    def impatient(self) -> Self:
        """The same, except that BusyError is raised and not waited out."""
        ledger = copy(self.ledger)
        ledger.on_busy = None
        return replace(self, ledger=ledger)

    def telling(self, on_waiting: OnWaiting | None) -> Self:
        """The same, except that it waits for room, and tells `on_waiting` the reason for each wait."""
        ledger = copy(self.ledger)
        ledger.on_busy = lambda error: on_waiting and on_waiting(f"waiting for room: {error}")
        return replace(self, ledger=ledger, on_waiting=on_waiting)

    def with_ledger(self, connection: Connection, tenant: str) -> Self:
        ledger = LedgerClient(
            connection,
            tenant,
            self.ledger.stack_id,
            self.ledger.retention_seconds,
            self.ledger.values.over(connection),
        )
        ledger.on_busy = self.ledger.on_busy
        return replace(self, ledger=ledger)

    async def offload(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call something that blocks. An async client does so in a thread."""
        return await self.ledger.connection.offload(partial(function, *args, **kwargs))

    async def start_roles(self, *names: str) -> None:
        """Start the embedded stack's roles, or raise why they could not start. A shared stack has its own."""
        if self.stack.id:
            await self.offload(self.stack.ensure_roles, *names)

    async def with_bundles(self, archives: Iterable[Archive], submit: Callable[[], Awaitable[T]]) -> T:
        """Submit. If the ledger lacks the code, store that and submit again."""
        try:
            return await submit()
        except MissingBundleError:
            for archive in archives:
                await self.ledger.store_bundle(archive.digest, archive.data)
            return await submit()

    async def attend(self, status: WorkStatus, submitted: float) -> None:
        """Look after slow work. If no worker can take it, start one, or give up after a lease's time."""
        if self.on_waiting:
            self.on_waiting(str(status.waiting or ""))
        if status.served:
            self.stranded.pop(status.queue, None)
        if not status.stranded:
            return
        await self.start_roles("worker")
        now, last = time.monotonic(), self.stranded.get(status.queue)
        since = last.since if last and self.is_stranded(status.queue) else now
        self.stranded[status.queue] = _Stranding(since, now)
        if now - max(since, submitted) > self.settings.lease_seconds:
            await self.ledger.withdraw_work(status.id, f"The call gave up {status.waiting}.")
            self.ledger.mailbox.check_all()

    def is_stranded(self, queue: str) -> bool:
        last = self.stranded.get(queue)
        return bool(last and time.monotonic() - last.last_seen < _STRANDED_GAP_SECONDS)

    async def close_session(self, id: str) -> None:
        """Returns once its sandbox is gone and its files are final."""
        await self.ledger.end_session(id)
        await self.ledger.wait_until_released(id)
        self.sessions.discard(id)
        await self.delete_read_results()

    async def tidy_up(self) -> None:
        """For a client that closes. Python may never get to finish a `map` whose loop was left."""
        for cancel in list(self.paused_maps):
            await cancel()
        await self.delete_read_results()

    async def delete_later(self, id: str) -> None:
        self.read_results.append(id)
        await self.delete_read_results(at_least=_RESULTS_PER_DELETION)

    async def delete_read_results(self, at_least: int = 1) -> None:
        if len(ids := self.read_results.copy()) >= at_least:
            del self.read_results[: len(ids)]
            await self.ledger.forget_results(*ids)

    def new_id(self, key: str | None = None, *scope: str) -> str:
        """A random id, or the one that this tenant's key always gives."""
        if key is None:
            return os.urandom(10).hex()
        return hashlib.sha256(to_json([self.ledger.tenant, *scope, check_label("key", key)])).hexdigest()[:20]


def connect(
    connection_type: Callable[[str], Connection],
    tenant: str | None,
    settings: Settings | None,
    on_waiting: OnWaiting | None,
    *,
    spare_worker: bool = True,
) -> Services:
    settings = settings or load_settings()
    with ExitStack() as on_failure:
        stack = join_stack(settings, spare_worker=spare_worker)
        on_failure.callback(stack.close)
        ledger_id, connection = identify(stack.redis_url), connection_type(stack.redis_url)
        store = FileStore(settings.store_url, ledger_id)
        values = Values(connection, FileStore(settings.store_url, ledger_id, "values"))
        retention = settings.retention_seconds if "retention_seconds" in settings.model_fields_set else None
        tenant = settings.tenant if tenant is None else tenant
        ledger = LedgerClient(connection, tenant, stack.id, retention, values)
        on_failure.pop_all()
    sessions = OwnedSessions(stack.redis_url)
    stack.before_closing(sessions.close_now)
    return Services(settings, stack, ledger, store, sessions).telling(on_waiting)
