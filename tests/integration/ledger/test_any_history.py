"""Whatever roles, people and the clock do, in any order, the ledger keeps promises 5 and 6."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.ledger import (
    BUNDLE,
    HandLedger,
    commit_answer,
    commit_calls,
    commit_outside,
    decision,
    make_call,
    nest_call,
)
from toolcell.loop.turn import Turn
from toolcell_proto.calls import CallError, CallResult, ErrorKind
from toolcell_proto.jobs import job_id_of
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.retrying import retry_job
from toolcell_runtime.ledger.script import batch, key, operation
from toolcell_runtime.ledger.states import JOB_MOVES, WORK_MOVES
from toolcell_runtime.settings import Ceiling

ENOUGH_FOR_EVERY_MOVE = 60

choices = st.integers(0, 20)


def pick(items, choice):
    return items[choice % len(items)]


class Histories(RuleBasedStateMachine):
    def __init__(self, server):
        super().__init__()
        self.ledger = HandLedger(server, max_lost_workers=3)
        self.client = self.ledger.client()
        self.roles = [self.ledger.worker(2), self.ledger.worker(1), self.ledger.orchestrator(2)]
        self.jobs, self.direct, self.agents, self.requests = [], [], [], []
        self.client.create_workspace("files", "start")
        self.access, self.written = (
            {},
            ["start"],
        )  # A manifest here is the ids of all that have written to it.
        self.steps, self.calls = [], []  # Leases, kept after they are lost, as a frozen role would keep them.
        self.effects, self.accepted, self.step_numbers = Counter(), Counter(), Counter()

    def receive(self):
        for role in self.roles:
            (self.steps if "steps" in role.status.queues else self.calls).extend(role.take())

    @rule()
    def submit_job(self):
        self.jobs.append(self.ledger.submit_job())

    @rule(tool=st.sampled_from("ab"))
    def submit_call(self, tool):
        self.direct.append(self.ledger.submit_call(tool=tool))

    @rule(tools=st.text("ab", min_size=2, max_size=3))
    def submit_calls_in_one_batch(self, tools):
        self.client.store_bundle(BUNDLE, b"code")
        offers = [(make_call(self.ledger.new_id(), tool=tool), None) for tool in tools]
        self.direct += self.client.offer_work(offers).ids
        assert self.direct[-len(tools) :] == [call.id for call, _ in offers]

    @rule(access=st.sampled_from([True, True, "read"]))
    def use_the_workspace(self, access):
        self.direct.append(self.ledger.submit_call(workspace_id="files", filesystem=access))
        self.access[self.direct[-1]] = access

    @rule()
    def call_in_a_session(self):
        self.direct.append(self.ledger.submit_call(session_id="kept"))

    @precondition(lambda self: self.calls)
    @rule(choice=choices, ask=st.booleans())
    def call_from_a_call(self, choice, ask):
        parent = pick(self.calls, choice)
        if (id := nest_call(parent, ask=ask and bool(parent.job_id))) and not parent.job_id:
            self.direct.append(id)

    @precondition(lambda self: self.direct)
    @rule(choice=choices)
    def cancel_a_call(self, choice):
        self.client.cancel_work(pick(self.direct, choice))

    @precondition(lambda self: self.direct and self.jobs)
    @rule(choice=choices)
    def submit_again(self, choice):
        self.ledger.submit_call(id=pick(self.direct, choice))
        self.ledger.submit_job(id=pick(self.jobs, choice))

    @precondition(lambda self: self.steps)
    @rule(choice=choices, calls=st.integers(0, 3), ask=st.booleans(), keep=st.booleans())
    def take_a_step(self, choice, calls, ask, keep):
        lease = pick(self.steps, choice)
        self.step(lease, calls, ask)
        if not keep:
            self.steps.remove(lease)

    @precondition(lambda self: self.steps)
    @rule(choice=choices, kinds=st.lists(st.sampled_from(["caller", "agent"]), min_size=1, max_size=2))
    def delegate(self, choice, kinds):
        self.step(self.steps.pop(choice % len(self.steps)), outside=kinds)

    @precondition(lambda self: self.requests)
    @rule(choice=choices, answers=st.booleans())
    def run_a_callers_function(self, choice, answers):
        id = pick(self.requests, choice)
        self.effects[id] += self.client.claim_work(id)
        self.accepted[id] += answers and self.client.answer_work(id, CallResult())

    @precondition(lambda self: self.requests)
    @rule(choice=choices)
    def lose_a_caller(self, choice):
        self.ledger.make_due("wanted", pick(self.requests, choice))
        self.roles[0].beat()

    def step(self, lease, calls=0, ask=False, outside=()):
        if not (record := lease.read()):
            return
        called = [event.call_id for event in Turn.of(record.turn).calls]
        answered = [event.call_id for event in record.turn if event.type == "tool_result"]
        if record.finished:
            lease.release()
        elif unanswered := [id for id in called if id not in answered]:
            lease.commit(calls=[make_call(id, job_id=lease.id) for id in unanswered])
        elif outside:
            self.step_numbers[lease.id] += 1
            for call in commit_outside(lease, self.step_numbers[lease.id], *outside) or ():
                self.agents.append(call.job.id) if call.job else self.requests.append(call.id)
        elif calls:
            self.step_numbers[lease.id] += 1
            commit_calls(lease, self.step_numbers[lease.id], calls, ask=ask)
        else:
            commit_answer(lease)

    @precondition(lambda self: self.steps)
    @rule(choice=choices)
    def meet_a_rate_limit(self, choice):
        pick(self.steps, choice).begin_request(1, requests_per_minute=1)

    @precondition(lambda self: self.steps)
    @rule(choice=choices, asked=st.booleans())
    def crash_in_a_step(self, choice, asked):
        lease = pick(self.steps, choice)
        if asked:
            lease.begin_request(1)
        lease.give_back(max_lost=1)

    @precondition(lambda self: self.calls)
    @rule(choice=choices)
    def begin_an_effect(self, choice):
        lease = pick(self.calls, choice)
        if not hasattr(lease, "began") and lease.begin_effect(once=True):
            lease.began = True
            self.effects[lease.id] += 1

    @precondition(lambda self: self.calls)
    @rule(choice=choices, keep=st.booleans())
    def finish_a_call(self, choice, keep):
        lease = pick(self.calls, choice)
        self.finish(lease)
        if not keep:
            self.calls.remove(lease)

    @precondition(lambda self: len(self.calls) > 1)
    @rule(backwards=st.booleans())
    def finish_calls_in_one_batch(self, backwards):
        leases = [lease for lease in self.calls[-4:] if lease.id not in self.access][
            :: -1 if backwards else 1
        ]
        if len(leases) > 1:
            finishes = [operation("finish", "{}", id=lease.id, token=lease.token) for lease in leases]
            for lease, reply in zip(leases, self.ledger.connection.execute(batch(finishes)), strict=True):
                self.accepted[lease.id] += reply or 0

    def finish(self, lease):
        writes = self.access.get(lease.id) is True
        accepted = lease.finish(CallResult(), manifest=f"{lease.manifest} {lease.id}" if writes else None)
        self.accepted[lease.id] += accepted
        if accepted and lease.id in self.access:
            assert lease.manifest.split() == ["start", *(id for id in self.written[1:] if id < lease.id)]
            self.written += [lease.id] * writes

    @precondition(lambda self: self.calls)
    @rule(choice=choices)
    def retry_a_safe_call(self, choice):
        if not hasattr(lease := pick(self.calls, choice), "began"):
            lease.retry(CallError(kind=ErrorKind.TIMEOUT, message="Slow."), 1000, [])

    @precondition(lambda self: self.jobs)
    @rule(choice=choices)
    def cancel(self, choice):
        self.client.cancel_job(pick(self.jobs + self.agents, choice))

    @precondition(lambda self: self.jobs)
    @rule(choice=choices)
    def approve_one(self, choice):
        self.approve(self.client.read_job(pick(self.jobs, choice)).pending[:1])

    @precondition(lambda self: self.jobs)
    @rule(choice=choices)
    def deny_one(self, choice):
        for request in self.client.read_job(pick(self.jobs, choice)).pending[:1]:
            self.client.decide(decision(request.call_id, approved=False))

    @precondition(lambda self: self.jobs)
    @rule(choice=choices)
    def retry(self, choice):
        run_now(retry_job(LedgerClient(self.ledger.connection, "default"), pick(self.jobs, choice)))

    def approve(self, requests):
        for request in requests:
            self.client.decide(decision(request.call_id))

    @rule(choice=choices, graceful=st.booleans())
    def lose_a_role_and_see_it_return(self, choice, graceful):
        role = pick(self.roles, choice)
        if graceful:
            role.membership.leave(role.id)
        else:
            self.ledger.make_due("roles", role.id)
            pick(self.roles, choice + 1).beat()
        role.beat()

    @rule(choice=choices)
    def let_time_pass_with_one_role_renewing(self, choice):
        self.ledger.make_due("leases")
        self.ledger.make_due("delayed")
        pick(self.roles, choice).beat()

    @invariant()
    def nothing_happens_twice(self):
        self.receive()
        assert max(self.effects.values(), default=0) <= 1
        assert max(self.accepted.values(), default=0) <= 1

    @precondition(lambda self: self.agents)
    @rule()
    def a_job_waits_while_it_or_a_job_beneath_it_has_a_request(self):
        states = {id: self.client.read_job(id) for id in self.jobs + self.agents}
        opened = {
            id: {each.call_id for each in state.pending + state.requests} for id, state in states.items()
        }
        for id, state in states.items():
            assert (state.summary.status == "waiting") == bool(opened[id])
            assert all(call_id in opened[job_id_of(call_id)] for call_id in opened[id])
            if parent := state.summary.parent_id:
                assert opened[id] <= opened[parent]
                assert state.summary.finished or not states[parent].summary.finished

    @invariant()
    def no_slot_is_idle_while_work_waits(self):
        status = self.client.status()
        waiting = {queue.name for queue in status.queues if queue.depth}
        # A session's call waits in the queue that is named after its worker, and for no other.
        queues = {name.decode().removeprefix("/") for name in self.ledger.redis.smembers(key("queues"))}
        for role in status.roles:
            assert role.busy <= role.slots + 1
            # Work that has been lost twice waits until no other such work runs there.
            holds_suspect = b" suspect" in b"".join(self.ledger.redis.hvals(key("held", role.id)))
            assert (
                role.busy >= role.slots
                or holds_suspect
                or not queues & {role.id, *waiting & set(role.queues)}
            )

    def teardown(self):
        try:
            self.finish_everything()
            for job in self.jobs + self.agents:
                events = self.ledger.events(job)
                events = [event for event in events if job_id_of(getattr(event, "call_id", job)) == job]
                assert [event.type for event in events].index("finish") == len(events) - 1
                called = [event.call_id for event in events if event.type == "tool_call"]
                assert sorted(event.call_id for event in events if event.type == "tool_result") == sorted(
                    called
                )
            assert sum(self.client.count_jobs(None).values()) == len(self.jobs)
            assert all(self.ledger.redis.llen(key("result", id)) == 1 for id in self.direct)
            assert self.client.workspace_head("files").split() == self.written
            assert self.roles[0].membership.workspace_heads() == {" ".join(self.written)}
            timetables = ("leases", "delayed", "wanted")
            for pattern in (
                "work:*",
                "lane*",
                "line:*",
                "children:*",
                "tenants:*",
                "held:*",
                "stack_id*",
                "pins",
                *timetables,
            ):
                assert self.ledger.redis.keys(key(pattern)) == []
            self.ledger.redis.delete("none", *self.ledger.redis.keys(key("result", "*")))
            for _ in range(len(self.agents) + 1):  # Sub-agents expire after their parents.
                self.ledger.make_due("expires")
                self.roles[0].beat()
            assert self.ledger.redis.keys(key("job*")) == []
            assert set(self.ledger.redis.hvals(key("usage", "default"))) <= {b"0"}
        finally:
            self.ledger.close()

    def finish_everything(self):
        for _ in range(100):
            self.ledger.make_due("delayed")
            self.ledger.redis.delete(key("reserved", "scripted:script"))
            self.roles[0].beat()
            for job in self.jobs:
                self.approve(self.client.read_job(job).pending)
            for id in self.requests:
                self.accepted[id] += self.client.answer_work(id, CallResult())
            self.receive()
            if not (self.steps or self.calls):
                return
            while self.steps:
                self.step(self.steps.pop())
            while self.calls:
                self.finish(self.calls.pop())


def read_moves(monitor):
    """The moves that the Lua has made, by kind of record, from the commands that Redis has run."""
    moves, states = {"work": defaultdict(set), "job": defaultdict(set)}, {}
    for command in monitor.listen():
        verb, name, field, value, *_ = [*command["command"].split(" ", 4), "", "", ""]
        kind = name.split(":")[1] if name.count(":") == 2 else None
        if verb == "ECHO":
            break
        if verb == "FLUSHALL":
            states.clear()
        if kind in moves and (verb == "UNLINK" or (verb == "HSET" and field in ("state", "status"))):
            before, states[name] = states.get(name), value or None
            if before != states[name]:
                moves[kind][before].add(states[name])
    return moves


def make_the_rare_moves(server):
    """Those that random histories seldom reach."""
    history = Histories(server)
    ledger, orchestrator = history.ledger, history.roles[2]
    orchestrator.beat(slots=9)
    jobs = history.jobs = [ledger.submit_job() for _ in range(5)]
    asking, *limited = orchestrator.take()
    commit_calls(asking, 1, 1, ask=True)
    for lease in limited:
        lease.begin_request(1, requests_per_minute=60)
    history.client.cancel_job(jobs[-1])
    orchestrator.beat()
    for job in jobs:
        history.client.cancel_job(job)
    history.retry(0)
    history.client.cancel_job(jobs[0])
    assert history.client.finish_upload("upload", history.client.begin_upload("upload", "files"))
    history.roles[0].membership = ledger.worker(0, ceiling=Ceiling(calls=1)).membership
    history.jobs.append(ledger.submit_job())
    while steps := orchestrator.take():
        for lease in steps:
            if lease.id == history.jobs[-1]:
                commit_calls(lease, 1, 2)
            else:
                lease.release()
    history.use_the_workspace(access=True)
    history.teardown()

    history = Histories(server)
    history.submit_job()
    commit_calls(history.roles[2].take()[0], 1, 1)
    history.receive()
    [cell] = history.calls
    for options in ({}, {"workspace_id": history.jobs[0], "filesystem": "read"}):
        history.client.decide(decision(nest_call(cell, ask=True, **options)))
    nest_call(cell, ask=True)
    history.ledger.redis.delete(key("work", cell.id))
    history.ledger.make_due("leases")
    history.roles[1].beat()
    history.roles[1].beat(damaged=True)
    history.submit_job()
    for lease in history.roles[2].take():
        lease.begin_request(1)
        lease.give_back(max_lost=1)
    history.retry(1)
    history.teardown()


@pytest.mark.parametrize("examples", [12, pytest.param(ENOUGH_FOR_EVERY_MOVE, marks=pytest.mark.slow)])
def test_no_job_is_lost_no_effect_repeats_and_states_move_only_as_the_table_says(redis_server, examples):
    with redis_server.connection.monitor() as monitor, ThreadPoolExecutor() as threads:
        moves = threads.submit(read_moves, monitor)
        try:
            run_state_machine_as_test(
                lambda: Histories(redis_server),
                settings=settings(max_examples=examples, stateful_step_count=80),
            )
            make_the_rare_moves(redis_server)
        finally:
            redis_server.connection.echo("That is all.")

    seen, tables = moves.result(), {"work": WORK_MOVES, "job": JOB_MOVES}
    for kind, table in tables.items():
        assert seen[kind] and all(after <= table[before] for before, after in seen[kind].items())
    assert seen == tables or examples < ENOUGH_FOR_EVERY_MOVE
