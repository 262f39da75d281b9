"""What a client's toolsets, jobs and workspaces share: the ledger, the store and the stack."""

import hashlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ParamSpec, Self, TypeVar

from pydantic_core import to_json

from toolcell.client.checks import check_label
from toolcell.client.following import Follower
from toolcell.client.ownership import OwnedSessions
from toolcell.stack.joining import Stack, join_stack
from toolcell_proto.calls import Call, CallError, CallResult, ErrorKind, Load
from toolcell_proto.errors import UnavailableError
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import BlockingConnection, Connection, identify
from toolcell_runtime.ledger.idempotency import KeyUse
from toolcell_runtime.ledger.script import InDoubtError, MissingBundleError
from toolcell_runtime.ledger.values import Values
from toolcell_runtime.settings import Settings, load_settings
from toolcell_runtime.store import FileStore

P = ParamSpec("P")
T = TypeVar("T")

OnWaiting = Callable[[str], None]

_POLL_SECONDS = 0.5  # A result wakes its caller at once. This is only how often a slow call is checked on.
_OUTPUT_POLL_SECONDS = 0.05
_SMALL_RESULT_BYTES = 16_384  # A harmless call's result up to this size is left to expire, to save a write.
_RESULTS_PER_DELETION = 32
_EXPIRED = CallError(
    kind=ErrorKind.OUTCOME_UNKNOWN,
    message="The caller was away for so long that the call's record has expired. It may have run, so it was "
    "not run again. Check what happened before repeating it.",
    may_have_run=True,
)
_FROM_FORMAT_1 = (
    "Nothing ran. This is the result of the call that used this key under an earlier toolcell, which did not "
    "record its toolset, arguments or workspace. If this is a different call, give it another key."
)


@dataclass(frozen=True)
class Archive:
    """A bundle's bytes, kept so that it can be stored again once it has expired."""

    digest: str
    data: bytes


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

    def with_ledger(self, connection: Connection, tenant: str) -> Self:
        ledger = LedgerClient(
            connection,
            tenant,
            self.ledger.stack_id,
            self.ledger.retention_seconds,
            self.ledger.values.over(connection),
        )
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

    async def perform(
        self,
        work: Call | Load,
        archive: Archive | None,
        key_use: KeyUse | None = None,
        follower: Follower | None = None,
    ) -> CallResult:
        """Queue a direct call or a load, and wait for its result."""
        line = (work.workspace_id or work.session_id) if isinstance(work, Call) else None
        # Most calls are submitted and waited for in one exchange.
        # A task cannot wait in that exchange, since the next task in its line would wait with it.
        has_turns = line and not isinstance(self.ledger.connection, BlockingConnection)
        poll_seconds = _OUTPUT_POLL_SECONDS if follower else _POLL_SECONDS
        wait_seconds = 0 if has_turns or key_use else poll_seconds
        submit = partial(self.ledger.submit_work, work, key_use, wait_seconds)
        try:
            # Each task has a connection of its own, so gathered calls could reach Redis in any order.
            async with self.ledger.connection.in_order(line or work.id):
                id, text, resent = await self.with_bundles([archive] if archive else [], submit)
            if not wait_seconds:
                text = await self.ledger.wait_for_result(id, poll_seconds)
            text = text or await self._wait(id, poll_seconds, follower)
        except InDoubtError:
            text = None
        except BaseException as error:
            # Others may be waiting for a keyed call, or may ask for it again.
            if not key_use and not isinstance(error, GeneratorExit):
                await self.ledger.connection.shield(self.ledger.cancel_work(work.id))
            raise
        if text is None:  # The result expired while this process was paused.
            if work.is_harmless:
                return await self.perform(work, archive, key_use, follower)
            return CallResult(error=_EXPIRED)
        if not (key_use or resent) and (len(text) > _SMALL_RESULT_BYTES or not work.is_harmless):
            if isinstance(work, Call) and work.session_id and len(text) <= _SMALL_RESULT_BYTES:
                self.read_results.append(id)
                await self.delete_read_results(at_least=_RESULTS_PER_DELETION)
            else:
                await self.ledger.forget_results(id)
        result = CallResult.model_validate_json(text)
        if follower:
            await follower.finish(id, result)
        if key_use and id == key_use.key:
            return result.model_copy(update={"notices": (*result.notices, _FROM_FORMAT_1)})
        return result

    async def _wait(self, id: str, poll_seconds: float, follower: Follower | None) -> bytes | None:
        """Wait for slow work. If no worker can take it, start one, or give up after a lease's time."""
        stranded_since, deadline = None, time.monotonic() + self.patience_seconds
        while time.monotonic() < deadline:
            if follower:
                await follower.catch_up(self.ledger, id)
            status = await self.ledger.inspect_work(id)
            if status and self.on_waiting:
                self.on_waiting(str(status.waiting or ""))
            if status and status.stranded:
                await self.start_roles("worker")
                stranded_since = stranded_since or time.monotonic()
                if time.monotonic() - stranded_since > self.settings.lease_seconds:
                    await self.ledger.withdraw_work(id, f"The call gave up {status.waiting}.")
            else:
                stranded_since = None
            if (text := await self.ledger.wait_for_result(id, poll_seconds)) or status is None:
                return text
        raise UnavailableError(f"The call had no result after {self.patience_seconds:g} seconds.")

    async def close_session(self, id: str) -> None:
        """Returns once its sandbox is gone and its files are final."""
        await self.ledger.end_session(id)
        await self.ledger.wait_until_released(id)
        self.sessions.discard(id)
        await self.delete_read_results()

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
) -> Services:
    settings = settings or load_settings()
    with ExitStack() as on_failure:
        stack = join_stack(settings)
        on_failure.callback(stack.close)
        ledger_id, connection = identify(stack.redis_url), connection_type(stack.redis_url)
        store = FileStore(settings.store_url, ledger_id)
        values = Values(connection, FileStore(settings.store_url, ledger_id, "values"))
        retention = settings.retention_seconds if "retention_seconds" in settings.model_fields_set else None
        tenant = settings.tenant if tenant is None else tenant
        ledger = LedgerClient(connection, tenant, stack.id, retention, values)
        on_failure.pop_all()
    return Services(settings, stack, ledger, store, OwnedSessions(stack.redis_url), on_waiting)
