from types import SimpleNamespace

import pytest

from tests.support.ledger import commit_answer
from toolcell.cli import bulk
from toolcell.cli.client import CommandClient
from toolcell.client.exports import export_jobs
from toolcell.client.group import AsyncGroup, Group, newest_groups
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.jobs import Usage
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.deletion import delete_job
from toolcell_runtime.ledger.retrying import retry_job
from toolcell_runtime.ledger.script import key

SPENT = Usage(requests=1, input_tokens=10, output_tokens=5, cached_tokens=4, thinking_tokens=3, cost=0.25)


def group(ledger, name, tenant="default"):
    return Group(AsyncGroup(SimpleNamespace(ledger=ledger.client(tenant)._client), name))


def names(ledger, before=None, limit=None, tenant="default"):
    return [one.name for one in run_now(newest_groups(ledger.client(tenant)._client, before, limit))]


def test_a_total_that_is_sent_twice_counts_once_and_one_unknown_cost_makes_the_sum_unknown(ledger):
    orchestrator = ledger.orchestrator(slots=2)
    ledger.submit_job(group="night"), ledger.submit_job(group="night")
    first, second = orchestrator.take()
    assert group(ledger, "night").usage() == Usage()

    for total in (SPENT, SPENT, SPENT + SPENT):
        first.report_usage(total)
    assert group(ledger, "night").usage() == SPENT + SPENT

    second.report_usage(Usage(requests=1))
    first.report_usage(SPENT + SPENT + SPENT)
    usage = group(ledger, "night").usage()
    assert (usage.requests, usage.cost) == (4, None)


def test_the_next_attempt_starts_from_what_was_reported_under_a_lease(ledger):
    orchestrator = ledger.orchestrator()
    ledger.submit_job()
    [lease] = orchestrator.take()
    lease.report_usage(SPENT)
    lease.postpone(0, "a test")
    ledger.make_due("delayed")
    orchestrator.beat()
    lease.report_usage(SPENT + SPENT)

    assert orchestrator.take()[0].read().usage == SPENT


def test_a_group_keeps_what_an_expired_job_spent_and_goes_with_its_last(ledger):
    orchestrator = ledger.orchestrator(slots=2)
    jobs = [ledger.submit_job(group="night") for _ in range(2)]
    for lease in orchestrator.take():
        lease.report_usage(SPENT)
        ledger.client().cancel_job(lease.id)

    ledger.make_due("expires", f"job {jobs[0]}")
    orchestrator.beat()
    summary = group(ledger, "night").summary()
    assert (summary.counts["cancelled"], summary.usage) == (1, SPENT + SPENT)

    ledger.make_due("expires", f"job {jobs[1]}")
    orchestrator.beat()
    assert ledger.redis.keys(key("group*")) == []


def test_groups_are_listed_newest_first_to_their_own_tenant(ledger):
    for name in ("a", "b: é/c", "d", "a"):
        ledger.submit_job(group=name)

    assert names(ledger) == ["d", "b: é/c", "a"]
    assert names(ledger, before="d", limit=1) == ["b: é/c"]
    assert names(ledger, tenant="other") == []
    with pytest.raises(NotFoundError):
        group(ledger, "a", "other").summary()


def test_deleting_a_groups_only_job_does_not_reset_its_budget(ledger):
    orchestrator, night = ledger.orchestrator(), group(ledger, "night")
    night.set_budget(max_tokens=1)
    first = ledger.submit_job(group="night")
    orchestrator.take()[0].report_usage(SPENT)

    run_now(delete_job(ledger.client()._client, first))

    second = ledger.submit_job(group="night")
    assert not orchestrator.take()[-1].begin_request(1)
    assert ledger.client().read_result(second).finish_reason == "group_budget"


def test_a_budget_with_no_job_is_listed_until_it_is_deleted_removed_or_expires(ledger):
    for name in ("deleted", "removed", "expired"):
        group(ledger, name).set_budget(max_cost=1)
    run_now(delete_job(ledger.client()._client, ledger.submit_job(group="expired")))
    assert names(ledger) == ["expired", "removed", "deleted"]

    assert group(ledger, "deleted").delete() == 0
    group(ledger, "removed").set_budget()
    ledger.make_due("expires", "group default expired")
    ledger.orchestrator()

    assert ledger.redis.keys(key("group*")) == []


def test_groups_of_an_earlier_format_are_listed_with_what_their_jobs_spent(ledger):
    orchestrator = ledger.orchestrator(slots=200)
    jobs = [ledger.submit_job(group=name) for name in (None, "running", *["old"] * 110)]
    for lease in (leases := orchestrator.take())[2:]:
        lease.report_usage(SPENT)
        ledger.client().cancel_job(lease.id)
    for job in jobs:
        ledger.redis.hset(key("job", job), "format", 1)
        ledger.redis.hdel(key("job", job), "usage")
    ledger.redis.delete(*ledger.redis.keys(key("group*")))
    leases[1].report_usage(SPENT)
    assert commit_answer(leases[0])
    ledger.submit_job(group="new")

    assert names(ledger) == ["new", "old", "running"]
    assert [group(ledger, name).usage().requests for name in ("old", "running", "old")] == [110, 1, 110]


def test_a_job_whose_tools_have_expired_is_not_retried(ledger):
    job = ledger.submit_job(group="night")
    ledger.client().cancel_job(job)
    ledger.make_due("expires", *(name for name in ledger.redis.zrange(key("expires"), 0, -1) if b"/" in name))
    ledger.orchestrator()

    assert "code has expired" in run_now(retry_job(ledger.client()._client, job))
    assert group(ledger, "night").counts()["cancelled"] == 1


def test_an_export_checks_its_group_and_keeps_to_a_limit_of_none(ledger):
    ledger.submit_job()

    async def export(**options):
        return [
            each async for each in export_jobs(SimpleNamespace(ledger=ledger.client()._client), **options)
        ]

    assert run_now(export(limit=0)) == run_now(export(limit=-1)) == []
    for name in ("\ud800", ""):
        with pytest.raises(UsageError, match="A group is a line of text"):
            run_now(export(group=name))


def test_watching_a_group_that_is_deleted_meanwhile_is_no_success(
    ledger, redis_server, monkeypatch, tmp_path
):
    monkeypatch.setenv("TOOLCELL_REDIS_URL", redis_server.url)
    monkeypatch.setenv("TOOLCELL_HOME", str(tmp_path))
    ledger.submit_job(group="night")
    monkeypatch.setattr(bulk, "time", SimpleNamespace(monotonic=float, sleep=lambda _: night.delete()))

    with CommandClient() as client, pytest.raises(NotFoundError, match="have been deleted"):
        night = client.group("night")
        bulk.watch_group(client, "night", json=False)
