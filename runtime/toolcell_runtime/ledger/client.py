"""The ledger as one tenant's client sees it."""

import math
import os
import re
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial, wraps
from operator import attrgetter
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from pydantic_core import from_json

from toolcell_proto.calls import Call, CallResult, Load
from toolcell_proto.errors import BusyError, NotFoundError, ToolcellError, UnavailableError, UsageError
from toolcell_proto.events import (
    ApprovalDecided,
    ApprovalRequested,
    Event,
    Finished,
    Request,
    Started,
    ToolRequested,
    event_adapter,
)
from toolcell_proto.jobs import JobResult, JobSpec, JobStatus, job_id_of
from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolsetSpec
from toolcell_runtime.ledger import chunks
from toolcell_runtime.ledger.connection import Connection
from toolcell_runtime.ledger.history import PAGE, Histories
from toolcell_runtime.ledger.idempotency import KeyUse
from toolcell_runtime.ledger.intake import OnBusy, admit
from toolcell_runtime.ledger.mailbox import Mailbox, OnCheck, Outcome, Watch, mailbox_of
from toolcell_runtime.ledger.records import job_fields, owned, work_fields
from toolcell_runtime.ledger.replies import JobReply, MessagePage, StatusReply, parse
from toolcell_runtime.ledger.script import (
    DAMAGED,
    NO_WORKSPACE,
    Command,
    DamagedValueError,
    MissingBundleError,
    UnreachableError,
    batch,
    key,
    operation,
    present,
)
from toolcell_runtime.ledger.status import JobState, JobSummary, StackStatus, Waiting, WorkStatus, moment
from toolcell_runtime.ledger.values import INLINE_BYTES, MARK, Account, Values

_TENANT = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")  # It becomes part of keys.
_BUNDLE_CHUNK_BYTES = MB  # Part of the stored format: a bundle with this many chunks is not written again.

P = ParamSpec("P")
T = TypeVar("T")
_Method = Callable[Concatenate["LedgerClient", P], Coroutine[Any, Any, T]]


class Submitted(NamedTuple):
    id: str
    """The work's own id, or that of the earlier call with its key."""
    result: bytes | None
    resent: bool
    """Whether it was sent twice. If so, its result must be kept, or a late first copy would run again."""


class Offered(NamedTuple):
    ids: list[str]
    """Of the calls that were accepted."""
    failure: ToolcellError | None = None
    """Of the call after those."""


class _Moment(NamedTuple):
    wall: float
    steady: float

    @classmethod
    def now(cls) -> Self:
        return cls(time.time(), time.monotonic())

    @property
    def seconds_ago(self) -> float:
        """The steady clock stops while the machine sleeps, and the wall clock can be set back."""
        return max(time.time() - self.wall, time.monotonic() - self.steady)


def _waits_for_room(method: _Method[P, T]) -> _Method[P, T]:
    """Each such method has its own line, so a refused job does not hold up calls."""

    @wraps(method)
    def submit(self: "LedgerClient", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        line = self.tenant, method.__name__
        return admit(self.connection, line, partial(method, self, *args, **kwargs), self.on_busy)

    return submit


class LedgerClient:
    on_busy: OnBusy | None = None
    """If it is set, a submission that meets BusyError tells it so, and waits for room."""

    def __init__(
        self,
        connection: Connection,
        tenant: str,
        stack_id: str = "",
        retention_seconds: int | None = None,
        values: Values | None = None,
    ) -> None:
        """Without `retention_seconds`, what is submitted is kept for the longest period among the roles."""
        if not _TENANT.fullmatch(tenant):
            raise UsageError(
                f"A tenant's name is up to 64 letters, digits, '_', '.' and '-', not {tenant[:80]!r}."
            )
        self._unanswered: dict[str, _Moment] = {}
        """When each submission was first sent, if it went unanswered and is yet to be repeated."""
        self.connection = connection
        self.tenant = tenant
        self.stack_id = stack_id
        self.retention_seconds = retention_seconds
        self.values = values or Values(connection)
        self._histories = Histories(self.values)

    # Waiting

    @property
    def mailbox(self) -> Mailbox:
        return mailbox_of(self.connection)

    async def wait_for(
        self, watch: Watch, on_check: OnCheck | None = None, deadline: float = math.inf
    ) -> bytes | Outcome | None:
        """None at the deadline. `on_check` is called now and then, more rarely if there are many waiters."""
        mailbox = self.mailbox
        try:
            mailbox.add(watch)
            return await mailbox.wait(self.connection, watch, on_check, deadline)
        finally:
            mailbox.discard(watch)

    # Toolsets and workspaces

    @_waits_for_room
    async def store_bundle(self, digest: str, archive: bytes) -> None:
        bundle = owned(self.tenant, digest)
        parts = chunks.split(archive, _BUNDLE_CHUNK_BYTES)
        stored = await self._run("reserve_bundle", bundle=bundle, chunks=len(parts), bytes=len(archive))
        if stored < len(parts):
            for number, chunk in parts:
                await self.connection.send(("HSET", key("bundle", bundle), number, bytes(chunk)))

    @_waits_for_room
    async def save_toolset(self, id: str, toolset: ToolsetSpec) -> None:
        await self._run("save_toolset", toolset.model_dump_json(), toolset=owned(self.tenant, id))

    async def find_toolset(self, id: str) -> ToolsetSpec | None:
        text = await self._run("find_toolset", toolset=owned(self.tenant, id))
        return ToolsetSpec.model_validate_json(text) if text else None

    async def begin_upload(self, id: str, workspace_id: str) -> str | None:
        """None while earlier writers are at work, and then the manifest's digest, which may be empty."""
        head = await self._run("begin_upload", id=id, workspace=owned(self.tenant, workspace_id))
        return None if head is None else str(head, "ascii")

    async def finish_upload(self, id: str, manifest: str) -> bool:
        """False if the upload has lost its place in line, and must begin again."""
        return bool(await self._run("finish_upload", id=id, manifest=manifest))

    async def check_bytes_held(self) -> None:
        await self._run("check_bytes_held")

    @_waits_for_room
    async def create_workspace(self, id: str, manifest: str | None) -> None:
        await self._run("create_workspace", workspace=owned(self.tenant, id), manifest=manifest)

    async def delete_workspace(self, id: str) -> None:
        await self._run("delete_workspace", id=id)

    async def workspace_head(self, id: str) -> str | None:
        """The digest of a workspace's manifest. A job's workspace has the job's id."""
        head = await self.connection.send(("HGET", key("workspaces"), owned(self.tenant, id)))
        if head is None:
            raise NotFoundError(NO_WORKSPACE.format(id))
        return head.decode() or None

    # Direct calls and loads

    @_waits_for_room
    async def submit_work(
        self, work: Call | Load, key_use: KeyUse | None = None, wait_seconds: float = 0
    ) -> Submitted:
        """Submit work, unless it is on record, and wait for the result under its own id."""
        waits = _awaiting(key("result", work.id), wait_seconds)
        draft = self._new_draft(work.id, "call" if isinstance(work, Call) else "load")
        payload = await self.values.pack_work(draft, work)
        reply, resent = await self._submit_draft(
            "submit_work",
            payload,
            *waits,
            draft=draft.id if MARK in payload else None,
            **self._describe(work, key_use),
        )
        if not waits:
            return Submitted(reply.decode(), None, resent)
        return Submitted(work.id, reply and await self.unpack(reply), resent)

    async def offer_work(self, offers: Iterable[tuple[Call, KeyUse | None]]) -> Offered:
        """Submit several small calls at once. They are accepted in order, up to the first that is not.

        Unless that one has failed, it must go through `submit_work`, which deals with what stood in its way.
        """
        operations: dict[str, Command] = {}
        for call, key_use in offers:
            if call.id in self._unanswered or len(call.arguments) > INLINE_BYTES:
                break
            if len(payload := call.model_dump_json().encode()) > INLINE_BYTES:
                break
            operations[call.id] = self._operation("submit_work", payload, **self._describe(call, key_use))
        if len(operations) < 2:
            return Offered([])
        send = partial(self.connection.send, batch([*operations.values()]), patience_seconds=0)
        sent = _Moment.now()
        try:
            replies = await admit(self.connection, (self.tenant, "submit_work"), send, None)
        except BusyError:
            return Offered([])
        except UnreachableError:
            self._unanswered.update(dict.fromkeys(operations, sent))
            return Offered([])
        has_failed = replies and isinstance(replies[-1], Exception)
        failure = self.connection.explain(replies.pop()) if has_failed else None
        return Offered([id.decode() for id in replies], failure)

    async def wait_for_result(self, id: str, seconds: float) -> bytes | None:
        """The `CallResult`, as JSON."""
        name = key("result", id)
        result: bytes | None = await self._read_after_wait(name, seconds, ("LINDEX", name, 0))
        return result and await self.unpack(result)

    async def unpack(self, record: bytes) -> bytes:
        return (await self.values.unpack([record]))[0]

    async def forget_results(self, *ids: str) -> None:
        """They would expire anyway, so a caller that has them does not wait for Redis to come back."""
        with suppress(UnavailableError):
            await self.connection.send(operation("forget_results", ids=ids), patience_seconds=0)

    async def inspect_work(self, id: str) -> WorkStatus | None:
        """None if the work is over. Asking also tells the ledger that the caller still waits."""
        text = await self._run("inspect_work", id=id)
        return WorkStatus.model_validate_json(text) if text else None

    async def withdraw_work(self, id: str, message: str) -> None:
        """End work as `unavailable`, unless a role is running it."""
        await self._run("withdraw_work", id=id, message=message)

    async def claim_work(self, id: str) -> bool:
        """Whether this caller, alone of all, may run the call's function. It must then watch the result."""
        return bool(await self._run("claim_work", id=id, token=os.urandom(10).hex()))

    async def answer_work(self, id: str, result: CallResult) -> bool:
        """Give its result to a call of one of the caller's tools. False if it waits for none."""
        account = Account(job_id_of(id), self.tenant)
        record = await self.values.pack(account, result.model_dump_json(exclude_defaults=True))
        return bool(await self._run("answer_work", record, id=id, token=os.urandom(10).hex()))

    async def read_output(self, id: str, start: int) -> list[Event]:
        """From this piece on: what a call with `streams` has printed, and its code's requests."""
        pieces = await self.connection.send(("LRANGE", key("output", id), start, -1))
        return [event_adapter().validate_json(piece) for piece in await self.values.unpack(pieces)]

    async def cancel_work(self, *ids: str, spares_running: bool = False) -> None:
        """For a caller on its way out, who cannot wait for Redis. Once begun, this cannot be cancelled."""
        await self.mailbox.cancellations.send(self.connection, ids, spares_running)

    # Sessions

    @_waits_for_room
    async def create_session(self, id: str, toolset: ToolsetSpec, origin: str | None = None) -> bool:
        """With `origin`, it starts from that session's save and files. False if that save is stale."""
        return bool(await self._run("create_session", toolset.model_dump_json(), id=id, origin=origin))

    async def find_session(self, id: str) -> ToolsetSpec:
        return ToolsetSpec.model_validate_json(await self._run("find_session", id=id))

    async def list_sessions(self) -> list[str]:
        """The open sessions that callers own, once they have had a call."""
        return sorted(id.decode() for id in await self._run("list_sessions"))

    async def is_session_awake(self, id: str) -> bool:
        """Whether a worker has its sandbox, as it does for a moment after its end."""
        return bool(await self._run("is_session_awake", id=id))

    async def end_session(self, id: str) -> None:
        """Cancel its calls. Its worker then commits its files and removes its sandbox."""
        await self._run("end_session", id=id)

    async def wait_until_released(self, session_id: str) -> None:
        """For a session that has ended. After this, its files and its save are final."""
        if await self.is_session_awake(session_id):
            await self.wait_for(Watch("release", self.tenant, session_id))

    # Jobs

    @_waits_for_room
    async def submit_job(self, spec: JobSpec, manifest: str | None, history: bytes = b"") -> JobSummary:
        """`history` is the messages that the job starts from, as JSON objects with commas between them."""
        fields = present(stack=self.stack_id, group=spec.group, **job_fields(spec))
        draft = self._new_draft(spec.id, "job")
        try:
            record = await self.values.pack(draft, spec.model_dump_json(), [spec.prompt, spec.context])
            started = await self._histories.pack_event(draft, Started(prompt=spec.prompt, images=spec.images))
            history = await self.values.pack(draft, history)
        except ToolcellError:
            await self._drop_draft(draft.id)
            raise
        summary, _ = await self._submit_draft(
            "submit_job",
            record,
            draft=draft.id if MARK in record + started + history else None,
            job=spec.id,
            after=spec.after,
            fields=fields,
            manifest=manifest,
            bundles=[
                owned(self.tenant, each.source.bundle)
                for toolset in spec.agent.all_toolsets
                for each in (toolset, *toolset.calls)
            ],
            sessions=spec.agent.session_ids,
            event=started,
            history=history or None,
        )
        return JobSummary.model_validate_json(summary)

    async def read_job(self, id: str) -> JobState:
        job = parse(JobReply, await self._run("read_job", job=id))
        events = map(event_adapter().validate_json, await self.values.unpack(job.pending))
        event_ids = dict(zip(job.opened[::2], job.opened[1::2], strict=True))
        opened = [
            request.model_copy(update={"id": event_ids.get(request.call_id, "")})
            for request in sorted((event for event in events if isinstance(event, Request)), key=_position)
        ]
        pending = tuple(request for request in opened if isinstance(request, ApprovalRequested))
        requests = tuple(request for request in opened if isinstance(request, ToolRequested))
        waiting = min(
            (work.waiting for work in job.work if work.waiting), key=attrgetter("since"), default=None
        )
        if opened:
            kinds = {"approval of": pending, "the caller's answer to": requests}
            reasons = [f"{what} {_names(those)}" for what, those in kinds.items() if those]
            since = moment(int(job.last_event_id.partition("-")[0]) / 1e3)
            waiting = Waiting(reason=" and ".join(reasons), since=since)
        return JobState(
            summary=job.summary,
            waiting=waiting,
            pending=pending,
            requests=requests,
            request_count=job.request_count,
            work=tuple(job.work),
            last_event_id=job.last_event_id,
        )

    async def read_spec(self, id: str) -> JobSpec:
        return JobSpec.model_validate_json(await self.unpack(await self._run("read_spec", job=id)))

    async def read_result(self, id: str, wait_seconds: float = 0) -> JobResult | None:
        read = operation("read_result", tenant=self.tenant, job=id)
        if (reply := await self._read_after_wait(key("job", id, "over"), wait_seconds, read)) is None:
            return None
        if not reply[0]:
            raise DamagedValueError(DAMAGED)
        [(_, (_, record, *_))], first_page = reply
        result = Finished.model_validate_json(await self.unpack(record)).result
        messages = await self._histories.read_messages(id, parse(MessagePage, first_page))
        return result.model_copy(update={"messages": tuple(from_json(b"[%b]" % b",".join(messages)))})

    async def read_events(self, id: str, after: str, wait_seconds: float = 0) -> list[Event]:
        """The next events of a job that this ledger has already found."""
        block = ("BLOCK", max(1, round(wait_seconds * 1000))) if wait_seconds else ()
        stream = key("job", id, "events")
        reply = await self.connection.send(("XREAD", "COUNT", PAGE, *block, "STREAMS", stream, after))
        return await self._histories.parse_events(reply[0][1], after) if reply else []

    async def list_jobs(
        self, group: str | None, status: str | None, before: str | None, limit: int
    ) -> list[JobSummary]:
        rows = await self._run("list_jobs", group=group, status=status, before=before, limit=limit)
        return [JobSummary.model_validate_json(row) for row in rows]

    async def count_jobs(self, group: str | None) -> dict[JobStatus, int]:
        counts: Sequence[int] = await self._run("count_jobs", group=group, statuses=list(JobStatus))
        return dict(zip(JobStatus, counts, strict=True))

    async def adopt_job(self, id: str) -> bool:
        return bool(await self._run("adopt_job", job=id))

    async def cancel_job(self, id: str) -> None:
        await self._run("cancel_job", job=id)

    async def decide(self, decision: ApprovalDecided) -> None:
        id, verdict = job_id_of(decision.call_id), "approved" if decision.approved else "denied"
        event = await self._histories.pack_event(Account(id, self.tenant), decision)
        await self._run(
            "decide", job=id, call_id=decision.call_id, verdict=verdict, event=event, denial=decision.denial
        )

    # The stack

    async def status(self) -> StackStatus:
        return parse(StatusReply, await self._run("status")).summarise()

    async def ping(self, role_id: str, seconds: float) -> bool:
        """Whether a task sent through the role's Celery queue comes back in time."""
        id = os.urandom(10).hex()
        await self._run("ping", role=role_id, id=id)
        return bool(await self.connection.send(("BLPOP", key("result", id), seconds)))

    def _describe(self, work: Call | Load, key_use: KeyUse | None) -> dict[str, Any]:
        """The options of `submit_work`."""
        return {
            "id": work.id,
            "bundle": owned(self.tenant, work.toolset.bundle),
            "work": present(**work_fields(work)._asdict()),
            "key_use": key_use and present(**key_use._asdict()),
            "harmless": work.is_harmless and not key_use,
        }

    def _new_draft(self, id: str, kind: str) -> Account:
        """The account for the large values of one attempt to submit."""
        return Account(f"{id}/{os.urandom(6).hex()}", self.tenant, self.stack_id, kind)

    async def _drop_draft(self, id: str) -> None:
        """Unless the submission was accepted with it. It would soon expire anyway."""
        with suppress(UnavailableError):
            await self.connection.send(operation("drop_draft", draft=id), patience_seconds=0)

    async def _submit_draft(
        self, name: str, blob: bytes, /, *then: Command, **options: Any
    ) -> tuple[Any, bool]:
        try:
            return await self._submit(name, blob, *then, **options)
        except BusyError:
            # A full Redis also refuses a repeat of what it has accepted, and the wait for its result.
            id = options.get("id") or options["job"]
            if not await self.connection.send(
                ("EXISTS", *(key(kind, id) for kind in ("job", "work", "result")))
            ):
                raise
            self._unanswered.pop(id, None)
            reply = await self._run(name, blob, is_on_record=True, **options)
            return None if then else reply, True
        finally:
            if options["draft"]:
                await self._drop_draft(options["draft"])

    async def _run(self, name: str, blob: str | bytes = "", /, **options: Any) -> Any:
        return await self.connection.send(self._operation(name, blob, **options))

    async def _submit(self, name: str, blob: bytes, /, *then: Command, **options: Any) -> tuple[Any, bool]:
        """Run an operation that must not be accepted twice. Returns the last reply, and if it was sent again.

        A repeat says when the first was sent, so that the ledger can tell "never came" from "has expired".
        """
        id = options.get("id") or options["job"]
        if (sent := self._unanswered.pop(id, None)) is None:
            sent = _Moment.now()
            with suppress(UnreachableError):
                first = self._operation(name, blob, **options)
                return await self.connection.send(first, *then, patience_seconds=0), False
        redis_seconds, redis_micros = await self.connection.send(("TIME",))
        first_sent_ms = (int(redis_seconds) + int(redis_micros) / 1e6 - sent.seconds_ago) * 1000
        repeat = self._operation(name, blob, first_sent_ms=first_sent_ms, **options)
        try:
            return await self.connection.send(repeat, *then), True
        except (BusyError, MissingBundleError):  # The first copy may still arrive before the next try.
            self._unanswered[id] = sent
            raise

    async def _read_after_wait(self, name: str, seconds: float, read: Command) -> Any:
        with suppress(BusyError):  # A full Redis refuses to wait so, and the mailbox then does it.
            return await self.connection.send(*_awaiting(name, seconds), read)
        return await self.connection.send(read)

    def _operation(self, name: str, blob: str | bytes, /, **options: Any) -> Command:
        return operation(
            name, blob, tenant=self.tenant, stack=self.stack_id, retention=self.retention_seconds, **options
        )


def _awaiting(name: str, seconds: float) -> list[Command]:
    """Waits for a list to get its item. Moving the item onto the same list leaves it for other readers."""
    return [("BLMOVE", name, name, "LEFT", "LEFT", max(seconds, 0.001))] if seconds > 0 else []


def _position(request: Request) -> list[tuple[int, str]]:
    return [(len(part), part) for part in request.call_id.split(".")]  # So that 9 comes before 10.


def _names(requests: Sequence[Request]) -> str:
    return ", ".join(request.full_name for request in requests)
