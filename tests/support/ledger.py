"""The ledger on a real Redis, with roles that the test moves by hand and a clock that it can push."""

import itertools
import json

from toolcell.loop.outside import hand_over
from toolcell_proto.calls import Call, CallResult
from toolcell_proto.events import ApprovalDecided, ApprovalRequested, Finished, StepFinished, ToolCalled
from toolcell_proto.jobs import AgentSpec, FinishReason, JobResult, JobSpec, ModelSpec, SubAgent
from toolcell_proto.permissions import Permissions
from toolcell_proto.routing import CALL_QUEUES, STEP_QUEUE
from toolcell_proto.spans import TraceContext
from toolcell_proto.tools import ToolsetSource, ToolsetSpec, ToolSpec
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import BlockingConnection, run_now
from toolcell_runtime.ledger.idempotency import KeyUse
from toolcell_runtime.ledger.membership import Membership
from toolcell_runtime.ledger.records import work_fields
from toolcell_runtime.ledger.replies import Ticket
from toolcell_runtime.ledger.script import key, present
from toolcell_runtime.ledger.status import RoleStatus
from toolcell_runtime.ledger.step_lease import StepLease
from toolcell_runtime.ledger.values import Values
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore

BUNDLE = "b" * 64
MESSAGE = '["<tag>","<ticket>"]'

_nested_numbers = itertools.count(1)


class BlockingLedgerClient:
    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        return lambda *args, **kwargs: run_now(getattr(self._client, name)(*args, **kwargs))


class HandRole:
    def __init__(self, ledger, id, queues, slots, stack_id, folder=None, **settings):
        self._ledger = ledger
        self.values = ledger.values(folder)
        self.values.probe()
        self.status = RoleStatus(id=id, name="role", host="here", queues=queues, slots=slots)
        self.membership = Membership(ledger.connection, ledger.settings.model_copy(update=settings), stack_id)
        self.membership.beat_seconds = 600  # A slow machine must not make the role look stale.
        self.id, self.leases = id, []
        self.beat()

    def beat(self, damaged=False, **changes):
        self.status = self.status.model_copy(update=changes)
        beat = self.membership.beat(self.status, self.leases, MESSAGE, self.values.store_id)
        self._ledger.redis.delete(key("grace"))
        assert damaged or not beat.faults
        return beat

    def take(self):
        """The leases that have arrived in the role's Celery queue."""
        messages = self._ledger.redis.rpop(key("inbox", self.id), 1000) or []
        tickets = [json.loads(message)[1] for message in messages]
        taken = [
            StepLease(self._ledger.connection, Ticket(**each), self.values)
            for each in tickets
            if isinstance(each, dict)
        ]
        self.leases += taken
        return taken

    def finish_all(self):
        """Give a result to each call as it arrives, and return them in that order."""
        calls = []
        while taken := self.take():
            for lease in taken:
                calls.append(Call.model_validate_json(lease.payload()))
                lease.finish(CallResult(output=lease.id))
        return calls


class HandLedger:
    def __init__(self, server, **settings):
        server.connection.flushall()
        self.redis, self.connection = server.connection, BlockingConnection(server.url)
        self.settings = Settings(lease_seconds=3600, **settings)
        self._numbers = itertools.count(1)

    def values(self, folder=None):
        folder = folder or self.settings.store
        return Values(self.connection, folder and FileStore(str(folder), part="values"))

    def client(self, tenant="default", stack_id="", retention_seconds=None, folder=None):
        client = LedgerClient(self.connection, tenant, stack_id, retention_seconds, self.values(folder))
        return BlockingLedgerClient(client)

    def worker(self, slots=1, queues=CALL_QUEUES, stack_id="", **settings):
        return HandRole(self, f"worker-{next(self._numbers)}", queues, slots, stack_id, **settings)

    def orchestrator(self, slots=1, stack_id="", **settings):
        return HandRole(
            self, f"orchestrator-{next(self._numbers)}", (STEP_QUEUE,), slots, stack_id, **settings
        )

    def new_id(self):
        return f"{next(self._numbers):020x}"

    def submit_call(self, tenant="default", stack_id="", id=None, key=None, **options):
        call = make_call(id or self.new_id(), tenant, **options)
        self.client(tenant).store_bundle(BUNDLE, b"code")
        if call.session_id:
            self.client(tenant).create_session(call.session_id, ToolsetSpec(source=call.toolset, tools=()))
        use = key and KeyUse.of(key, call, ToolsetSpec(source=call.toolset, tools=()))._replace(key=key)
        return self.client(tenant, stack_id).submit_work(call, use).id

    def submit_job(
        self,
        tenant="default",
        stack_id="",
        model="scripted:script",
        id=None,
        retention_seconds=None,
        prompt="Go.",
        folder=None,
        session_id=None,
        **fields,
    ):
        id = id or self.new_id()
        source = ToolsetSource(name="tools", bundle=BUNDLE)
        toolset = ToolsetSpec(source=source, tools=(), session_id=session_id)
        agent = AgentSpec(model=ModelSpec(name=model), toolsets=(toolset,))
        spec = JobSpec(
            id=id,
            tenant=tenant,
            agent=agent,
            prompt=prompt,
            conversation_id=id,
            trace=TraceContext.new(),
            **fields,
        )
        self.client(tenant).store_bundle(BUNDLE, b"code")
        return self.client(tenant, stack_id, retention_seconds, folder).submit_job(spec, None).id

    def result(self, id):
        text = self.redis.lindex(key("result", id), 0)
        return text and CallResult.model_validate_json(text)

    def events(self, job, tenant="default"):
        return self.client(tenant).read_events(job, "0-0")

    def make_due(self, name, *members):
        """Move members of one of the ledger's timetables, or all of them, into the past."""
        if members := members or self.redis.zrange(key(name), 0, -1):
            self.redis.zadd(key(name), dict.fromkeys(members, 0), xx=True)

    def close(self):
        run_now(self.connection.close())


def make_call(id, tenant="default", tool="work", toolset="tools", has_kernel=False, **options):
    fields = {name: options.pop(name) for name in options.keys() & Call.model_fields.keys()}
    return Call(
        id=id,
        tenant=tenant,
        toolset=ToolsetSource(name=toolset, bundle=BUNDLE, has_kernel=has_kernel),
        tool=ToolSpec(name=tool, permissions=Permissions(**options)),
        trace=TraceContext.new(),
        **{"arguments": "{}", **fields},
    )


def commit_calls(lease, step, count, *, ask=False, **options):
    """Record a reply with `count` calls, which start at once or, with `ask`, wait for approval."""
    ids = [f"{lease.id}.{step}.{position}" for position in range(count)]
    events = [StepFinished(step=step), *(ToolCalled(call_id=id, name="work", arguments={}) for id in ids)]
    if ask:
        events += [
            ApprovalRequested(
                call_id=id, name="work", arguments={}, reason="Asked.", permissions=Permissions()
            )
            for id in ids
        ]
    calls = [] if ask else [make_call(id, job_id=lease.id, **options) for id in ids]
    lease.begin_request(step)
    return lease.commit(events, [b'{"step":%d}' % step], calls) and ids


def commit_outside(lease, step, *kinds):
    """Record a reply whose calls each go to the "caller" or to an "agent". Returns the calls."""
    job = lease.read().spec
    sub_agent = SubAgent(name="agent", description="", agent=job.agent)
    trace = TraceContext(trace_id="0" * 32, span_id="0" * 16)  # So that a history gives the same ids again.
    agent = job.agent.model_copy(update={"agents": (sub_agent,)})
    job = job.model_copy(update={"agent": agent, "trace": trace})
    called = [
        ToolCalled(call_id=f"{lease.id}.{step}.{position}", name=kind, arguments={"prompt": "Go."})
        for position, kind in enumerate(kinds)
    ]
    events, calls = zip(*(hand_over(job, call) for call in called), strict=True)
    lease.begin_request(step)
    return lease.commit([StepFinished(step=step), *called, *events], [b'{"step":%d}' % step], calls) and calls


def nest_call(lease, *, ask=False, **options):
    """Make a call from the code of a running call. With `ask`, it is held for approval."""
    call = make_call(
        f"{lease.id}.{next(_nested_numbers)}", job_id=lease.job_id, parent_id=lease.id, **options
    )
    named = {"call_id": call.id, "name": "work", "arguments": {}}
    approval = ApprovalRequested(**named, reason="Asked.", permissions=Permissions())
    entry = present(
        id=call.id,
        name="work",
        work=present(**work_fields(call)._asdict()),
        bundle=f"{call.tenant}/{BUNDLE}",
        called=ToolCalled(**named, parent_id=lease.id).model_dump_json(),
        approval={"event": approval.model_dump_json(), "seconds": 600} if ask else None,
    )
    return lease._run("submit_child", call.model_dump_json(), child=entry) and call.id


def decision(call_id, approved=True, reason=None):
    return ApprovalDecided(
        call_id=call_id, name="work", arguments={}, approved=approved, by="me", reason=reason
    )


def commit_answer(lease, text="Done."):
    finished = Finished(result=JobResult(finish_reason=FinishReason.STOP, text=text))
    lease.read()
    lease.begin_request(99)
    recorded = lease.commit([StepFinished(step=99, text=text), finished], [b'{"answer":true}'])
    lease.release()
    return recorded
