"""Redis holds references: what is large lives once in the store, and goes with its job or call."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from tests.support.ledger import HandLedger, commit_answer, commit_calls
from tests.support.stack import eventually
from toolcell import UnavailableError
from toolcell_proto.calls import CallResult
from toolcell_proto.events import Finished, StepFinished, Text
from toolcell_proto.jobs import FinishReason, JobResult
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.script import key
from toolcell_runtime.ledger.values import INLINE_BYTES, Account

LARGE = 'é"\x1f' * 50_000


@pytest.fixture
def ledger(redis_server, tmp_path):
    with closing(HandLedger(redis_server, store=str(tmp_path / "store"))) as ledger:
        ledger.folder = tmp_path / "store/values-default"
        yield ledger


def stored_files(ledger):
    return [path for path in ledger.folder.iterdir() if path.name != "identity"]


def bytes_in_redis(ledger):
    return sum(ledger.redis.memory_usage(name, samples=0) or 0 for name in ledger.redis.scan_iter())


def expire_everything(ledger, role):
    for name in ledger.redis.keys(key("result", "*")):
        ledger.redis.delete(name)
    while ledger.redis.exists(key("expires")):
        ledger.make_due("expires")
        role.beat()
    run_now(role.values.delete_discarded())


def answer(lease, *messages):
    finished = Finished(result=JobResult(finish_reason=FinishReason.STOP))
    lease.begin_request(1)
    lease.commit([StepFinished(step=1), finished], [to_json(message) for message in messages])
    lease.release()


def test_any_record_comes_back_as_it_was(ledger):
    values = ledger.worker().values
    parts = st.builds(lambda text, count: text * count, st.text(max_size=4), st.integers(0, 9000))

    @settings(max_examples=40, deadline=None)
    @given(st.lists(parts, max_size=6), st.lists(parts, max_size=2))
    def check(own, shared):
        record = to_json({"own": own, "shared": shared * 2})
        packed = run_now(values.pack(Account("job", "default"), record, shared))
        assert len(packed) <= INLINE_BYTES
        assert run_now(values.unpack([packed, b"{}"])) == [record, b"{}"]

    check()


def test_a_calls_arguments_go_when_it_ends_and_its_result_when_that_is_forgotten(ledger):
    worker, client = ledger.worker(), ledger.client()
    id = ledger.submit_call(arguments=LARGE)
    [lease] = worker.take()
    assert len(lease.payload()) < 2000
    assert (lease.large_arguments, bytes_in_redis(ledger) < 20_000) == (LARGE.encode(), True)

    lease.finish(CallResult(output=LARGE))
    run_now(worker.values.delete_discarded())
    assert (len(stored_files(ledger)), bytes_in_redis(ledger) < 20_000) == (1, True)
    assert CallResult.model_validate_json(client.wait_for_result(id, 1)).output == LARGE

    client.forget_results(id)
    run_now(worker.values.delete_discarded())
    assert stored_files(ledger) == []


def test_a_prompt_and_a_context_are_stored_once_however_many_records_hold_them(ledger):
    orchestrator, worker, context = (
        ledger.orchestrator(),
        ledger.worker(slots=50),
        {"rows": list(range(30_000))},
    )
    job = ledger.submit_job(prompt=LARGE, context=context)
    [step] = orchestrator.take()
    assert step.read().spec.prompt == LARGE
    commit_calls(step, 1, 50, context=context)
    assert [call.context for call in worker.finish_all()] == [context] * 50
    [step] = orchestrator.take()
    step.read()
    step.commit([StepFinished(step=2)], [to_json({"content": LARGE})])

    assert sorted(path.read_bytes() for path in stored_files(ledger)) == [to_json(LARGE), to_json(context)]
    assert ledger.events(job)[0].prompt == LARGE


def test_a_finished_job_moves_to_the_store_and_a_watcher_misses_nothing(ledger):
    orchestrator, client = ledger.orchestrator(), ledger.client()
    job = ledger.submit_job()
    [step] = orchestrator.take()
    step.emit(*(Text(step=1, text=f"{number:0500}") for number in range(300)))
    seen, spec = ledger.events(job), client.read_spec(job)
    assert len(step.read().turn) == 301 > len(seen)
    commit_answer(step, LARGE)

    assert bytes_in_redis(ledger) < 20_000
    seen += client.read_events(job, seen[-1].id)
    assert [int(event.text) for event in seen if event.type == "text"] == list(range(300))
    assert (seen, client.read_events(job, seen[-1].id)) == (ledger.events(job), [])
    result = client.read_result(job)
    assert (result.text, result.messages, client.read_spec(job)) == (LARGE, ({"answer": True},), spec)

    expire_everything(ledger, orchestrator)
    assert (stored_files(ledger), set(ledger.redis.hvals(key("usage", "default")))) == ([], {b"0"})


def test_a_conversation_holds_each_turn_once_and_outlives_its_first_jobs(ledger):
    orchestrator, client, jobs = ledger.orchestrator(), ledger.client(), [None]
    for turn in range(150):
        jobs.append(ledger.submit_job(after=jobs[-1]))
        answer(orchestrator.take()[0], *({"turn": turn, "text": "x" * size} for size in (10, 100 * turn)))
    branch = ledger.submit_job(after=jobs[2])
    answer(orchestrator.take()[0], *({"turn": "branch"} for _ in range(200)))
    held = bytes_in_redis(ledger) + sum(path.stat().st_size for path in stored_files(ledger))
    assert held < 3 * sum(100 * turn for turn in range(150))

    ledger.make_due("expires", *(f"job {job}" for job in jobs[1:-1]))
    orchestrator.beat()
    again = ledger.submit_job(id=jobs[2], prompt=LARGE)  # As with the key of a job that has expired.
    answer(orchestrator.take()[0], {"turn": "anew"})

    def turns(job):
        return [message["turn"] for message in client.read_result(job).messages]

    assert turns(jobs[-1]) == sorted([*range(150)] * 2)
    assert (turns(branch), turns(again)) == ([0, 0, 1, 1, *["branch"] * 200], ["anew"])
    expire_everything(ledger, orchestrator)
    assert (stored_files(ledger), ledger.redis.keys(key("job*")), ledger.redis.keys(key("account*"))) == (
        [],
    ) * 3


def test_a_job_is_given_the_unanswered_turn_of_one_that_has_expired(ledger):
    orchestrator, client = ledger.orchestrator(), ledger.client()
    first = ledger.submit_job()
    ids = commit_calls(orchestrator.take()[0], 1, 100)
    client.cancel_job(first)
    second = ledger.submit_job(after=first)
    client.cancel_job(second)
    while steps := orchestrator.take():
        steps[0].release()
    ledger.submit_job(after=second)
    ledger.make_due("expires", f"job {first}", f"job {second}")
    orchestrator.beat()

    inherited = orchestrator.take()[0].read().inherited
    assert inherited[0].type == "step_finished"
    assert sorted(event.call_id for event in inherited if event.type == "tool_result") == sorted(ids)


def test_roles_that_share_no_store_keep_values_in_redis(ledger, tmp_path):
    worker = ledger.worker()
    ledger.orchestrator(folder=tmp_path / "another machine")
    id = ledger.submit_call(arguments=LARGE)
    [lease] = worker.take()
    assert lease.payload()
    lease.finish(CallResult(output=str(lease.large_arguments, "utf-8")))

    assert stored_files(ledger) == []
    assert CallResult.model_validate_json(ledger.client().wait_for_result(id, 1)).output == LARGE
    expire_everything(ledger, worker)
    assert ledger.redis.keys(key("value*")) == []


def test_a_client_that_cannot_reach_the_store_is_served_by_a_role(ledger, tmp_path):
    worker, client = ledger.worker(), ledger.client(folder=tmp_path / "the host")
    id = ledger.submit_call()
    worker.take()[0].finish(CallResult(output=LARGE))

    with ThreadPoolExecutor() as threads:
        reading = threads.submit(client.wait_for_result, id, 1)
        message = eventually(lambda: ledger.redis.rpop(key("inbox", worker.id)))
        run_now(worker.values.relay(message.decode().split('"')[3]))
    assert CallResult.model_validate_json(reading.result()).output == LARGE
    assert ledger.redis.keys(key("value", "*")) == []

    away = ledger.folder.rename(tmp_path / "away")
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(client.wait_for_result, id, 1)
        message = eventually(lambda: ledger.redis.rpop(key("inbox", worker.id)))
        run_now(worker.values.relay(message.decode().split('"')[3]))
        assert "when the store is back" in str(reading.exception(30))
    away.rename(ledger.folder)

    worker.membership.leave(worker.id)
    with pytest.raises(UnavailableError, match="TOOLCELL_STORE"):
        client.wait_for_result(id, 1)
    shutil.copytree(ledger.folder, tmp_path / "the host/values-default", dirs_exist_ok=True)
    assert client.wait_for_result(id, 1)


def test_what_a_client_with_no_store_has_submitted_leaves_redis_with_its_job(ledger, tmp_path):
    orchestrator = ledger.orchestrator()
    job = ledger.submit_job(prompt=LARGE, folder=tmp_path / "the host")
    assert bytes_in_redis(ledger) > len(LARGE)
    commit_answer(*orchestrator.take())

    assert (bytes_in_redis(ledger) < 20_000, ledger.client().read_spec(job).prompt) == (True, LARGE)
    expire_everything(ledger, orchestrator)
    assert (stored_files(ledger), set(ledger.redis.hvals(key("usage", "default")))) == ([], {b"0"})


@pytest.mark.parametrize(("turn", "part"), [(0, "job:{}:messages"), (1, "account:{}"), (2, "account:{}")])
def test_a_conversation_that_has_lost_a_turn_does_not_go_on_without_it(ledger, turn, part):
    orchestrator, jobs = ledger.orchestrator(), [ledger.submit_job()]
    for _ in range(2):
        commit_answer(*orchestrator.take())
        jobs.append(ledger.submit_job(after=jobs[-1]))
    ledger.redis.delete(key(part.format(jobs[turn])))

    assert orchestrator.take()[0].read() is None
    assert "missing or damaged" in ledger.events(jobs[-1])[-1].result.error


def test_a_result_is_kept_in_redis_while_the_store_takes_no_writes(ledger):
    worker, id = ledger.worker(), ledger.submit_call()
    shutil.rmtree(ledger.folder)
    ledger.folder.write_text("Not a folder.")

    assert worker.take()[0].finish(CallResult(output=LARGE))
    assert CallResult.model_validate_json(ledger.client().wait_for_result(id, 1)).output == LARGE


def test_a_job_waits_without_a_slot_while_the_store_cannot_be_read(ledger):
    orchestrator = ledger.orchestrator()
    job = ledger.submit_job(prompt=LARGE)
    away = ledger.folder.rename(ledger.folder.with_name("away"))

    assert orchestrator.take()[0].read() is None
    assert "the file store" in str(ledger.client().read_job(job).waiting)
    away.rename(ledger.folder)
    ledger.make_due("delayed")
    orchestrator.beat()
    assert orchestrator.take()[0].read().spec.prompt == LARGE


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b'"Changed."')])
def test_a_damaged_value_fails_its_own_job(ledger, harm):
    orchestrator = ledger.orchestrator()
    job, other = ledger.submit_job(prompt=LARGE), ledger.submit_job()
    harm(*stored_files(ledger))

    assert orchestrator.take()[0].read() is None
    assert "missing or damaged" in ledger.client().read_result(job).error
    while steps := orchestrator.take():
        if steps[0].read():
            commit_answer(steps[0])
    assert ledger.client().read_result(other).ok
