"""What jobs and groups have spent, however their requests end."""

import pytest

from tests.support.providers import KEY, Raw, Say, chat
from tests.support.stack import eventually
from toolcell import Agent, NotFoundError, code_tools

CLAUDE = "anthropic:claude-sonnet-4-6"
COST = (10 * 3 + 5 * 15) / 1e6  # Of each of the loopback server's replies.
CALL = ("sum_numbers", {"a": 1, "b": 2})


def test_a_group_sums_its_jobs_with_a_request_that_was_cut_off(client, provider, tools):
    provider.expect(Say("Cut short.", cut_before="short"), Say(calls=[CALL]), Say("Three."), Say("Hello."))

    first = client.submit(Agent(CLAUDE, tools=[tools]), "Go.", group="sums").result()
    client.submit(Agent(CLAUDE), "Go.", group="sums").result()

    assert (first.usage.requests, first.usage.cost) == (3, pytest.approx(3 * COST))
    group = client.group("sums")
    assert (group.usage().input_tokens, group.usage().cost) == (40, pytest.approx(4 * COST))
    assert group.counts()["succeeded"] == 2 and client.groups(limit=1) == [group.summary()]
    with pytest.raises(NotFoundError, match="no group 'sum'"):
        client.group("sum").usage()


def test_a_request_counts_while_it_runs_and_after_it_is_cancelled(client, provider):
    provider.expect(Say("Never ends.", hold_before="ends"))
    job = client.submit(Agent(CLAUDE), "Go.", group="cancelled")

    eventually(lambda: client.jobs(group="cancelled")[0].summary.usage.input_tokens)
    job.cancel()

    usage = job.result().usage
    assert (usage.requests, usage.cost) == (1, pytest.approx(COST))
    assert client.group("cancelled").usage() == usage


def test_max_cost_with_no_price_fails_before_any_request(run, provider):
    result = run("llamacpp:local", max_cost=1).result

    assert "llamacpp:local has no known price" in result.error and not provider.requests


def test_max_cost_fails_once_a_server_has_reported_no_tokens(run, provider):
    provider.expect(Raw(chat.whole(Say(calls=[CALL])) | {"usage": None}))

    result = run("llamacpp:priced", max_cost=1).result

    assert "reports no tokens" in result.error and len(provider.requests) == 1


def test_the_operators_price_gives_the_cost_in_the_result_and_the_span(run, provider):
    provider.expect(Say("Hello."))

    job = run("llamacpp:priced", max_cost=1)

    [span] = job.of("step_finished")[0].spans
    assert job.result.usage.cost == span.attributes["toolcell.cost"] == pytest.approx(20 / 1e6)


@pytest.mark.slow
def test_no_sandbox_has_a_providers_key(client):
    result = client.load(code_tools()).call("run_shell", {"command": "env; cat /proc/*/environ"})

    assert "PATH=" in result.output["stdout"] and KEY not in result.output["stdout"]


def test_a_sub_agents_requests_count_once_in_each_job_above_it_and_in_the_group(client, provider):
    delegate = Say(calls=[("helper", {"prompt": "Go on."})])
    provider.expect(delegate, delegate, Say("Cut short.", cut_before="short"), *[Say("Done.")] * 3)
    middle = Agent(CLAUDE, tools=[Agent(CLAUDE).as_tool("helper")])
    job = client.submit(Agent(CLAUDE, tools=[middle.as_tool("helper")]), "Go.", group="delegated")

    usage = job.result(timeout=60).usage

    assert (usage.requests, usage.input_tokens, usage.cost) == (6, 60, pytest.approx(6 * COST))
    [child] = [client.job(event.job_id) for event in job.history() if event.type == "agent_started"]
    assert child.result().usage.cost == pytest.approx(4 * COST)
    in_group = client.group("delegated").usage()
    assert (in_group.requests, in_group.cost) == (6, pytest.approx(6 * COST))
    [root] = [span for span in job.spans() if span.attributes.get("gen_ai.agent.name") == "agent"]
    assert root.attributes["toolcell.cost"] == usage.cost
