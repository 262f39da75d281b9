import asyncio
from contextlib import aclosing

import pytest

from tests.support.ledger import commit_answer, commit_calls
from toolcell import AsyncClient, Client
from toolcell_proto.errors import UsageError
from toolcell_runtime.ledger.script import key
from toolcell_runtime.settings import Settings


@pytest.fixture
def settings(ledger, redis_server, tmp_path):
    return Settings(redis_url=redis_server.url, home=tmp_path)


@pytest.fixture
def client(settings):
    with Client(settings=settings) as client:
        yield client


def so_far(client, after):
    found = []
    with pytest.raises(TimeoutError):
        for change in client.changes(after, timeout=0):
            found.append(change)
    return found


def test_a_listener_hears_each_status_and_each_change_of_what_is_pending(ledger, client):
    orchestrator, changes = ledger.orchestrator(), client.changes(timeout=60)
    assert next(changes).type == "ready"
    ledger.submit_job("another")
    ledger.client("another").cancel_job(orchestrator.take()[0].id)
    orchestrator.take()[0].release()
    job = client.job(ledger.submit_job(group="nightly"))

    def hear_until(*wanted):
        while ((change := next(changes)).type, change.status) != wanted:
            assert change.job_id == job.id
        assert (change.job_id, change.group) == (job.id, "nightly")

    hear_until("status", "queued")
    first, second = commit_calls(orchestrator.take()[0], 1, 2, ask=True)
    hear_until("status", "waiting")
    job.approve(first)
    hear_until("pending", "waiting")
    job.deny(second)
    hear_until("status", "running")
    commit_answer(orchestrator.take()[0])
    hear_until("status", "succeeded")


def test_a_stream_resumes_with_nothing_missed_or_repeated(ledger, client):
    (ready,) = so_far(client, None)
    jobs = [ledger.submit_job() for _ in range(210)]  # More than one reading holds.
    changes = client.changes(ready, timeout=60)
    assert next(changes) == ready
    heard = [next(changes) for _ in jobs]
    assert [change.job_id for change in heard] == jobs
    assert so_far(client, heard[-3].id)[1:] == heard[-2:]
    with pytest.raises(UsageError, match="not a change's id"):
        next(client.changes("yesterday"))


def test_the_stream_is_bounded_and_a_listener_that_fell_behind_is_told(ledger, client):
    (ready,) = so_far(client, None)
    stream = key("changes", "default")
    fill = "for _ = 1, 11000 do redis.call('XADD', KEYS[1], '*', 'job', 'any', 'status', 'queued') end"
    ledger.redis.eval(fill, 1, stream)
    ledger.submit_job()
    assert ledger.redis.xlen(stream) < 10_200

    changes = client.changes(ready, timeout=60)
    assert next(changes).type == "gap"
    job = ledger.submit_job()
    assert next(changes).job_id == job


def test_a_waiting_listener_is_told_when_redis_loses_the_stream(ledger, client):
    changes = client.changes(timeout=60)
    next(changes)
    ledger.redis.delete(key("changes", "default"))
    ledger.submit_job()
    assert next(changes).type == "gap"


def test_nothing_is_kept_without_a_listener_and_no_content_with_one(ledger, client):
    ledger.submit_job()
    assert not ledger.redis.keys(key("changes", "*"))
    so_far(client, None)
    job = ledger.submit_job(prompt="Private words.", group="private")
    stored = str(ledger.redis.xrange(key("changes", "default")))
    assert job in stored
    assert "rivate" not in stored
    assert ledger.redis.ttl(key("changes", "default")) > 0


def test_many_listeners_share_a_few_connections(ledger, settings):
    async def listen():
        async with AsyncClient(settings=settings) as client, asyncio.timeout(60):
            ready = asyncio.Barrier(201)

            async def hear():
                async with aclosing(client.changes()) as changes:
                    await anext(changes)
                    await ready.wait()
                    return (await anext(changes)).job_id

            heard = asyncio.gather(*(hear() for _ in range(200)))
            await ready.wait()
            while not ledger.redis.exists(key("watchers", "changes default")):
                await asyncio.sleep(0.01)
            job = ledger.submit_job()
            assert set(await heard) == {job}
            return len(ledger.redis.client_list())

    before = len(ledger.redis.client_list())
    assert asyncio.run(listen()) - before <= 20


def test_a_listener_hears_of_a_deleted_job(ledger, client):
    alone, member = ledger.submit_job(), ledger.submit_job(group="nightly")
    (ready,) = so_far(client, None)

    client.job(alone).delete(), client.group("nightly").delete()

    assert [(each.type, each.job_id) for each in so_far(client, ready)[1:]] == [
        (type, job) for job in (alone, member) for type in ("status", "deleted")
    ]
