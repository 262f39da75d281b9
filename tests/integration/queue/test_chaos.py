"""Jobs, direct calls and sessions, while every kind of process is killed, frozen or restarted.

One job in three has code that calls tools, a caller's tool and a sub-agent.

The full run: TOOLCELL_TEST_CHAOS_CALLS=100000 scripts/test -m slow -s tests/integration/queue/test_chaos.py
"""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from tests.support.effects import Effects
from tests.support.engine import PrivateEngine
from tests.support.replication import SentinelGroup
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, ToolContext, UsageError, caller_tool, code_tools
from toolcell_proto.jobs import job_id_of
from toolcell_runtime.ledger.script import key
from toolcell_workers.engine.connection import DEBIAN_BASE, OFFICIAL_BASE
from toolcell_workers.engine.options import WORKER_LABEL

LONG_RUN_CALLS = int(os.environ.get("TOOLCELL_TEST_CHAOS_CALLS", 5000))
LARGE_BYTES = 100_000
LEASE_SECONDS = 3
RETENTION_SECONDS = 2
DIRECT_RECORDS = [key(kind, "*") for kind in ("key", "void")]
SCRIPT = ScriptedModel(
    [("destroy", {"seconds": 0.3}), ("echo", {"text": "{{prompt}}", "seconds": 0.05}), ("post", {})],
    [("destroy", {}), ("put", {})],
    "Done with {{prompt}}.",
    delay=0.05,
)
# A cell that ran again would give its calls new ids, so one effect is named after the job.
CELL = 'mark("nested {{prompt}}".rstrip("."), 0.1); destroy(0.1)'
DELEGATING_SCRIPT = ScriptedModel(
    [("run_python", {"code": CELL}), ("book", {}), ("helper", {"prompt": "{{prompt}}"})],
    "Done with {{prompt}}.",
    delay=0.05,
)
HELPER_SCRIPT = ScriptedModel([("destroy", {"seconds": 0.2}), ("book", {})], "Helped.", delay=0.05)
CALLS_PER_JOB = 5  # By its models. Those of its code are extra.
COUNT = """
import contextlib, os, socket
count = globals().get("count", 0) + 1
for path in ("/tmp/count", "count"):
    with open(path, "a") as file:
        file.write(".")
with contextlib.suppress(OSError), socket.create_connection(("localhost", {port})) as server:
    server.sendall(b"{label}\\n")
    server.recv(1)
print(count, os.path.getsize("/tmp/count"), os.path.getsize("count"))
"""


class Callers:
    """Programs that make direct calls, of which Redis keeps nothing after RETENTION_SECONDS.

    Each also takes a job's call of a caller's tool, and never answers it.
    """

    def __init__(self, stack, effects, folder):
        self.stack, self.effects, self.folder, self.started = stack, effects, folder, []
        self.client, self.jobs = stack.client(), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for caller in self.started:
            caller.kill()
            caller.wait()

    def start(self):
        """Returns once a call of the new program has had its effect, and has no result yet."""
        name = f"caller-{len(self.started)}"
        env = {
            "TOOLCELL_REDIS_URL": f"{self.stack.redis.url}&socket_timeout=2",
            "TOOLCELL_RETENTION_SECONDS": str(RETENTION_SECONDS),
        }
        holder = Agent(ScriptedModel(("hold", {}), "{{result.error.kind}}"), tools=[caller_tool(name="hold")])
        self.jobs.append(job := self.client.submit(holder, "Hold."))
        arguments = (self.folder / "effects.py", str(self.effects.port), name, job.id)
        with (self.folder / f"{name}.out").open("wb") as output:
            command = [sys.executable, Path(__file__).with_name("caller.py"), *arguments]
            self.started.append(
                subprocess.Popen(command, env=os.environ | self.stack.env | env, stdout=output)
            )
        eventually(
            lambda: any(label.startswith(f"{name} False") for label in self.effects.counts.copy()), 120
        )
        eventually(lambda: self.effects.counts[f"held {job.id}"], 120)
        self.client.job(job.id, tools=[caller_tool(partial(self._hold_again, job.id), name="hold")])
        return self.started[-1]

    def _hold_again(self, job_id: str) -> None:
        self.effects.counts[f"held {job_id}"] += 1

    def check_held_calls(self, by_hand):
        """This process has the function too, and must not run it. A dead caller's claim lasts a minute."""
        for job in self.jobs:
            for request in job.requests if by_hand else ():
                with suppress(UsageError):  # It has just lapsed.
                    job.answer(request.call_id, error="Its caller died.")
            assert job.result(600).text in ("outcome_unknown", "failed" if by_hand else None)
            assert self.effects.counts[f"held {job.id}"] == 1

    def outcomes(self):
        lines = [line for path in self.folder.glob("caller-*.out") for line in path.read_text().splitlines()]
        return dict(map(json.loads, lines))


class DirectCalls:
    """Most are harmless and mapped. One in twenty has an effect, and one in a hundred is large."""

    def __init__(self, tools, effects):
        self.tools, self.effects, self.count = tools, effects, 0
        self.outcomes, self._batches, self._threads = Counter(), [], ThreadPoolExecutor(4)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._threads.shutdown(wait=False, cancel_futures=True)

    def start_up_to(self, count):
        numbers, self.count = range(self.count, count), count
        self._batches.append(self._threads.submit(self._mark, [n for n in numbers if n % 20 == 0]))
        self._batches.append(self._threads.submit(self._echo, [n for n in numbers if n % 20]))

    def wait(self, unfinished_batches=0):
        while len(self._batches) > unfinished_batches:
            self.outcomes += self._batches.pop(0).result(600)

    def _echo(self, numbers):
        def text(number):
            return os.urandom(LARGE_BYTES // 2).hex() if number % 100 == 1 else str(number)

        sent, expected = itertools.tee(map(text, numbers))
        outcomes = Counter()
        for result, own in zip(
            self.tools.map("echo", ({"text": each} for each in sent)), expected, strict=True
        ):
            assert result.error or result.output == own
            outcomes[kind_of(result)] += 1
        return outcomes

    def _mark(self, numbers):
        labels, outcomes = [f"direct {number}" for number in numbers], Counter()
        calls = ({"label": label, "seconds": 0} for label in labels)
        for result, label in zip(self.tools.map("mark", calls, approved=True), labels, strict=True):
            check_effects(label, result.error, self.effects.counts[label])
            outcomes[kind_of(result)] += 1
        return outcomes


class Counting(threading.Thread):
    """Sessions that count in a variable, in /tmp and in the workspace, with pauses to be saved in."""

    def __init__(self, client, effects):
        super().__init__(daemon=True)
        self.effects, self.stop, self.failure = effects, threading.Event(), None
        self.sessions = [client.session(allow=[f"network:localhost:{effects.port}"]) for _ in range(2)]
        self.results = [[] for _ in self.sessions]
        self.start()

    def run(self):
        try:
            for turn in itertools.count():
                for number, session in enumerate(self.sessions):
                    label = f"cell {number} {turn}"
                    result = session.run_python(COUNT.format(label=label, port=self.effects.port))
                    self.results[number].append((label, result))
                if self.stop.wait(turn % 3 * 0.5):
                    return
        except BaseException as error:
            self.failure = error

    def check(self):
        self.stop.set()
        self.join()
        assert self.failure is None
        for results in self.results:
            counts, doubts, was_told = (0, 0, 0), 0, False
            for label, result in results:
                assert self.effects.counts[label] <= 1, label
                was_told |= result.lost is not None
                if not result.ok:
                    doubts += result.error.may_have_run
                    continue
                earlier, counts = counts, tuple(map(int, result.output["stdout"].split()))
                steps = [now - before for before, now in zip(earlier, counts, strict=True)]
                # The workspace is never lost. A call whose outcome is unknown may have counted.
                for step in steps[2:] if was_told else steps:
                    assert 1 <= step <= 1 + doubts, (label, earlier, counts)
                doubts, was_told = 0, False
            print(counts, "counted;", sum(result.lost is not None for _, result in results), "losses")
            assert counts[2] > 3


class Faults:
    def __init__(self, stack, engine, callers, seed):
        self.stack, self.engine, self.callers, self.random = stack, engine, callers, random.Random(seed)

    def each(self, rounds):
        redis = self.stack.redis
        faults = [self.kill_worker, self.kill_orchestrator, self.freeze_worker, self.stall_and_kill_caller]
        faults += [redis.kill_primary]
        if rounds > 1:
            faults += [redis.freeze_primary, redis.fail_over_as_planned, redis.restart_primary]
        faults = (
            faults * rounds + [self.restart_engine] * min(rounds, 2) + [redis.lose_replica] * (rounds // 2)
        )
        self.random.shuffle(faults)
        return faults

    def busiest(self, roles):
        return max(roles, key=lambda role: self.stack.redis.connection.hlen(key("held", role.id)))

    def start_worker(self):
        return self.stack.start_role("worker", "--concurrency", 2, wait=False)

    def kill_worker(self):
        self.busiest(self.stack.workers).kill()
        self.start_worker().wait_until_ready()

    def kill_orchestrator(self):
        self.busiest(self.stack.orchestrators).kill()
        self.stack.start_role("orchestrator")

    def freeze_worker(self):
        worker = self.busiest(self.stack.workers)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 1)
        worker.send_signal(signal.SIGCONT)

    def stall_and_kill_caller(self):
        caller = self.callers.start()
        caller.send_signal(signal.SIGSTOP)
        time.sleep(RETENTION_SECONDS + 1)
        eventually(lambda: not any(map(self.stack.redis.connection.keys, DIRECT_RECORDS)), 120)
        before = len(self.callers.outcomes())
        caller.send_signal(signal.SIGCONT)
        eventually(lambda: len(self.callers.outcomes()) > before + 2, 120)
        caller.kill()

    def restart_engine(self):
        self.engine.stop()
        self.engine.start()


@pytest.fixture
def own_engine(engine):
    with PrivateEngine() as private:
        private.copy_image(base_image(engine))
        yield private


def base_image(engine):
    return [*engine.images.list(DEBIAN_BASE), *engine.images.list(OFFICIAL_BASE)][0]


@pytest.mark.parametrize(
    ("calls", "job_count", "rounds"),
    [
        pytest.param(420, 24, 1, id="short"),
        pytest.param(
            LONG_RUN_CALLS,
            max(LONG_RUN_CALLS // 100, 100),
            2 + LONG_RUN_CALLS // 50_000,
            id="long",
            marks=[pytest.mark.slow, pytest.mark.timeout(1200 + LONG_RUN_CALLS // 40)],
        ),
    ],
)
def test_no_job_is_lost_no_effect_repeats_and_no_container_is_left(
    own_engine, start_stack, tmp_path, calls, job_count, rounds
):
    started = time.monotonic()
    with Effects() as effects, ExitStack() as cleanup:
        env = {**effects.env, "DOCKER_HOST": own_engine.host, "TOOLCELL_LEASE_SECONDS": str(LEASE_SECONDS)}
        stack = start_stack(env=env, workers=0, orchestrators=2, redis=SentinelGroup(tmp_path))
        callers = cleanup.enter_context(Callers(stack, effects, tmp_path))
        faults = Faults(stack, own_engine, callers, seed=calls)
        for worker in [faults.start_worker() for _ in range(3)]:
            worker.wait_until_ready()
        client, rival = stack.client(), stack.client()
        tools = effects.load_tools(client, tmp_path)
        plain = Agent(SCRIPT, tools=[tools], approval={"*": "allow"})
        agents = [delegating_agent(client.load(code_tools(calls=[tools])), tools, effects), plain, plain]
        if rounds > 1:  # Some cells run in a session, whose image takes long to build.
            kept = client.load(code_tools(calls=[tools]).as_session())  # Now, or a fault could fail its load.
            agents = [*agents * 3, delegating_agent(kept, tools, effects), plain, plain]
        direct = cleanup.enter_context(DirectCalls(tools, effects))

        counting = Counting(client, effects) if rounds > 1 else None  # Its image takes long to build.

        jobs, schedule = [], faults.each(rounds)
        for number, fault in enumerate(schedule, start=1):
            direct.wait(unfinished_batches=2)
            if fault.__self__ is stack.redis:
                stack.redis.wait_until_ready()
            before = job_effects(effects)
            direct.start_up_to((calls - CALLS_PER_JOB * job_count) * number // len(schedule))
            for n in range(len(jobs), job_count * number // len(schedule)):
                jobs.append(client.submit(agent := agents[n % len(agents)], prompt(n)))
                rival.job(jobs[-1].id, agent=agent)  # Two clients race for each call of a caller's tool.
            # So that it strikes work under way.
            eventually(lambda before=before: job_effects(effects) > before + 2, 120)
            print(f"{time.monotonic() - started:.0f} s, {direct.count} direct calls: {fault.__name__}")
            fault()
        direct.wait()
        answers = [job.result(600).text for job in jobs]
        callers.check_held_calls(by_hand=rounds == 1)
        if counting:
            counting.check()

    assert answers == [f"Done with {prompt(number)}." for number in range(job_count)]
    outcomes, successes, marks, reruns, known = Counter(), Counter(), Counter(), 0, set()
    for job in jobs:
        for call, result in calls_with_results(client, job):
            known.add(call.call_id)
            outcomes[kind_of(result)] += not call.parent_id
            is_own = job_id_of(call.call_id) == job.id
            successes["nested" if call.parent_id else call.name if is_own else "in a sub-agent"] += result.ok
            reruns += result.attempts > 1
            if call.name in ("destroy", "post", "book"):
                check_effects(call.call_id, result.error, effects.counts[call.call_id])
            if call.name == "mark" and (result.ok or result.error.may_have_run):  # Or its cell may run again.
                marks[call.arguments["label"]] += 1
                check_effects(call.call_id, result.error, effects.counts[call.arguments["label"]])
    assert {label for label in effects.counts if "." in label} <= known, "An effect has no recorded call."
    print(f"In jobs: {dict(outcomes)}, and {reruns} ran again. Direct: {dict(direct.outcomes)}")
    print(f"Of those, and of calls from code, these succeeded: {dict(successes)}")
    assert all(successes[kind] for kind in ("nested", "book", "helper", "in a sub-agent"))
    assert set(marks.values()) == {1}
    assert {label for label in effects.counts if label.startswith("nested")} <= marks.keys()
    assert outcomes.total() + direct.outcomes.total() == calls
    assert direct.outcomes["ok"] > 0.7 * direct.outcomes.total()
    assert outcomes["ok"] > 0.7 * outcomes.total()
    assert reruns or outcomes["ok"] < outcomes.total(), "No fault struck a call."

    of_callers = callers.outcomes()
    assert {count for label, count in effects.counts.items() if label.startswith(("caller", "direct"))} == {1}
    for label, error in of_callers.items():
        assert effects.counts[label] in ((1,) if not error else (0, 1) if error["may_have_run"] else (0,))
    assert any(error and "expired" in error["message"] for error in of_callers.values()), (
        "No stall struck a call."
    )

    for worker in stack.workers:
        worker.kill()
    reaper = stack.start_role("worker")  # It removes what a worker created and died before starting.
    containers = partial(own_engine.client.api.containers, all=True)
    eventually(lambda: all(each["Labels"][WORKER_LABEL] == reaper.id for each in containers()), 120)
    stack.close()
    eventually(lambda: not containers())


def delegating_agent(code, tools, effects):
    @caller_tool
    def book(ctx: ToolContext) -> str:
        with effects.lock:
            effects.counts[ctx.call_id] += 1
        time.sleep(0.3)
        return "Booked."

    helper = Agent(HELPER_SCRIPT, name="helper", tools=[tools, book], approval={"*": "allow"})
    return Agent(DELEGATING_SCRIPT, tools=[code, book, helper.as_tool()], approval={"*": "allow"})


def calls_with_results(client, job):
    """Those of its sub-agents too. Each call must have exactly one result, and start at most one agent."""
    # A job also has copies of its sub-agents' requests.
    own = [event for event in job.history() if job_id_of(getattr(event, "call_id", "")) == job.id]
    calls, results, children = (
        sorted((event for event in own if event.type == kind), key=lambda event: event.call_id)
        for kind in ("tool_call", "tool_result", "agent_started")
    )
    assert [each.call_id for each in results] == sorted({each.call_id for each in calls})
    assert [each.call_id for each in children] == [each.call_id for each in calls if each.name == "helper"]
    yield from zip(calls, (each.result for each in results), strict=True)
    for child in children:
        yield from calls_with_results(client, client.job(child.job_id))


def prompt(number):
    return f"job {number}" + "." * LARGE_BYTES * (number % 10 == 9)


def kind_of(result):
    return str(result.error.kind) if result.error else "ok"


def job_effects(effects):
    others = ("cell", "direct")
    return sum(count for label, count in effects.counts.copy().items() if not label.startswith(others))


def check_effects(label, error, count):
    assert count in ((1,) if not error else (0, 1) if error.may_have_run else (0,)), (label, error)
