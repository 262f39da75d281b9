"""Where a session's calls go, in what order, and when its save may be restored."""

import pytest

from tests.support.ledger import commit_answer, commit_calls
from toolcell import NotFoundError
from toolcell_proto.calls import CallResult
from toolcell_proto.sessions import Inventory, job_session_id
from toolcell_runtime.ledger.hosting import SessionGoneError
from toolcell_runtime.ledger.lease import SessionNews
from toolcell_runtime.ledger.script import key
from toolcell_runtime.settings import Ceiling

RAN = SessionNews(has_begun=True, lost_sandbox=False, inventory=None)


def submit(ledger, tool="run_python", id="notes", filesystem=True):
    ledger.client().create_workspace(id, None)
    return ledger.submit_call(
        session_id=id, workspace_id=id, tool=tool, has_kernel=True, filesystem=filesystem
    )


def wake(lease, max_sessions=10):
    saved = lease.wake_session(Ceiling(sessions=max_sessions))
    lease.begin_effect(once=True)
    return saved


def run_one(ledger, worker, *, then_save=False, id="notes"):
    """Returns the worker's hold on the session."""
    submit(ledger, id=id)
    [lease] = worker.take()
    wake(lease)
    lease.finish(CallResult(), session=RAN)
    hosting = lease.host_session()
    if then_save:
        hosting.save("digest", hosting.read().calls, Inventory(variables=("x",)), None)
    return hosting


def wake_elsewhere(ledger, host):
    host.membership.leave(host.id)
    other = ledger.worker()
    submit(ledger)
    return wake(other.take()[0])


def test_a_sessions_calls_go_to_its_own_worker(ledger):
    host = ledger.worker()
    hosting, other = run_one(ledger, host), ledger.worker(slots=9)
    submit(ledger)

    assert other.take() == []
    assert host.take()[0].session.generation == hosting.generation


def test_cells_keep_their_order_and_commands_overlap(ledger):
    worker = ledger.worker(slots=9)
    shell, first, second = (submit(ledger, tool) for tool in ("run_shell", "run_python", "run_python"))
    later_shell, command = submit(ledger, "run_shell"), submit(ledger, "run_command")
    leases = {lease.id: lease for lease in worker.take()}
    assert list(leases) == [shell, first, command]

    leases[first].finish(CallResult())
    [lease] = worker.take()
    lease.finish(CallResult())
    assert [lease.id, *(each.id for each in worker.take())] == [second, later_shell]


def test_another_writer_waits_for_all_of_a_sessions_earlier_calls_and_holds_up_its_commits(ledger):
    worker = ledger.worker(slots=9)
    hosting = run_one(ledger, worker)
    submit(ledger, "run_shell"), submit(ledger, "run_shell")
    writer = ledger.submit_call(workspace_id="notes", filesystem=True)
    first, second = worker.take()
    assert hosting.commit_files(None, "one")
    second.finish(CallResult())
    assert worker.take() == []

    first.finish(CallResult())
    [lease] = worker.take()
    assert (lease.id, lease.manifest, hosting.commit_files("one", "two")) == (writer, "one", False)
    lease.finish(CallResult(), manifest="theirs")
    assert (hosting.commit_files("one", "two"), hosting.read().head) == (False, "theirs")


@pytest.mark.parametrize("end", ["releases it", "leaves", "stops reading", "dies"])
def test_a_sessions_waiting_calls_move_when_its_worker_goes(ledger, end):
    host = ledger.worker()
    hosting = run_one(ledger, host)
    ledger.submit_call(tool="long")
    waiting, other = submit(ledger), ledger.worker(slots=2)
    if end == "releases it":
        host.take()
        host.beat(slots=0)
        assert other.take() == []  # A draining worker has yet to save it.
        assert hosting.release(is_saved=False)
    elif end == "leaves":
        host.membership.leave(host.id)
    elif end == "stops reading":
        host.beat()
        ledger.redis.hset(key("role", host.id), "unread_since", 0)
        host.beat()
    else:
        ledger.make_due("roles", host.id)
        other.beat()

    assert [lease.id for lease in other.take() if lease.session] == [waiting]
    with pytest.raises(SessionGoneError):
        hosting.save("late", 1, Inventory(), None)


def test_calls_that_both_waited_for_a_slot_go_to_one_worker(ledger):
    first, second = ledger.worker(), ledger.worker()
    ledger.submit_call(), ledger.submit_call()
    commands = [submit(ledger, "run_command") for _ in range(2)]
    first.take()[0].finish(CallResult())
    second.take()[0].finish(CallResult())

    assert second.take() == []
    assert sorted(call.id for call in first.finish_all()) == commands


def test_a_session_does_not_move_while_one_of_its_calls_runs(ledger):
    host = ledger.worker()
    submit(ledger, "run_command")
    [running], other = host.take(), ledger.worker()
    host.beat(slots=0, outage="Docker")
    waiting = submit(ledger, "run_command")
    assert other.take() == []

    running.finish(CallResult())
    assert [lease.id for lease in other.take()] == [waiting]


def test_a_call_that_is_cancelled_before_its_worker_reads_it_never_runs(ledger):
    host = ledger.worker()
    run_one(ledger, host)
    ledger.client().cancel_work(id := submit(ledger))

    assert (host.take(), ledger.result(id).error.may_have_run) == ([], False)


def test_a_session_is_not_released_while_a_call_is_on_its_way(ledger):
    hosting = run_one(ledger, ledger.worker())
    submit(ledger)

    assert not hosting.release(is_saved=True)


@pytest.mark.parametrize("was_read", [False, True])
def test_a_dead_workers_call_runs_elsewhere_only_if_it_never_read_it(ledger, was_read):
    host = ledger.worker()
    run_one(ledger, host, then_save=True)
    id, other = submit(ledger), ledger.worker()
    if was_read:
        host.take()
    ledger.make_due("leases", id)
    ledger.make_due("roles", host.id)
    other.beat()

    if was_read:
        assert ledger.result(id).error.kind == "outcome_unknown"
        submit(ledger)
    saved = wake(other.take()[0])
    assert (saved.is_current, saved.was_interrupted, saved.manifest) == (True, was_read, "digest")


@pytest.mark.parametrize(
    ("then", "is_current"), [("writes", False), ("is cancelled", False), ("reads", True), ("is denied", True)]
)
def test_a_save_is_stale_once_a_later_call_may_have_changed_the_session(ledger, then, is_current):
    host = ledger.worker()
    run_one(ledger, host, then_save=True)
    id = submit(ledger, filesystem="read" if then == "reads" else True)
    [lease] = host.take()
    if then == "is cancelled":
        ledger.client().cancel_work(id)
    else:
        lease.finish(CallResult(), session=RAN._replace(has_begun=then != "is denied"))

    saved = wake_elsewhere(ledger, host)
    assert (saved.is_current, saved.inventory.variables) == (is_current, ("x",))


def test_a_save_that_a_call_overtook_is_stale(ledger):
    host = ledger.worker()
    hosting = run_one(ledger, host)
    calls = hosting.read().calls
    run_one(ledger, host)
    hosting.save("digest", calls, Inventory(), None)

    assert not wake_elsewhere(ledger, host).is_current


def test_a_tenant_has_only_so_many_sessions_and_each_only_so_long(ledger):
    worker = ledger.worker()
    hosting = run_one(ledger, worker, then_save=True)
    submit(ledger, id="second")
    [lease] = worker.take()
    assert wake(lease, max_sessions=1) == "too_many"

    ledger.make_due("expires", "session notes")
    worker.beat()
    assert worker.membership.check_sessions([hosting]) == ["closed"]
    assert wake(lease, max_sessions=1).is_current
    hosting.release(is_saved=True)
    assert "digest" not in worker.membership.workspace_heads()
    with pytest.raises(NotFoundError):
        ledger.client().find_session("notes")


def test_another_tenant_can_neither_find_nor_end_a_session(ledger):
    run_one(ledger, ledger.worker())
    stranger = ledger.client("stranger")
    stranger.end_session("notes")

    assert ledger.client().list_sessions() == ["notes"]
    for attempt in (
        lambda: stranger.find_session("notes"),
        lambda: stranger.create_session("copy", ledger.client().find_session("notes"), origin="notes"),
        lambda: ledger.submit_call("stranger", session_id="notes"),
    ):
        with pytest.raises(NotFoundError):
            attempt()


def test_a_jobs_session_ends_with_it_and_its_save_passes_to_the_next_job(ledger):
    orchestrator, worker, job = ledger.orchestrator(), ledger.worker(), ledger.submit_job()
    commit_calls(orchestrator.take()[0], 1, 1, session_id=job_session_id(job))
    [lease] = worker.take()
    wake(lease)
    lease.finish(CallResult(), session=RAN)
    commit_answer(orchestrator.take()[0])
    hosting = lease.host_session()
    assert worker.membership.check_sessions([hosting]) == ["job_ended"]
    hosting.save("digest", hosting.read().calls, Inventory(), None)
    hosting.release(is_saved=True)

    later = ledger.submit_job(after=job)
    commit_calls(orchestrator.take()[0], 1, 1, session_id=job_session_id(later))
    saved = wake(worker.take()[0])
    assert (saved.manifest, saved.is_current) == ("digest", True)

    ledger.client().cancel_job(later)
    ledger.make_due("expires")
    worker.beat()
    assert ledger.redis.keys(key("session*")) == []
    assert worker.membership.workspace_heads() == set()


def test_a_job_is_refused_a_session_that_is_closed_or_another_tenants(ledger):
    submit(ledger)
    with pytest.raises(NotFoundError, match="no session notes"):
        ledger.submit_job("stranger", session_id="notes")
    accepted = ledger.submit_job(session_id="notes")
    ledger.client().end_session("notes")

    with pytest.raises(NotFoundError, match="no session notes"):
        ledger.submit_job(session_id="notes")
    assert ledger.submit_job(id=accepted, session_id="notes") == accepted  # As when its key is used again.
    assert [job.id for job in ledger.client().list_jobs(None, None, None, 9)] == [accepted]
