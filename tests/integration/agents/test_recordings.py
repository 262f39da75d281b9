"""Real providers' replies, replayed through the real SDKs into real sandboxes."""

import json
import re
from functools import partial

import pytest

from tests.support.providers import Raw, Say, recordings
from tests.support.providers.ended import Ended
from tests.support.providers.protocol import Rejected
from tests.support.providers.recordings import interactions, recorded_replies, recording_names
from tests.support.providers.server import protocol_of
from toolcell import Agent, hosted_tool

PROVIDERS = {
    "gemini": "google",
    "anthropic": "anthropic",
    "openai_responses": "openai",
    "openai_chat": "openai-chat",
}

# The calls that each recording makes, and words near the end of its last answer.
ANSWERS = {
    "anthropic/parallel_calls": (["retrieve_entity_info"] * 4, "youngest among the four"),
    "anthropic/pause_turn": ([], "from February 2026"),
    "anthropic/stream_thinking": ([], "when crossing streets"),
    "anthropic/stream_tool_use": (["get_exchange_rate"], "throughout the day"),
    "anthropic/stream_web_search": ([], "pleasant day in San Francisco"),
    "anthropic/thinking_tool_loop": (["get_user_country"], "cultural center of Mexico"),
    "anthropic/tool_loop": (["get_weather"], "a beautiful day"),
    "gemini/choice_none": ([], "rest of the day"),
    "gemini/parallel_calls": (["generate_topic"] * 6, "It caused a revolution"),
    "gemini/stream_thought_signature": (["get_country"], "is Mexico City"),
    "gemini/stream_tool_loop": (["get_capital", "get_temperature"], "Paris is 30°C"),
    "gemini/stream_web_search": ([], "at 10 to 15 mph"),
    "gemini/tool_loop": (["get_weather"], "temperature of 22C"),
    "gemini/web_search": ([], "humidity is around 94%"),
    "gemini/web_search_with_functions": (["calculator"], "30% chance of precipitation"),
    "openai_chat/compatible_empty_call_id": (["get_current_time"], "time is Noon"),
    "openai_chat/error_tool_use_failed_groq": (["get_something_by_name"], "The second call succeeded"),
    "openai_chat/stream_parallel_calls": (["get_country", "get_product_name", "get_weather"], "Mexico City"),
    "openai_chat/stream_tool_loop": (["get_capital"], "the UK is London"),
    "openai_chat/tool_loop": (["get_weather"], "weather for another city"),
    "openai_responses/error_reasoning_item_orphaned": ([], "tailor this to you"),
    "openai_responses/reasoning_tool_loop": (["update_plan"], "curl under starlight"),
    "openai_responses/stream_tool_loop": (["get_capital"], "France is Paris"),
    "openai_responses/stream_web_search": ([], "Showers return midweek"),
    "openai_responses/tool_loop": (["get_weather"], "sunny in Paris"),
    "openai_responses/web_search": ([], "(14°C) tonight"),
}
FORCED = {
    "anthropic/choice_specific": "get_weather",
    "gemini/choice_required": "required",
    "gemini/choice_specific": "get_weather",
    "openai_chat/choice_specific": "get_weather",
}
FAILURES = {
    "anthropic/error_unknown_model": ("error", "Did you mean 'anthropic:claude-sonnet-"),
    "gemini/error_unknown_model": ("error", "Did you mean 'google:gemini-3."),
    "gemini/max_tokens_empty": ("truncated", "MAX_TOKENS"),
    "gemini/prompt_blocked": ("blocked", "The provider blocked"),
    "gemini/safety_block": ("blocked", "SAFETY"),
    "openai_chat/error_unknown_model": ("error", "`gpt-5.2-proo` does not exist"),
    "openai_responses/error_400": ("error", "Invalid 'temperature'"),
}
RATE_LIMITED = "openai_chat/error_429_openrouter"
SIGNATURE = re.compile(r'"(?:thoughtSignature|signature|encrypted_content)": ?"([^"]+)"')


@pytest.fixture(scope="module")
def recorded_tools(client, tmp_path_factory):
    names = sorted({name for calls, _ in ANSWERS.values() for name in calls})
    path = tmp_path_factory.mktemp("recorded") / "tools.py"
    template = "@tool(json_schema={{'type': 'object'}})\ndef {0}(**given):\n    return '{0} ran'\n"
    path.write_text("from toolcell import tool\n" + "".join(map(template.format, names)))
    return client.load(path)


@pytest.fixture
def replay(client, provider, recorded_tools):
    def replay(name, *more_replies, **options):
        """Run jobs, each after the last, for as long as the recording has replies."""
        request = interactions(name)[0]["request"]
        body, declared = request["body"], json.dumps(request["body"].get("tools"))
        model = body.get("model") or re.search(r"models/(.+):", request["path"])[1]
        tools = [recorded_tools] * ("search" not in name or "functions" in name)
        tools += [hosted_tool("web_search")] * bool(re.search("web_search|googleSearch", declared))
        if "final_result" in declared:
            options["output_type"] = {"type": "object", "minProperties": 1}
        agent = Agent(f"{PROVIDERS[name.partition('/')[0]]}:{model}", tools=tools, **options)
        provider.expect(*recorded_replies(name), *more_replies)
        jobs = []
        while provider.replies and len(jobs) < 3:
            jobs.append(Ended(client.submit(agent, "Go on.", after=jobs[-1] if jobs else None)))
        assert not provider.replies
        return jobs

    return replay


def test_every_recording_is_replayed():
    assert sorted([*ANSWERS, *FORCED, *FAILURES, RATE_LIMITED]) == recording_names()


@pytest.mark.parametrize("name", ANSWERS)
def test_a_recording_runs_its_calls_and_gives_its_answer(name, replay, provider):
    calls, words = ANSWERS[name]

    *_, job = replay(name, tool_choice="none" if name.endswith("none") else "auto")

    assert job.result.ok and words in job.result.text
    assert job.result.output or job.text(job.of("step")[-1].step) == job.result.text
    assert job.result.usage.output_tokens > 0
    assert provider.requests[-1].results == [f"{call} ran" for call in calls]
    resent = provider.requests[-1].text.replace("-", "+").replace("_", "/")
    for reply in provider.sent[:-1]:
        signatures = [one.replace("-", "+").replace("_", "/") for one in SIGNATURE.findall(reply)]
        assert not signatures or any(signature in resent for signature in signatures)


@pytest.mark.parametrize("name", FORCED)
def test_a_recorded_forced_call_runs(name, replay):
    [job] = replay(name, tool_choice=FORCED[name], max_steps=1)

    assert [event.result.output for event in job.of("tool_result")] == ["get_weather ran"]
    assert job.result.finish_reason == "max_steps"


@pytest.mark.parametrize("name", FAILURES)
def test_a_recorded_failure_has_its_reason_and_the_providers_words(name, replay):
    reason, words = FAILURES[name]

    [job] = replay(name)

    assert job.result.finish_reason == reason and words in job.result.error


def test_a_recorded_rate_limit_is_waited_out(replay, monkeypatch):
    # The recording has no headers, and with none the waits would add up to several seconds.
    monkeypatch.setattr(recordings, "Raw", partial(Raw, headers={"retry-after": "0"}))

    [job] = replay(RATE_LIMITED, Say("At last."))

    assert job.result.text == "At last." and len(job.of("step_retry")) == 3


def test_a_paused_turn_is_sent_back_last_with_nothing_added(replay, provider):
    replay("anthropic/pause_turn")

    ours, theirs = provider.requests[1].body, interactions("anthropic/pause_turn")[1]["request"]["body"]
    assert [message["role"] for message in ours["messages"]] == ["user", "assistant"]
    assert _block_types(ours) == _block_types(theirs)


@pytest.mark.parametrize("max_steps", [1, 2])
def test_a_conversation_goes_on_after_a_paused_turn_finished_or_not(max_steps, client, provider):
    provider.expect(*recorded_replies("anthropic/pause_turn")[:max_steps], Say("Yes."))
    agent = Agent("anthropic:claude-sonnet-4-6", tools=[hosted_tool("web_search")], max_steps=max_steps)

    first = Ended(client.submit(agent, "Search."))

    assert Ended(client.submit(agent, "Are you there?", after=first)).result.text == "Yes."


def test_the_server_accepts_the_requests_that_the_providers_accepted_and_no_others():
    for name in recording_names():
        sent = []
        for one in interactions(name):
            request, response = one["request"], one["response"]
            rejection = _rejection(request["path"], request["body"], sent)
            if response["status"] == 200:
                assert rejection is None, name
            elif "required following item" in json.dumps(response):
                assert "required following item" in rejection
            sent.append(
                response["body"] if isinstance(response["body"], str) else json.dumps(response["body"])
            )


def _split_results(turns, key):
    turns[-1:] = [{**turns[-1], key: [part]} for part in turns[-1][key]]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("gemini/parallel_calls", lambda body: body["contents"].pop()),
        ("gemini/parallel_calls", lambda body: _split_results(body["contents"], "parts")),
        ("gemini/parallel_calls", lambda body: body["contents"][1]["parts"][0].pop("thoughtSignature")),
        ("anthropic/parallel_calls", lambda body: body["messages"][-1]["content"].pop()),
        ("anthropic/thinking_tool_loop", lambda body: body["messages"][1]["content"].pop(0)),
        ("openai_responses/reasoning_tool_loop", lambda body: body["input"].pop()),
        ("openai_responses/reasoning_tool_loop", lambda body: body["input"].pop(1)),
        ("openai_chat/stream_parallel_calls", lambda body: body["messages"].pop()),
    ],
)
def test_the_server_rejects_an_unanswered_call_split_results_and_a_lost_signature(name, spoil):
    first, second = interactions(name)[:2]
    spoil(second["request"]["body"])

    assert _rejection(
        second["request"]["path"], second["request"]["body"], [json.dumps(first["response"]["body"])]
    )


def _rejection(path, body, sent):
    try:
        return protocol_of(path).check(path, body, sent)
    except Rejected as rejection:
        return str(rejection)


def _block_types(body):
    return [block["type"] for block in body["messages"][-1]["content"]]
