"""Tokens and cost, from each provider's own way of counting."""

import json
import re

import pytest

from tests.support.providers import Raw, Say, anthropic, chat, gemini, responses
from tests.support.providers.recordings import interactions, recording_names
from toolcell_runtime.prices import Price

CLAUDE, GPT, GEMINI = "anthropic:claude-sonnet-4-6", "openai:gpt-6.2-sol", "google:gemini-3.8-flash"
CACHED_CLAUDE = {"input_tokens": 100, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200}


def counted(protocol, usage, **fields):
    return Raw(
        protocol.whole(Say("Hello.")) | {"usageMetadata" if protocol is gemini else "usage": usage} | fields
    )


def tokens(usage):
    return usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.thinking_tokens


@pytest.mark.parametrize(
    ("model", "protocol", "usage", "expected", "microdollars"),
    [
        (
            CLAUDE,
            anthropic,
            {**CACHED_CLAUDE, "output_tokens": 50},
            (1300, 1000, 50, 0),
            100 * 3 + 1000 * 0.3 + 200 * 3.75 + 50 * 15,
        ),
        (  # Over 272,000 tokens of input, cached or not, every rate is higher.
            GPT,
            responses,
            {
                "input_tokens": 272_100,
                "input_tokens_details": {"cached_tokens": 272_000},
                "output_tokens": 50,
            },
            (272_100, 272_000, 50, 0),
            100 * 4 + 272_000 * 0.2 + 50 * 15,
        ),
        (
            GPT,
            responses,
            {
                "input_tokens": 1100,
                "input_tokens_details": {"cached_tokens": 1000},
                "output_tokens": 50,
                "output_tokens_details": {"reasoning_tokens": 30},
            },
            (1100, 1000, 50, 30),
            100 * 2 + 1000 * 0.1 + 50 * 10,
        ),
        (
            GEMINI,
            gemini,
            {
                "promptTokenCount": 1100,
                "cachedContentTokenCount": 1000,
                "candidatesTokenCount": 20,
                "thoughtsTokenCount": 30,
            },
            (1100, 1000, 50, 30),
            100 * 1.5 + 1000 * 0.15 + 50 * 7.5,
        ),
    ],
)
def test_each_kind_of_token_has_its_own_rate(model, protocol, usage, expected, microdollars, provider, ask):
    provider.expect(counted(protocol, usage))

    usage = ask(model).usage

    assert tokens(usage) == expected and usage.cost == pytest.approx(microdollars / 1e6)


@pytest.mark.parametrize("folder", ["anthropic", "gemini", "openai_responses"])
def test_recorded_replies_are_counted_as_their_providers_counted_them(folder, provider, ask):
    checked = 0
    for one in (one for name in recording_names() if name.startswith(folder) for one in interactions(name)):
        body = one["response"]["body"]
        text = body if isinstance(body, str) else json.dumps(body)
        if one["response"]["status"] != 200 or not re.search("output_tokens|candidatesTokenCount", text):
            continue

        def last(*fields, text=text):
            return sum(int(["0", *re.findall(rf'"{field}": ?(\d+)', text)][-1]) for field in fields)

        cached = last("cache_read_input_tokens", "cached_tokens", "cachedContentTokenCount")
        thinking = last("reasoning_tokens", "thinking_tokens", "thoughtsTokenCount")
        input = last("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        input += last("promptTokenCount", "toolUsePromptTokenCount")
        output = last("output_tokens", "candidatesTokenCount", "thoughtsTokenCount")
        provider.expect(Raw(body))

        usage = ask({"anthropic": CLAUDE, "gemini": GEMINI, "openai_responses": GPT}[folder]).usage

        assert tokens(usage) == (input, cached, output, thinking) and usage.cost > 0
        checked += 1
    assert checked > 5


@pytest.mark.parametrize(
    "model",
    ["ollama:gpt-5", "vllm:gpt-oss-120b", "openai-chat:gpt-5", "openai:gpt-oss-120b", "openai:unheard-of"],
)
def test_a_self_hosted_or_unknown_model_has_no_cost(model, provider, ask):
    protocol = responses if model.startswith("openai:") else chat
    provider.expect(Raw(protocol.whole(Say("Hello.")) | {"model": model.partition(":")[2]}))

    usage = ask(model).usage

    assert usage.total_tokens == 15 and usage.cost is None


def test_the_operators_price_comes_first(provider, ask):
    provider.expect(counted(anthropic, {**CACHED_CLAUDE, "output_tokens": 50}))

    usage = ask(CLAUDE, price=Price(input=2, output=4, cache_read=1)).usage

    assert usage.cost == pytest.approx((300 * 2 + 1000 * 1 + 50 * 4) / 1e6)


def test_a_reply_with_no_count_is_not_taken_to_be_free(provider, ask):
    provider.expect(counted(chat, None))

    assert ask("llamacpp:local", price=Price(input=2, output=4)).usage.cost is None
