"""Every provider by name, through its real SDK."""

import inspect
import json
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.providers import infer_provider_class

from tests.support.providers import Raw, Say, chat, http_error
from tests.support.providers.clouds import CloudServer, key_in
from tests.support.providers.limits import png
from tests.support.providers.protocol import data
from tests.support.providers.window import OVERFLOWS
from toolcell import Agent, UsageError
from toolcell.loop.rules import check_model_allowed
from toolcell.models import direct, providers
from toolcell.models.catalog import PROVIDERS, WITHHELD
from toolcell.models.exchange import OfferedTool
from toolcell_proto.calls import CallResult, Image

AZURE = "azure:gpt-5"
BEDROCK = "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"
VERTEX = "google-cloud:gemini-3.8-flash"
OPENROUTER = "openrouter:anthropic/claude-sonnet-4.5"
each_cloud = pytest.mark.parametrize("model", [AZURE, "azure-responses:gpt-5", BEDROCK, VERTEX, OPENROUTER])
GIF = b"GIF89a\x01\0\x01\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02\x44\x01\0;"
TOOLS = [OfferedTool("add", "Adds.", {"type": "object", "properties": {"a": {"type": "integer"}}})]


@pytest.fixture(scope="module")
def loopback(tmp_path_factory):
    with CloudServer(tmp_path_factory.mktemp("clouds")) as server:
        yield server


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """An SDK that ignored its endpoint must fail, and not reach a real host or this machine's logins."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *rest, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"An SDK reached for {host}."
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def unshared():
    """For a test that changes a variable which an SDK reads for itself."""
    providers._shared_provider.cache_clear()
    yield
    providers._shared_provider.cache_clear()


@each_cloud
def test_a_cloud_runs_a_tool_loop_on_one_connection_and_has_a_price(model, provider, ask):
    provider.expect(Say("Let me see.", [("add", {"a": 1})]), Say("It is 42."))
    stored = []

    first = ask(model, stored, tools=TOOLS)
    second = ask(model, stored, [CallResult(output="forty-two")], tools=TOOLS)

    assert [(call.name, json.loads(call.arguments)) for call in first.calls] == [("add", {"a": 1})]
    assert second.text == "It is 42." and "forty-two" in provider.requests[1].text
    assert second.usage.output_tokens == 5 and second.usage.cost > 0
    assert len(provider.client_ports) == 1


@each_cloud
@pytest.mark.parametrize(
    ("status", "kind", "transient"),
    [(429, "Throttling", True), (503, "ServiceUnavailable", True), (403, "AccessDenied", False)],
)
def test_a_fault_is_classed_and_no_sdk_retries_it(model, status, kind, transient, provider, ask):
    variable = PROVIDERS[model.partition(":")[0]].key_variables[0]
    provider.expect(http_error(status, f"No: {key_in(variable)}", {"x-amzn-errortype": f"{kind}Exception"}))

    fault = ask(model)

    assert (fault.transient, fault.rate_limited, len(provider.requests)) == (transient, status == 429, 1)
    assert f"No: [{variable}]" in fault.message


@pytest.mark.parametrize("model", [AZURE, BEDROCK, OPENROUTER])
def test_a_stream_that_is_cut_in_a_call_is_a_transient_fault(model, provider, ask):
    provider.expect(Say(calls=[("add", {"a": 1, "rest": "unsent"})], cut_before="unsent"))

    assert ask(model, tools=TOOLS).transient


@pytest.mark.parametrize("name", ["cohere", "groq", "mistral"])
def test_a_reply_with_no_finish_reason_is_not_taken_for_whole(name):
    """These SDKs are not installed. This is what they give for a stream that was cut."""
    with pytest.raises(ModelAPIError, match="ended early"):
        direct._ending(ModelResponse([TextPart("One two")], provider_name=name))


@pytest.mark.parametrize(
    ("model", "images", "sent"),
    [(BEDROCK, [png(side) for side in range(1, 22)], 20), (VERTEX, [png(1), GIF], 1)],
)
def test_a_cloud_is_sent_only_the_images_that_it_takes(model, images, sent, provider, ask):
    provider.expect(Say(calls=[("add", {})]), Say("Seen."))
    stored = []
    ask(model, stored, tools=TOOLS)

    ask(model, stored, [CallResult(images=[Image(data=each) for each in images])], tools=TOOLS)

    assert len(re.findall('"image":|"inline_?[dD]ata":', provider.requests[1].text)) == sent


@pytest.mark.parametrize(("model", "mark"), [(BEDROCK, "cachePoint"), (OPENROUTER, "cache_control")])
def test_claude_caches_a_tool_loop_wherever_it_is_served(model, mark, provider, ask):
    provider.expect(Say("Done."), Say("Done."))

    ask(model, tools=TOOLS)
    ask(model)

    assert [mark in request.text for request in provider.requests] == [True, False]


def test_bedrock_is_sent_no_blank_result(provider, ask):
    provider.expect(Say(calls=[("add", {})]), Say("Done."))
    stored = []
    ask(BEDROCK, stored, tools=TOOLS)

    ask(BEDROCK, stored, [CallResult(output="")], tools=TOOLS)

    assert "[The result is empty.]" in provider.requests[1].text


def invalid(message):
    return http_error(400, message, {"x-amzn-errortype": "ValidationException"})


UPSTREAM = {"raw": json.dumps(OVERFLOWS["anthropic"][1].body), "provider_name": "Anthropic"}


@pytest.mark.parametrize(
    ("model", "refusal"),
    [
        *OVERFLOWS.values(),
        (AZURE, OVERFLOWS["azure"][1]),
        ("azure-responses:gpt-5", OVERFLOWS["openai responses, failed response"][1]),
        (VERTEX, OVERFLOWS["gemini"][1]),
        (BEDROCK, invalid("Input is too long for requested model.")),
        (BEDROCK, invalid("The model returned the following errors: prompt is too long: 208000 tokens")),
        (BEDROCK, invalid("too many total text bytes: 17929476 > 16000000")),
        (BEDROCK, Say("I was saying", ending="model_context_window_exceeded")),
        (OPENROUTER, OVERFLOWS["openrouter"][1]),
        (OPENROUTER, Raw(data(OVERFLOWS["openrouter"][1].body))),
        (OPENROUTER, http_error(400, "Provider returned error", metadata=UPSTREAM)),
    ],
)
def test_an_overflow_is_recognised_through_each_sdk(model, refusal, provider, ask):
    provider.expect(refusal)

    assert (outcome := ask(model)).overflow, outcome


@pytest.mark.slow
def test_bedrock_serves_many_steps_at_once_and_keeps_their_connections(provider, ask):
    steps = 48
    all_arrived = threading.Barrier(steps, timeout=20)

    def reply(_):
        all_arrived.wait()
        return Say("Hello.")

    provider.expect(Say("Built."))
    ask(BEDROCK)
    provider.expect(*[reply] * steps * 2)
    with ThreadPoolExecutor(steps) as pool:
        for _ in range(2):
            assert {outcome.text for outcome in pool.map(ask, [BEDROCK] * steps)} == {"Hello."}

    assert len(provider.client_ports) == steps


# These need a package that the tests lack, or a protocol that the loopback server does.
UNTRIED = ("cohere", "groq", "huggingface", "mistral", "xai", "google-interactions", "completion", "scripted")
NAMES = {"bedrock-mantle": "openai.gpt-oss-120b", "bedrock": "amazon.nova-pro-v1:0", "openrouter": "a/b"}


@pytest.mark.slow
def test_each_provider_is_sent_its_own_key_and_no_other(provider, ask, monkeypatch, unshared):
    for variable in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(variable, key_in(variable))
    custom = key_in("OPENAI_CUSTOM_HEADERS")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Proxy-Key: {custom}\nAuthorization: Bearer {custom}")
    sent, expected = {}, {}
    for name, entry in PROVIDERS.items():
        if (upstream := name.removeprefix("gateway/")) in UNTRIED:
            continue
        provider.expect(Say("Hello."))
        outcome = ask(f"{name}:{NAMES.get(upstream, 'some-model')}")
        keys = set(re.findall(r"key-in-(\w+)", repr(provider.requests)))
        sent[name] = getattr(outcome, "text", outcome), keys
        expected[name] = "Hello.", {entry.key_variables[0]}
        if entry.url_variable == "OPENAI_BASE_URL":
            expected[name] = "Hello.", {"OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS"}

    assert [(name, sent[name]) for name in sent if sent[name] != expected[name]] == []


def test_bedrock_signs_with_the_operators_access_key(provider, ask, monkeypatch):
    monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDLOOPBACK")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "loopback-secret")
    provider.expect(Say("Hello."))

    usage = ask(BEDROCK).usage

    assert re.search("Credential=AKIDLOOPBACK/.*/us-east-1/", provider.requests[0].headers["authorization"])
    assert (usage.input_tokens, usage.cached_tokens) == (110, 100)
    assert usage.cost == pytest.approx((10 * 3.3 + 100 * 0.33 + 5 * 16.5) / 1e6)


def test_vertex_uses_the_projects_credentials_and_never_geminis_key(provider, ask, monkeypatch, tmp_path):
    login = dict.fromkeys(("client_id", "client_secret", "refresh_token", "token"), "loopback")
    path = tmp_path / "credentials.json"
    path.write_text(json.dumps({"type": "authorized_user", "expiry": "2999-01-01T00:00:00Z", **login}))
    monkeypatch.delenv("GOOGLE_CLOUD_API_KEY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    provider.expect(Say("Hello."))

    assert ask(VERTEX).text == "Hello."

    [request] = provider.requests
    assert "/projects/shop/" in request.path and request.headers["authorization"] == "Bearer loopback"
    assert "key-in" not in repr(request)


def test_what_openrouter_says_it_charged_is_the_cost(provider, ask):
    reply = chat.whole(Say("Hello."))
    reply["usage"]["cost"] = 0.25
    provider.expect(Raw(reply))

    assert ask(OPENROUTER).usage.cost == 0.25


@pytest.mark.parametrize(
    ("model", "unset", "named"),
    [
        (AZURE, "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_API_KEY"),
        (AZURE, "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_ENDPOINT"),
        (AZURE, "OPENAI_API_VERSION", "OPENAI_API_VERSION"),
        (BEDROCK, "AWS_REGION", "AWS_REGION"),
        (BEDROCK, "AWS_BEARER_TOKEN_BEDROCK", "AWS_BEARER_TOKEN_BEDROCK"),
        (VERTEX, "GOOGLE_CLOUD_API_KEY", "GOOGLE_CLOUD_PROJECT"),
        (OPENROUTER, "OPENROUTER_API_KEY", "OPENROUTER_API_KEY"),
        ("litellm:any", "LITELLM_BASE_URL", "LITELLM_BASE_URL"),
    ],
)
def test_a_missing_variable_is_named(model, unset, named, provider, ask, monkeypatch, unshared):
    monkeypatch.delenv(unset)

    fault = ask(model)

    assert named in fault.message and not fault.transient and not provider.requests


def test_a_missing_package_names_its_extra(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "groq", None)

    assert 'pip install "pydantic-ai-slim[groq]"' in ask("groq:any").message


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("bedrok:nova", "Did you mean 'bedrock'"),
        ("google-vertex:gemini", "Did you mean 'google-cloud'"),
        ("gateway/../admin:any", "no model provider"),
        ("claude-agent:any", "outside any sandbox"),
        ("huggingface:http://127.0.0.1:9/v1", "cannot be a model's name"),
        ("azure:gpt/files?x=", "cannot be a model's name"),
        ("google-cloud:gemini:predict", "cannot be a model's name"),
        ("gateway/google-cloud:../other", "cannot be a model's name"),
    ],
)
def test_a_bad_name_is_refused_when_the_agent_is_made(model, words):
    with pytest.raises(UsageError, match=words):
        Agent(model)


@pytest.mark.parametrize(
    "model",
    [
        "bedrock:arn:aws:bedrock:us-east-1:123:application-inference-profile/abc",
        "google-cloud:projects/other/locations/us/endpoints/1",
        "openrouter:a/b@preset/stored",
    ],
)
def test_a_resource_of_an_account_must_be_listed_in_full(model):
    Agent(model)
    check_model_allowed(model, "default", ["*", model])
    with pytest.raises(UsageError, match="list it in full"):
        check_model_allowed(model, "default", ["*"])


def test_the_catalog_has_every_provider_that_pydantic_ai_can_chat_with():
    cases = "".join(re.findall(r"case (.*):", inspect.getsource(infer_provider_class)))
    known = {name for name in re.findall("'(.+?)'", cases) if not name.endswith("-decisions")}
    speech, embeddings = {"deepgram", "elevenlabs", "fishaudio"}, {"sentence-transformers", "voyageai"}

    assert known - {*PROVIDERS, *WITHHELD} == {*speech, *embeddings, "system-one", "typesafe"}


@pytest.mark.slow
def test_naming_a_provider_imports_no_sdk():
    program = f"import sys, toolcell; toolcell.Agent({BEDROCK!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert not {"pydantic_ai", "genai_prices", "boto3", "openai"} & set(modules)
