"""Limits, answers, conversations, streams and approvals, through the queue."""

import asyncio

import pytest
from pydantic import BaseModel

from tests.support.providers import MODELS, Say, http_error
from tests.support.providers.ended import Ended
from tests.support.stack import eventually
from toolcell import Agent, AsyncClient, ScriptedModel

GEMINI, OPENAI, CLAUDE, LOCAL = MODELS
SUM = ("sum_numbers", {"a": 15, "b": 27})
DELETE = ("delete_file", {"path": "a.txt"})


class Total(BaseModel):
    total: int


def first(job, kind):
    return next(event for event in job.events(timeout=60) if event.type == kind)


def test_a_script_answers_from_the_real_results(run):
    script = ScriptedModel(
        [SUM, ("text.shout", {"text": "{{prompt}}"})],
        ("sum_numbers", {"a": "{{results[0]}}", "b": 1}),
        ("fail", {}),
        "{{results[1]}} {{results[2]}} {{result.error.code}}",
    )

    assert run(script, "hello").result.text == "HELLO 43 no_luck"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (ScriptedModel("{{prompt}}" * 10_000), "may quote at most"),
        (ScriptedModel("Hi", delay=1e9), "delay must be"),
        (ScriptedModel(["Hi"] * 1001), "at most 1000 texts and calls"),
    ],
)
def test_a_script_cannot_exhaust_the_orchestrator(script, words, run):
    assert words in run(script, "long " * 10_000).result.error


@pytest.mark.slow
def test_a_conversation_over_64_mb_is_summarised_though_the_model_takes_it(run):
    job = run(ScriptedModel(["{{prompt}}" * 7, ("missing", {})]), "x" * 2_000_000, max_steps=6)

    assert job.result.finish_reason == "max_steps"
    assert {event.step for event in job.of("summary")} == {6}


def test_a_reply_that_cannot_be_stored_fails_its_job_at_once(provider, run):
    provider.expect(Say("Half an emoji: \ud83d"))

    result = run(LOCAL).result

    assert "could not be processed" in result.error and len(provider.requests) == 1


def test_each_run_of_an_agent_has_its_own_steps(tools):
    agent = Agent(ScriptedModel(SUM), tools=[tools], max_steps=3)

    results = [agent.run("Add for ever."), agent.run("Again.")]

    assert [(result.finish_reason, result.usage.requests) for result in results] == [("max_steps", 3)] * 2
    assert results[0].messages[-1]["parts"][0]["content"] == "42"


def test_a_budget_of_tokens_ends_the_job(provider, run):
    provider.expect(*[Say(calls=[SUM])] * 5)

    result = run(GEMINI, max_tokens=30).result

    assert (result.finish_reason, result.usage.total_tokens, len(provider.requests)) == ("max_tokens", 30, 2)


def test_a_long_result_is_cut_for_the_model_and_whole_for_the_caller(provider, run):
    provider.expect(Say(calls=[("repeat", {"text": "é", "times": 200_000})]), Say("Long."))

    job = run(GEMINI)

    [sent] = provider.requests[1].results
    assert sent.startswith("start é") and sent.endswith("é end") and len(sent) < 50_200
    assert "150010 of its 200010 characters were cut" in sent
    assert len(job.of("tool_result")[0].result.output) == 200_010


@pytest.mark.parametrize("model", MODELS)
def test_an_answer_is_sent_back_until_it_fits_its_type(model, provider, run):
    wrong, right = (Say(calls=[("final_result", {"total": total})], thinking="Hm.") for total in ("many", 42))
    provider.expect(Say("It is 42."), wrong, right, Say('```json\n{"total": 84}\n```'))

    job = run(model, output_type=Total)

    assert job.result.output == Total(total=42) and not job.of("tool_call")
    assert "'many' is not of type 'integer'" in provider.requests[2].text
    assert run(model, "Twice that?", after=job, output_type=Total).result.output == Total(total=84)


def test_an_answer_that_never_fits_fails_the_job(run):
    result = run(ScriptedModel("No."), output_type=Total).result

    assert (result.finish_reason, result.usage.requests, result.output) == ("error", 4, None)


def test_writers_in_one_batch_take_turns_and_a_conversation_keeps_the_files(tools):
    lines = [("append", {"line": line}) for line in "abc"]
    chat = Agent(ScriptedModel([*lines, ("read_log", {})], "{{result}}"), tools=[tools]).conversation()

    assert [chat.run("Write.").text.split(), chat.run("Again.").text.split()] == [list("abc"), list("abcabc")]


@pytest.mark.parametrize("model", MODELS)
def test_a_conversation_goes_on_after_cancelled_and_failed_turns(model, provider, client, tools):
    agent = Agent(model, tools=[tools], approval={"chatter": "ask"})
    stalled = Say("Never mind", hold_before="mind")
    batch = Say(calls=[("missing", {}), ("chatter", {})], thinking="Hm.")
    provider.expect(batch, stalled, http_error(400, "Too long."), Say("Hello."))

    job = client.submit(agent, "Call.")
    for moment in ("approval", "text"):
        first(job, moment)
        job.cancel()
        job = client.submit(agent, "Refused.", after=job)
    assert "Too long" in job.result(timeout=60).error

    assert client.submit(agent, "Hello?", after=job).result(timeout=60).text == "Hello."
    unknown, cancelled = provider.requests[-1].results
    assert "unknown_tool" in unknown and "cancelled" in cancelled
    assert "Refused." not in provider.requests[-1].text


def test_events_arrive_in_order_while_the_job_runs(provider, tools):
    answer = Say("All is done.", hold_before="done.")
    provider.expect(Say("One moment.", [("chatter", {"seconds": 0.3})], thinking="Hm."), answer)

    kinds = []
    for event in Agent(CLAUDE, tools=[tools]).stream("Go."):
        kinds += [event.type] * (kinds[-1:] != [event.type])
        if event.type == "text" and event.step == 2:
            answer.resume.set()  # The reply cannot end until its start has come this far.

    assert kinds == [
        *("started", "step", "thinking", "text", "step_finished", "tool_call", "tool_output", "tool_result"),
        *("step", "text", "step_finished", "finish"),
    ]


def test_a_fast_stream_does_not_cost_a_write_for_each_word(provider, run):
    provider.expect(Say("word " * 500))

    job = run(LOCAL)

    assert job.text(1) == "word " * 500 and len(job.of("text")) < 100


def test_an_async_client_streams_too(agent_stack, tools):
    async def listen():
        async with AsyncClient(settings=agent_stack.settings()) as client:
            agent = Agent(
                ScriptedModel(SUM, "It is {{result}}.", delay=0.2), tools=[await client.toolset(tools.id)]
            )
            job = await client.submit(agent, "Add.")
            return [event.text async for event in job.events() if event.type == "text"]

    assert "".join(asyncio.run(listen())) == "It is 42."


def test_leaving_a_stream_cancels_the_job_and_its_request(provider, tools):
    endless = Say("On and on", hold_before='"and "')
    provider.expect(endless)

    with Agent(GEMINI, tools=[tools]).stream("Talk.") as run:
        next(event for event in run if event.type == "text")

    assert run.job.result(timeout=60).finish_reason == "cancelled"
    assert endless.hung_up.wait(60)


def test_a_repeated_step_that_says_something_else_voids_what_it_showed(provider, client):
    cut = Say("The sum is 42", hold_before='"is "', cut_before="STOP")
    provider.expect(cut, Say("It is 42"))
    job = client.submit(Agent(GEMINI), "Add.")

    first(job, "text")
    cut.resume.set()

    kinds = [event.type for event in Ended(job).events]
    assert kinds[kinds.index("step_retry") :][:3] == ["step_retry", "step_restarted", "text"]


def test_a_429_is_waited_out_for_the_stated_time(provider, run):
    delay = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "1.2s"}
    provider.expect(http_error(429, "Slow down.", details=[delay]), Say("Done."))

    assert run(GEMINI).result.ok
    assert provider.requests[1].at - provider.requests[0].at >= 1.2


def test_a_429_holds_back_every_job_of_that_model_and_holds_no_thread(provider, client, run):
    provider.expect(http_error(429, "Slow down.", {"retry-after": "600"}), Say("Another model."))
    jobs = []
    for _ in range(2):
        jobs.append(client.submit(Agent("llamacpp:busy"), "Go."))
        eventually(lambda: "rate limit" in str(jobs[-1].waiting))

    eventually(lambda: not any(role.busy for role in client.status().roles))
    assert run(LOCAL).result.text == "Another model." and len(provider.requests) == 2
    for job in jobs:
        job.cancel()


def test_captured_content_holds_each_message_once(provider, run):
    provider.expect(Say(calls=[SUM]), Say("It is that."))

    steps = run(OPENAI, "Add them.", instructions="Be brief.").of("step_finished")

    first, second = (step.spans[0].attributes for step in steps)
    assert "Add them." in first["gen_ai.input.messages"] and "sum_numbers" in first["gen_ai.output.messages"]
    assert "42" in second["gen_ai.input.messages"] and "Add them." not in second["gen_ai.input.messages"]
    assert "Be brief." in second["gen_ai.system_instructions"]
    assert [first["gen_ai.response.finish_reasons"], second["gen_ai.response.finish_reasons"]] == [
        ["tool_call"],
        ["stop"],
    ]


def test_the_operators_rate_limit_spaces_requests(provider, client):
    provider.expect(*[Say("Done.")] * 4)

    jobs = [Ended(job) for job in [client.submit(Agent("llamacpp:limited"), "Go.") for _ in range(4)]]

    starts = sorted(job.of("step")[0].time_ns for job in jobs)
    assert all(job.result.ok for job in jobs) and starts[-1] - starts[0] > 400_000_000


def test_a_denial_reaches_the_model_and_is_recorded(provider, client, tools):
    provider.expect(Say(calls=[DELETE, ("fail", {}), SUM]), Say("As you wish."))
    agent = Agent(GEMINI, tools=[tools], approval={"fail": "deny"})
    job = client.submit(agent, "Delete.", files={"a.txt": b"kept"})

    job.deny(first(job, "approval").call_id, "I need that.", by="the owner")

    [decision] = Ended(job).of("decision")
    by_person, by_rule, total = provider.requests[1].results
    assert "I need that." in by_person and "forbids" in by_rule and total == "42"
    assert (decision.by, decision.approved, decision.arguments) == ("the owner", False, {"path": "a.txt"})
    assert job.files.read("a.txt") == b"kept"


def test_no_call_runs_until_the_whole_batch_is_decided(client, tools):
    agent = Agent(
        ScriptedModel([SUM, DELETE, ("chatter", {})], "Done."), tools=[tools], approval={"chat*": "ask"}
    )
    job = client.submit(agent, "Go.", files={"a.txt": b""})
    delete, chatter = eventually(lambda: job.pending)

    job.approve(chatter.call_id)
    assert job.status == "waiting" and job.history()[-1].type == "decision"
    job.approve(delete.call_id)

    ended = Ended(job)
    kinds = [event.type for event in ended.events]
    assert kinds[: kinds.index("tool_result")].count("decision") == 2
    assert [event.result.ok for event in ended.of("tool_result")] == [True] * 3


def test_a_direct_call_of_such_a_tool_needs_the_callers_word(client, tools):
    workspace = client.workspace(files={"a.txt": b""})

    assert tools.call(*DELETE, workspace=workspace).error.kind == "denied"
    assert tools.call(*DELETE, workspace=workspace, approved=True).output == "deleted a.txt"
