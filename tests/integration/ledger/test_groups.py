from types import SimpleNamespace

import pytest

from tests.support.ledger import commit_answer
from toolcell.client.group import AsyncGroup, Group, newest_groups
from toolcell_proto.errors import NotFoundError
from toolcell_proto.jobs import Usage
from toolcell_runtime.ledger.connection import run_now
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


def test_a_group_that_was_stored_with_no_record_runs_and_has_counts(ledger):
    orchestrator = ledger.orchestrator()
    ledger.submit_job(group="old")
    ledger.redis.delete(*ledger.redis.keys(key("group*")))

    assert commit_answer(*orchestrator.take())
    assert group(ledger, "old").counts()["succeeded"] == 1
