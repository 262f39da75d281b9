"""A caller's timeout holds while Redis is away."""

import asyncio
import signal
import time
from contextlib import closing, suppress

import pytest

from tests.support.ledger import HandLedger, commit_answer
from tests.support.stack import RedisServer
from toolcell import AsyncClient, Client, UnavailableError
from toolcell_runtime.ledger import connection
from toolcell_runtime.settings import Settings

OUTAGES = pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_LAST_TRY_SECONDS", 0.1)
    server = RedisServer(tmp_path, "--appendfsync", "no")
    yield server
    server.kill()


@pytest.fixture
def job_id(server):
    with closing(HandLedger(server)) as ledger:
        return ledger.submit_job()


@pytest.fixture
def settings(server, tmp_path):
    """An exchange that ignored the timeout would outlast the test's own."""
    return Settings(redis_url=f"{server.url}?socket_timeout=600", home=tmp_path)


@OUTAGES
def test_a_wait_for_a_job_ends_at_its_timeout_and_names_the_outage(server, settings, job_id, outage):
    with Client(settings=settings) as client:
        job = client.job(job_id)
        server.process.send_signal(outage)
        for wait in (job.result, lambda timeout: list(job.events(timeout=timeout))):
            with pytest.raises(TimeoutError, match="Cannot reach Redis"):
                wait(timeout=0.05)


@OUTAGES
def test_so_does_a_tasks_wait_when_the_outage_begins_during_it(server, settings, job_id, outage):
    async def main():
        async with AsyncClient(settings=settings) as client:
            job = await client.job(job_id)
            asyncio.get_running_loop().call_later(0.3, server.process.send_signal, outage)
            await job.result(timeout=0.5)

    with pytest.raises(TimeoutError, match="Cannot reach Redis"):
        asyncio.run(main())


def test_a_result_that_is_there_is_given_though_no_time_is_left(ledger, redis_server, tmp_path):
    orchestrator, id = ledger.orchestrator(), ledger.submit_job()
    commit_answer(orchestrator.take()[0])
    with Client(settings=Settings(redis_url=redis_server.url, home=tmp_path)) as client:
        assert client.job(id).result(timeout=0).text == "Done."


def test_a_link_that_was_opened_before_a_deadline_has_its_usual_timeout_afterwards(server):
    redis = connection.BlockingConnection(server.url)
    with connection.giving_up_at(time.monotonic() + 0.4), suppress(UnavailableError):
        redis.execute(("PING",))
    assert redis.execute(("BLPOP", "nothing", 0.7), patience_seconds=0) is None
    connection.run_now(redis.close())
