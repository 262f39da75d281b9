"""A direct call or a load, from its submission to its result."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar, cast

from pydantic_core import to_json

from toolcell.client.following import Follower
from toolcell_proto.calls import Call, CallError, CallResult, ErrorKind, Load
from toolcell_proto.errors import BusyError, UnavailableError
from toolcell_proto.routing import LOAD_QUEUE, queue_for
from toolcell_runtime.ledger.client import LedgerClient, Offered
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.idempotency import KeyUse
from toolcell_runtime.ledger.mailbox import CHECK_SECONDS, Outcome, Watch
from toolcell_runtime.ledger.script import InDoubtError
from toolcell_runtime.ledger.status import WorkStatus
from toolcell_runtime.ledger.values import INLINE_BYTES

T = TypeVar("T")

_FIRST_OUTPUT_SECONDS = 0.05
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


class Caller(Protocol):
    """What pending work needs of `Services`, which is built on top of it."""

    @property
    def ledger(self) -> LedgerClient: ...
    @property
    def impatient(self) -> "Caller": ...
    @property
    def patience_seconds(self) -> float: ...

    def is_stranded(self, queue: str) -> bool: ...
    async def attend(self, status: WorkStatus, submitted: float) -> None: ...
    async def with_bundles(self, archives: Iterable[Archive], submit: Callable[[], Awaitable[T]]) -> T: ...
    async def delete_later(self, id: str) -> None: ...


class PendingWork:
    def __init__(
        self,
        caller: Caller,
        work: Call | Load,
        archive: Archive | None,
        key_use: KeyUse | None = None,
        follower: Follower | None = None,
    ) -> None:
        self.work, self.key_use = work, key_use
        self.id = work.id
        """Once it is submitted, this may be the id of an earlier call with its key."""
        self._caller, self._ledger, self._archive, self._follower = caller, caller.ledger, archive, follower
        self._submitted, self._resent = time.monotonic(), False
        self._watch: Watch | None = None
        self._outcome: bytes | Outcome | None = None

    async def perform(self) -> CallResult:
        result = CallResult.model_validate_json(await self.run())
        if self._follower:
            await self._follower.finish(self.id, result)
        return result

    async def run(self) -> bytes:
        """Submit it, and wait for its `CallResult`, as JSON."""
        try:
            await self._submit_and_block()
            await self.wait()
        except BaseException as error:
            self.unwatch()
            # Others may be waiting for a keyed call, or may ask for it again.
            if not self.key_use and not isinstance(error, GeneratorExit):
                await self._ledger.cancel_work(self.work.id)
            raise
        return await self.take_result()

    async def submit(self, *, waits_for_room: bool = True, block_seconds: float = 0) -> None:
        caller = self._caller if waits_for_room else self._caller.impatient
        submit = partial(caller.ledger.submit_work, self.work, self.key_use, block_seconds)
        try:
            # Gathered calls could otherwise reach Redis in any order.
            async with self._ledger.connection.in_order(self.line or self.work.id):
                self._submitted = time.monotonic()
                archives = [self._archive] if self._archive else []
                self.id, self._outcome, self._resent = await caller.with_bundles(archives, submit)
        except InDoubtError:
            self._outcome = Outcome.OVER

    @staticmethod
    async def offer(calls: "Sequence[PendingWork]") -> Offered:
        """Submit calls of one tool together. The first that is not accepted then needs `submit`."""
        ledger, submitted = calls[0]._ledger, time.monotonic()
        async with ledger.connection.in_order(calls[0].line or calls[0].id):
            offered = await ledger.offer_work((cast(Call, call.work), call.key_use) for call in calls)
        for call, id in zip(calls, offered.ids, strict=False):
            call.id, call._submitted = id, submitted
        return offered

    def watch(self) -> None:
        """From now on the work stays queued and a small result is fetched, whatever its caller does."""
        if self._outcome is None and not self._watch:
            queue = queue_for(self.work.tool.permissions) if isinstance(self.work, Call) else LOAD_QUEUE
            pieces = self._follower.count if self._follower else None
            self._watch = Watch("result", self._ledger.tenant, self.id, pieces, queue)
            self._ledger.mailbox.add(self._watch)

    def unwatch(self) -> None:
        if self._watch:
            self._ledger.mailbox.discard(self._watch)

    @property
    def is_ready(self) -> bool:
        return self._outcome is not None or bool(self._watch and self._watch.outcome is not None)

    @property
    def may_be_forgotten(self) -> bool:
        """Whether its result may be deleted. A key's is kept, and so is one that stops a late copy."""
        return not (self.key_use or self._resent)

    async def wait(self, until: float = math.inf) -> None:
        """Until its result has been read, or has expired. It may be interrupted and called again."""
        ledger, deadline = self._ledger, self._submitted + self._caller.patience_seconds
        while self._outcome is None:
            self.watch()
            assert self._watch
            self._watch.must_check = self._caller.is_stranded(self._watch.queue)
            outcome = await ledger.mailbox.wait(
                ledger.connection, self._watch, self._check, min(until, deadline)
            )
            if outcome is None and until < deadline:
                return
            if outcome is None:
                seconds = self._caller.patience_seconds
                raise UnavailableError(f"The call had no result after {seconds:g} seconds.")
            if outcome is not Outcome.CHANGED:
                self._outcome = outcome
            elif not (self._follower and await self._follower.catch_up(ledger, self.id)):
                self._outcome = await ledger.wait_for_result(self.id, 0)
            self._watch = None

    async def take_result(self, *, is_one_of_many: bool = False) -> bytes:
        """For work that has been waited for."""
        work, text = self.work, self._outcome
        if not isinstance(text, bytes):  # The result expired while this process was paused.
            if not work.is_harmless:
                return to_json(CallResult(error=_EXPIRED))
            return await PendingWork(self._caller, work, self._archive, self.key_use, self._follower).run()
        # A harmless call's small result is left to expire, which saves a write.
        if self.may_be_forgotten and (len(text) > INLINE_BYTES or not work.is_harmless):
            if (is_one_of_many or (isinstance(work, Call) and work.session_id)) and len(text) <= INLINE_BYTES:
                await self._caller.delete_later(self.id)
            else:
                await self._ledger.forget_results(self.id)
        if self.key_use and self.id == self.key_use.key:
            result = CallResult.model_validate_json(text)
            return to_json(result.model_copy(update={"notices": (*result.notices, _FROM_FORMAT_1)}))
        return text

    @property
    def line(self) -> str | None:
        """The workspace or session in which it keeps its order among other calls and uploads."""
        return (self.work.workspace_id or self.work.session_id) if isinstance(self.work, Call) else None

    async def _submit_and_block(self) -> None:
        """While there are few callers, most calls are submitted and waited for in one exchange."""
        ledger, seconds = self._ledger, _FIRST_OUTPUT_SECONDS if self._follower else CHECK_SECONDS
        # A task cannot wait in that exchange if the next task in its line would wait with it.
        if not self.key_use and (not self.line or isinstance(ledger.connection, BlockingConnection)):
            with ledger.mailbox.direct(seconds) as allowed, suppress(BusyError):
                if allowed:
                    await self.submit(waits_for_room=False, block_seconds=allowed)
                    return
        await self.submit()
        with ledger.mailbox.direct(seconds) as allowed:
            if allowed and self._outcome is None:
                self._outcome = await ledger.wait_for_result(self.id, allowed)

    async def _check(self) -> None:
        if status := await self._ledger.inspect_work(self.id):
            await self._caller.attend(status, self._submitted)
