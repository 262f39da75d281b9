"""Our tools in other people's loops, with the real SDKs and the loopback server in the provider's place."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider

from tests.support.components import PROJECT
from tests.support.providers import KEY, ProviderServer, Say
from tests.support.stack import eventually
from toolcell import AsyncClient
from toolcell.schemas.portable import inline_references

ORDER = {"lines": [{"item": "tea", "count": 2}, {"item": "cup"}], "speed": "fast"}
PLACED = {"items": 3, "speed": "fast", "note": None}


@pytest.fixture(scope="module")
def provider():
    with ProviderServer() as server:
        yield server


@pytest.fixture(scope="module")
def shop(client, shop_path):
    return client.load(shop_path)


def ask_openai(url, tools):
    from openai import OpenAI

    with OpenAI(base_url=f"{url}/v1", api_key=KEY) as sdk:
        reply = sdk.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "Go."}], tools=tools
        )
    [call] = reply.choices[0].message.tool_calls
    return call.function.name, call.function.arguments


def ask_responses(url, tools):
    from openai import OpenAI

    with OpenAI(base_url=f"{url}/v1", api_key=KEY) as sdk:
        call = sdk.responses.create(
            model="m", input=[{"role": "user", "content": "Go."}], tools=tools
        ).output[-1]
    return call.name, call.arguments


def ask_anthropic(url, tools):
    from anthropic import Anthropic

    with Anthropic(base_url=url, api_key=KEY) as sdk:
        messages = [{"role": "user", "content": [{"type": "text", "text": "Go."}]}]
        call = sdk.messages.create(model="m", max_tokens=100, messages=messages, tools=tools).content[-1]
    return call.name, call.input


def ask_gemini(url, tools):
    from google import genai

    with genai.Client(api_key=KEY, http_options={"base_url": url}) as sdk:
        [call] = sdk.models.generate_content(
            model="m", contents="Go.", config={"tools": tools}
        ).function_calls
    return call.name, call.args


@pytest.mark.parametrize(
    ("format", "ask"),
    [
        ("openai", ask_openai),
        ("openai-responses", ask_responses),
        ("anthropic", ask_anthropic),
        ("gemini", ask_gemini),
    ],
)
@pytest.mark.slow
def test_an_sdk_sends_our_schemas_and_its_call_runs_as_it_came(shop, provider, format, ask):
    provider.expect(Say(calls=[("shop_order", ORDER)]))
    assert shop.call(*ask(provider.url, shop.schemas(format))).output == PLACED
    own = shop.tools[0].parameters
    assert (
        json.dumps((inline_references(own) if format == "openai" else own)["properties"])
        in provider.requests[0].text
    )


def test_functions_return_the_text_for_the_model(shop):
    order, whoami, refund = shop.only("shop.order", "whoami", "refund").functions()
    assert json.loads(order(ORDER["lines"], speed="fast")) == PLACED
    assert "Nobody is signed in" in whoami()
    assert "approval" in refund(7)

    whoami, refund = shop.only("whoami", "refund").functions(context={"customer": "c-1"}, approved=True)
    assert (whoami(), refund(7)) == ("c-1", "refunded 7")


def test_an_async_toolset_gives_a_pydantic_ai_agent_async_functions(stack, shop):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def model(messages, _):
        if len(messages) == 1:
            return ModelResponse(parts=[ToolCallPart("shop_order", ORDER)])
        return ModelResponse(parts=[TextPart(messages[-1].parts[0].content)])

    async def run():
        async with AsyncClient(settings=stack.settings()) as client:
            tools = await client.toolset(shop.id)
            return await Agent(FunctionModel(model), tools=tools.functions()).run("Go.")

    assert json.loads(asyncio.run(run()).output) == PLACED


def test_the_callers_span_is_the_parent_of_ours(shop, collector):
    [whoami] = shop.only("whoami").functions()
    with TracerProvider().get_tracer("caller").start_as_current_span("my loop") as span:
        whoami()

    def children():
        parent = span.context.span_id.to_bytes(8)
        return [each for each in collector.spans if each.parent_span_id == parent]

    [ours] = eventually(children)
    assert (ours.name, int.from_bytes(ours.trace_id)) == ("execute_tool whoami", span.context.trace_id)


def run_example(name, env):
    command = [sys.executable, PROJECT / "examples" / f"{name}.py"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["openai_loop", "pydantic_ai_agent"])
@pytest.mark.slow
def test_the_examples_of_other_loops(stack, provider, name):
    calls = [
        ("get_temperature", {"city": "Oslo"}),
        ("get_temperature", {"city": "Cairo", "unit": "fahrenheit"}),
    ]
    provider.expect(Say(calls=calls), lambda request: Say(" | ".join(request.results)))
    printed = run_example(name, stack.env | provider.env)
    assert printed == "5 degrees celsius in Oslo | 86 degrees fahrenheit in Cairo\n"


@pytest.mark.slow
def test_the_example_runs_a_published_mcp_server_in_a_job(stack):
    assert run_example("mcp_time_server", stack.env) == "Tokyo is at +9.0h.\n"
