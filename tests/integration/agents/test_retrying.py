"""Retrying jobs in place, and the budgets of groups."""

import json

import pytest

from tests.support.providers import MODELS, Say, http_error
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, UsageError, code_tools
from toolcell.trace.spans import spans_since, whole_trace
from toolcell_runtime.ledger.script import key

CLAUDE = "anthropic:claude-sonnet-4-6"
APPEND = Say(calls=[("append", {"line": "once"})])
SUM = Say(calls=[("sum_numbers", {"a": 1, "b": 2})])
REFUSAL = http_error(400, "Out of credit.")


def said(result):
    """The conversation, as the content or the tool of each part."""
    return [part.get("tool_name") or part["content"] for each in result.messages for part in each["parts"]]


def retried(job):
    assert not job.result(60).ok
    job.retry()
    return job.result(60)


@pytest.mark.parametrize("model", MODELS)
def test_a_retry_goes_on_without_repeating_a_call(client, provider, tools, model):
    provider.expect(APPEND, REFUSAL, Say("Done."))
    job = client.submit(Agent(model, tools=[tools]), "Go.")

    result = retried(job)

    assert said(result) == ["Go.", "append", "append", "Done."]
    assert job.files.read("log.txt") == b"once\n" and result.usage.requests == 2


def test_a_job_is_retried_only_while_the_session_that_it_was_given_is_open(client, provider):
    provider.expect(REFUSAL, REFUSAL)
    with client.session() as session:
        job = client.submit(Agent(CLAUDE, tools=[session.tools]), "Go.")
        assert not retried(job).ok

    with pytest.raises(UsageError, match=f"its session {session.id} has ended"):
        job.retry()


def test_watchers_and_keys_see_the_new_outcome(client, provider):
    provider.expect(REFUSAL, Say("Done."))
    job = client.submit(Agent(CLAUDE), "Go.", key="watched")
    *_, old_end = job.events()
    other_handle = client.job(job.id)

    assert said(retried(job)) == ["Go.", "Done."]

    retry, *_, end = job.events(after=old_end)
    assert (retry.type, retry.attempt, end.result.ok) == ("job_retry", 2, True) and "credit" in retry.error
    assert [event for event in job.events() if event.type == "finish"] == [end]
    assert other_handle.status == client.submit(Agent(CLAUDE), "Go.", key="watched").status == "succeeded"


def test_a_reply_that_was_cut_off_is_asked_for_again_even_after_another_failure(client, provider, tools):
    provider.expect(SUM, Say("The ans", ending="length"), REFUSAL, Say("3."))
    job = client.submit(Agent(CLAUDE, tools=[tools]), "Go.")

    retried(job)
    *_, cut, note, answer = said(retried(job))

    assert (cut, answer) == ("The ans", "3.") and "cut off" in note


def test_a_job_with_no_call_is_told_too_that_its_reply_was_cut_off(client, provider):
    provider.expect(Say("The ans", ending="length"), Say("3."))

    prompt, cut, note, answer = said(retried(client.submit(Agent(CLAUDE), "Go.")))

    assert (prompt, cut, answer) == ("Go.", "The ans", "3.") and "cut off" in note


def test_each_attempt_has_spans_of_its_own_and_none_is_exported_twice(client, provider, tools):
    provider.expect(REFUSAL, SUM, Say("3."))
    job = client.submit(Agent(CLAUDE, tools=[tools]), "Go.")
    job.result()
    first, _ = spans_since(job.spec(), events := job.history(), None, False)

    retried(job)

    second, workers = spans_since(job.spec(), job.history(), events[-1].id, False)
    ids = [span.id for span in first + second + workers]
    assert sorted(ids) == sorted({span.id for span in whole_trace(job.spec(), job.history())})
    assert (first[0].error, second[0].error, second[0].parent_id) == ("error", None, first[0].id)
    assert {span.parent_id for span in second + workers} <= set(ids)


def test_a_forced_tool_is_still_forced(client, provider, tools):
    provider.expect(REFUSAL, Say("No need."), SUM, Say("3."))
    job = client.submit(Agent(CLAUDE, tools=[tools], tool_choice="sum_numbers"), "Go.")

    assert retried(job).text == "3."


def test_a_limit_that_was_reached_is_granted_again_and_no_other(client, provider, tools):
    provider.expect(SUM, SUM, Say("3."))
    agent = Agent(CLAUDE, tools=[tools], max_steps=1, max_tokens=1000)
    job = client.submit(agent, "Go.", key="limited")

    assert retried(job).finish_reason == "max_steps" and retried(job).ok

    assert (job.spec().agent.max_steps, job.spec().agent.max_tokens) == (3, 1000)
    assert client.submit(agent, "Go.", key="limited").id == job.id


def test_a_cancelled_call_is_not_run_by_a_retry_and_the_model_is_told(client, provider, tools):
    provider.expect(Say(calls=[("delete_file", {"path": "a"})]), Say("I left it."))
    job = client.submit(Agent(CLAUDE, tools=[tools]), "Go.", files={"a": "kept"})
    eventually(lambda: job.pending)
    job.cancel()

    assert retried(job).ok

    assert job.files.list() == ["a"] and "ended before this call" in json.dumps(provider.requests[-1].body)


def test_an_archived_job_is_retried_and_archived_again(agent_stack, client, provider, tools):
    long = Say(calls=[("repeat", {"text": "x", "times": 12_000})])
    provider.expect(long, REFUSAL, long, Say("Done."))
    job, redis = client.submit(Agent(CLAUDE, tools=[tools]), "Go."), agent_stack.redis.connection
    eventually(lambda: redis.hget(key("account", job.id), "archived"))
    before = job.history()

    result = retried(job)
    eventually(lambda: redis.xlen(key("job", job.id, "events")) == 1)

    assert said(job.result()) == said(result) == ["Go.", *["repeat"] * 4, "Done."]
    assert job.history()[: len(before) - 1] == before[:-1]


@pytest.mark.slow
def test_a_session_keeps_its_variables_through_a_retry(client):
    cells = [("run_python", {"code": code}) for code in ("x = 41", "x + 1")]
    job = client.submit(Agent(ScriptedModel(*cells), tools=[code_tools()], max_steps=1), "Go.")

    retried(job)

    assert [each for each in job.history() if each.type == "tool_result"][-1].result.output[
        "stdout"
    ] == "42\n"


def test_a_group_retries_its_failures_and_says_what_it_left(client, provider):
    provider.expect(Say("Fine."), REFUSAL, REFUSAL, Say("Later."), Say("Fixed."))
    fine, continued, _ = (
        client.submit(Agent(CLAUDE), "Go.", group="mixed").result().job_id for _ in range(3)
    )
    later = client.submit(Agent(CLAUDE), "Go on.", after=continued).result().job_id
    group = client.group("mixed")

    done = group.retry()

    assert done.retried == 1 and later in done.skipped[continued]
    eventually(lambda: group.counts()["succeeded"] == 2)
    assert [record["text"] for record in group.export()] == ["Fine.", "", "Fixed."]
    with pytest.raises(UsageError, match="it has succeeded"):
        client.job(fine).retry()


@pytest.mark.parametrize(("limit", "low"), [("max_tokens", 15), ("max_cost", 0.0001)])
def test_jobs_stop_at_their_groups_budget_and_go_on_once_it_is_raised(client, provider, tools, limit, low):
    provider.expect(APPEND, Say("Done."), Say("Done."))
    group = client.group(limit)
    group.set_budget(**{limit: low})
    jobs = []
    for _ in range(2):
        jobs.append(client.submit(Agent(CLAUDE, tools=[tools]), "Go.", group=limit))
        assert jobs[-1].result().finish_reason == "group_budget"
    with pytest.raises(UsageError, match="Raise the budget"):
        group.retry()
    assert len(provider.requests) == 1

    group.set_budget(**{limit: low * 10})

    assert group.retry().retried == 2 and all(job.result().ok for job in jobs)
    assert group.usage().requests == 3 and getattr(group.summary().budget, limit) == low * 10


def test_a_budget_in_dollars_stops_a_group_whose_cost_is_unknown(client, provider, tools):
    provider.expect(SUM)
    client.group("unpriced").set_budget(max_cost=100)

    result = client.submit(Agent("llamacpp:local", tools=[tools]), "Go.", group="unpriced").result()

    assert "not known" in result.error


@pytest.mark.slow
def test_an_export_says_who_decided_a_call(client, tools):
    agent = Agent(
        ScriptedModel(("sum_numbers", {"a": 1, "b": 2}), "No."), tools=[tools], approval={"*": "ask"}
    )
    job = client.submit(agent, "Go.", group="decided")
    job.deny(eventually(lambda: job.pending)[0].call_id, "Not today.", by="auditor")
    job.result()

    [record] = client.export(group="decided")

    assert record["calls"][0]["decision"] == {"approved": False, "by": "auditor", "reason": "Not today."}


@pytest.mark.slow
def test_a_batch_at_the_command_line(agent_stack, client, provider, tools_path, tmp_path):
    provider.expect(SUM, Say("3."))
    line = {"prompt": "Add.", "status": "my-own", "expected": [3]}
    (file := tmp_path / "in.jsonl").write_text(json.dumps(line))
    submit = ("submit", "--jsonl", file, "--group", "cli", "--model", CLAUDE, "--tools", tools_path)
    assert "status, expected" in agent_stack.cli(*submit, "--group-max-tokens", 1).stderr
    [job] = client.jobs(group="cli")
    job.result()
    assert "1 failed: The group" in agent_stack.cli("watch", "--group", "cli").stderr
    assert "failed: group_budget" in agent_stack.cli("jobs", "--group", "cli").stdout

    assert "Queued 1 job" in agent_stack.cli("retry", "--group", "cli", "--group-max-tokens", 99).stdout
    job.result()

    record = json.loads(agent_stack.cli("jobs", "--group", "cli", "--export", "-").stdout)
    assert record["metadata"] == {"status": "my-own", "expected": [3]}
    assert (record["status"], record["model"], record["attempts"]) == ("succeeded", CLAUDE, 2)
    assert record["calls"][0]["output"] == 3 and len(record["messages"]) == 4 and record["usage"]["cost"]
    assert "my-own" not in json.dumps([request.body for request in provider.requests])
    assert "1 had been submitted" in agent_stack.cli(*submit).stdout
    assert "99 tokens" in agent_stack.cli("groups").stdout
    assert "with 1 job" in agent_stack.cli("delete", "--group", "cli").stdout
    assert not client.jobs(group="cli")
