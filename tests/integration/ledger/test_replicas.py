"""Which replies wait for a replica, and for how long a missing one is waited for."""

import signal

import pytest

from tests.support.replication import Pair
from tests.support.stack import eventually
from toolcell_proto.calls import CallResult
from toolcell_runtime.ledger.connection import BlockingConnection, identify
from toolcell_runtime.ledger.script import UnreachableError, key, operation


@pytest.fixture
def pair(tmp_path):
    pair = Pair(tmp_path)
    yield pair
    pair.kill()


def report(ledger, answered, **terms):
    roles_own = BlockingConnection(ledger.connection.url, waits_for_replicas=False)
    return roles_own.execute(operation("report_replicas", answered=answered, **terms))


def test_a_reply_that_wrote_nothing_waits_for_the_replica_too_until_it_is_given_up(pair):
    pair.connection.execute_command("ACL", "SETUSER", "default", "-role", "-info")
    eventually(lambda: identify(pair.primary.url) and pair.connection.exists(key("replicas", "count")))
    pair.replica.process.send_signal(signal.SIGSTOP)
    pair.connection.set("written by another", 1)
    read = ("GET", "written by another")

    with pytest.raises(UnreachableError, match="waiting for a replica"):
        BlockingConnection(pair.primary.url).execute(read, patience_seconds=0)
    assert BlockingConnection(f"{pair.primary.url}?replica_timeout=0.5").execute(read) == b"1"

    pair.replica.process.send_signal(signal.SIGCONT)
    eventually(lambda: BlockingConnection(pair.primary.url).count_replicas(50) == 1)


def test_with_no_replica_nothing_is_waited_for_or_written(ledger):
    ledger.redis.config_resetstat()
    for _ in range(300):
        ledger.connection.execute(("PING",))
    calls = {name: stats["calls"] for name, stats in ledger.redis.info("commandstats").items()}
    assert (calls.get("cmdstat_hget", 0) < 100, "cmdstat_wait" in calls) == (True, False)
    assert (ledger.connection.count_replicas(1), ledger.redis.keys(key("replicas", "*"))) == (0, [])


def test_the_count_falls_only_after_the_timeout_or_on_a_new_primary(ledger):
    assert report(ledger, 2, primary="a") == 2
    assert report(ledger, 1, primary="a", timeout_ms=60_000) == 2
    assert ledger.redis.exists(key("grace"))
    ledger.redis.set(key("replicas", "missing"), 0)  # Long ago.
    assert report(ledger, 1, primary="a") == 2  # The Sentinels do not vouch for this primary.
    assert report(ledger, 1, primary="a", timeout_ms=60_000) == 1
    assert report(ledger, 0, primary="a", timeout_ms=60_000) == 1  # Each loss has a timeout of its own.
    assert report(ledger, 0, primary="b") == 0

    ledger.redis.hset(key("replicas", "count"), "since", 0)
    assert (report(ledger, 0, primary="b"), ledger.redis.keys(key("replicas", "*"))) == (0, [])


def test_no_call_of_a_session_is_presumed_begun_where_there_has_been_a_replica(ledger):
    worker = ledger.worker()

    def is_presumed():
        ledger.submit_call(session_id="session", has_kernel=True)
        [lease] = worker.take()
        lease.wake_session(None)
        lease.finish(CallResult())
        return lease.session.is_presumed_begun

    assert [is_presumed(), is_presumed()] == [False, True]
    assert (report(ledger, 1, primary="a"), report(ledger, 0, primary="b")) == (1, 0)
    assert not is_presumed()
