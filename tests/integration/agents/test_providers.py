"""What must hold for every provider, through its real SDK."""

import json

import pytest
from pydantic import BaseModel

from tests.support.providers import KEY, MODELS, Raw, Say, chat, http_error
from tests.support.providers.limits import images_in, png
from toolcell import Agent, hosted_tool

GEMINI, OPENAI, CLAUDE, LOCAL = MODELS
SUM = ("sum_numbers", {"a": 15, "b": 27})

each_provider = pytest.mark.parametrize("model", MODELS)


class Tree(BaseModel):
    branches: list["Tree"]


@each_provider
def test_parallel_calls_are_answered_in_order_with_signatures_and_mapped_names(model, provider, run):
    calls = [
        ("chatter", {"seconds": 0.05}),
        ("text_shout", {"text": "é"}),
        ("fail", {}),
        ("made.up", {}),
        SUM,
    ]
    provider.expect(Say("Let me see.", calls, thinking="Five calls."), Say("It is 42."))

    job = run(model, instructions="Be brief.", settings={"max_tokens": 321})

    first, second = provider.requests
    slow, loud, failed, unknown, total = second.results
    assert (slow, loud, total) == ("done", "É", "42")
    assert json.loads(failed)["error"]["code"] == "no_luck"
    assert json.loads(unknown)["error"]["kind"] == "unknown_tool"
    assert "Be brief." in first.text and "Be brief." in second.text and "321" in first.text
    assert first.body["tools"] == second.body["tools"] and '"tags"' in first.text
    assert [event.name for event in job.of("tool_call")][1] == "text.shout"
    assert (job.text(1), job.text(2), job.text(1, "thinking")) == ("Let me see.", "It is 42.", "Five calls.")
    assert job.result.usage.model_dump(exclude={"cost"}, exclude_defaults=True) == {
        "requests": 2,
        "input_tokens": 20,
        "output_tokens": 10,
    }


@each_provider
def test_every_setting_is_taken_by_every_provider(model, provider, run):
    sampling = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 5,
        "seed": 1,
        "presence_penalty": 1,
        "frequency_penalty": 1,
    }
    others = {
        "stop_sequences": ["END"],
        "parallel_tool_calls": False,
        "thinking": "low",
        "cache": True,
        "timeout": 60,
    }
    provider.expect(Say("Done."))

    assert run(model, settings=sampling | others | {"max_result_chars": 9, "images": True}).result.ok
    assert "max_result_chars" not in provider.requests[0].text


@each_provider
def test_a_type_that_contains_itself_can_be_the_answer(model, provider, run):
    provider.expect(Say(calls=[("final_result", {"result": {"branches": [{"branches": []}]}})]))

    assert run(model, output_type=Tree).result.output == Tree(branches=[Tree(branches=[])])


@each_provider
def test_an_empty_result_is_still_an_answer(model, provider, run):
    provider.expect(Say(calls=[("text_shout", {"text": ""})]), Say("Nothing."))

    assert run(model).result.text == "Nothing."
    assert len(provider.requests[1].results) == 1


@pytest.mark.parametrize("model", ["ollama:qwen3:0.6b", "vllm:Qwen/Qwen3-8B", "openai-chat:any"])
def test_compatible_servers_get_no_key_but_their_own(model, provider, run):
    provider.expect(Say(calls=[SUM]), lambda request: Say(request.results[0]))

    assert run(model).result.text == "42"
    assert provider.requests[0].body["model"] == model.partition(":")[2]
    assert (KEY in provider.requests[0].headers["authorization"]) == model.startswith("openai")


@pytest.mark.parametrize(
    ("model", "named", "required", "none"),
    [
        (GEMINI, '"allowedFunctionNames": ["text_shout"]', '"mode": "ANY"', '"mode": "NONE"'),
        (OPENAI, '"function", "name": "text_shout"}', '"tool_choice": "required"', '"tool_choice": "none"'),
        (CLAUDE, '"tool", "name": "text_shout"}', '{"type": "any"}', '{"type": "none"}'),
        (LOCAL, '"function": {"name": "text_shout"}}', '"tool_choice": "required"', '"tool_choice": "none"'),
    ],
    ids=MODELS,
)
def test_a_tool_is_forced_on_the_first_step_only(model, named, required, none, provider, run):
    call = Say(calls=[("text_shout", {"text": "a"})])
    for choice, mark in [("text.shout", named), ("required", required)]:
        provider.expect(call, Say("Done."))
        assert run(model, tool_choice=choice).result.ok
        assert [mark in request.text for request in provider.requests] == [True, False]

    provider.expect(call, Say("Done."))
    job = run(model, tool_choice="none")
    assert job.result.ok and not job.of("tool_call")
    assert [none in request.text for request in provider.requests] == [True, True]


def test_a_model_that_cannot_be_forced_says_so(provider, run):
    result = run("anthropic:claude-opus-5-6", tool_choice="sum_numbers").result

    assert "cannot be forced" in result.error and 'tool_choice="auto"' in result.error
    assert not provider.requests


@pytest.mark.parametrize("model", [LOCAL, "google:gemini-2.5-flash"])
def test_a_hosted_tool_that_the_model_lacks_is_a_clear_error(model, provider, client, tools):
    agent = Agent(model, tools=[tools, hosted_tool("web_search")])

    error = client.submit(agent, "Search.").result(timeout=60).error

    assert "hosted tool" in error and "\n" not in error
    assert not provider.requests


def test_a_call_to_a_hosted_tool_is_never_run_here(provider, client):
    provider.expect(Say(calls=[("web_search", {"query": "news"})]), Say("Sorry."))

    assert client.submit(Agent(OPENAI, tools=[hosted_tool("web_search")]), "Search.").result(timeout=60).ok
    assert "unknown_tool" in provider.requests[1].results[0]


@pytest.mark.parametrize("model", [OPENAI, CLAUDE, LOCAL])
def test_broken_arguments_become_a_result_and_the_next_request_is_valid(model, provider, run):
    provider.expect(Say(calls=[("sum_numbers", '{"a": 15, "b"'), ("sum_numbers", "[1, 2]"), SUM]), Say("Oh."))

    assert run(model).result.ok
    broken, listed, good = provider.requests[1].results
    assert "not valid JSON" in broken and "not a JSON object" in listed and good == "42"


def test_calls_that_share_an_id_each_get_their_own_result(provider, run):
    reply = chat.whole(Say(calls=[SUM, ("sum_numbers", {"a": 1, "b": 1})]))
    for call in reply["choices"][0]["message"]["tool_calls"]:
        call["id"] = "call_0"
    provider.expect(Raw(reply), Say("Done."))

    assert run(LOCAL).result.ok
    assert provider.requests[1].results == ["42", "2"]


@each_provider
def test_blocked_empty_and_truncated_replies_end_the_job_and_leave_the_history_valid(model, provider, run):
    endings = {
        "truncated": Say("I will add", [SUM], thinking="Hm.", ending="length"),
        "blocked": Say(ending="blocked"),
        "empty": Say(thinking="Hm."),
    }
    provider.expect(*endings.values(), Say("Hello again."))

    job = None
    for reason in endings:
        job = run(model, f"Be {reason}.", after=job)
        assert job.result.finish_reason == reason and job.result.error and not job.of("tool_call")

    assert run(model, after=job).result.text == "Hello again."
    assert "I will add" in provider.requests[-1].text and "Be blocked." not in provider.requests[-1].text


def test_a_malformed_call_is_told_to_the_model_which_tries_again(provider, run):
    provider.expect(Say(ending="MALFORMED_FUNCTION_CALL"), Say(calls=[SUM]), Say("42"))

    assert run(GEMINI).result.ok
    assert "could not be read" in provider.requests[1].text


@each_provider
def test_an_image_reaches_a_model_that_can_see(model, provider, run):
    for sees in (True, False):
        provider.expect(Say(calls=[("draw", {"path": "dot.png"})]), Say("A dot."))
        assert run(model, files={"dot.png": png()}, settings={} if sees else {"images": False}).result.ok
        sent = provider.requests[1]
        assert (images_in(sent.body) == [("image/png", png())], "cannot see" in sent.text) == (sees, not sees)


def test_an_image_that_is_too_tall_spoils_neither_its_job_nor_the_next(provider, run):
    provider.expect(Say(calls=[("draw", {"path": "tall.png"})]), Say("Too tall."), Say("Hello."))

    job = run(CLAUDE, files={"tall.png": png(800, 9000)})

    assert job.result.ok and run(CLAUDE, after=job).result.ok
    assert "800 by 9000 pixels" in provider.requests[2].results[0]


def test_a_conversation_can_move_between_providers(provider, run):
    provider.expect(*[Say(calls=[SUM, ("fail", {})], thinking="Hm."), Say("42")] * 5)

    job = None
    for model in [*MODELS, GEMINI]:
        job = run(model, after=job)
        assert job.result.ok

    assert provider.requests[-1].results[::2] == ["42"] * 5


@each_provider
def test_a_permanent_fault_fails_at_once_with_the_providers_words_and_no_key(model, provider, run):
    provider.expect(http_error(401, f"The key {KEY}\nis revoked."))

    job = run(model)

    assert job.result.error.startswith(f"{model}: The key [") and "is revoked (HTTP 401)" in job.result.error
    assert KEY not in "".join(event.model_dump_json() for event in job.events)
    assert len(provider.requests) == 1
    assert job.of("step_finished")[0].spans[0].error == "ModelAuthenticationError"


@each_provider
def test_a_passing_fault_is_retried_a_bounded_number_of_times_and_never_by_the_sdk(model, provider, run):
    busy = http_error(503, "Overloaded.", {"retry-after": "0"})
    provider.expect(*[busy] * 20)

    job = run(model)

    assert [event.attempt for event in job.of("step_retry")] == [1, 2, 3, 4, 5]
    assert len(provider.requests) == 6 and "Overloaded" in job.result.error


def test_an_exhausted_quota_is_not_retried(provider, run):
    provider.expect(http_error(429, "You exceeded your current quota.", code="insufficient_quota"))

    assert "exceeded your current quota" in run(OPENAI).result.error
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("model", "last_event"),
    [(GEMINI, "STOP"), (OPENAI, "response.completed"), (CLAUDE, "message_delta"), (LOCAL, "finish_reason")],
)
def test_a_stream_that_ends_early_runs_no_call_and_is_repeated(model, last_event, provider, run):
    cut = Say("Adding.", [("fail", {}), ("fail", {})], cut_before=last_event)
    provider.expect(cut, Say("Adding.", [SUM]), Say("42"))

    job = run(model)

    assert job.result.ok and len(job.of("step_retry")) == 1
    assert [event.name for event in job.of("tool_call")] == ["sum_numbers"]
    assert job.text(1) == "Adding."


def test_a_request_that_no_wait_would_make_fit_is_not_retried(provider, run):
    words = "Request too large for the model on tokens per min: Limit 300, Requested 900."
    provider.expect(http_error(429, words, code="rate_limit_exceeded"), Say("Done."))

    assert "Limit 300" in run(OPENAI).result.error and len(provider.requests) == 1
