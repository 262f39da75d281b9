import base64
import json
import subprocess
import sys
from codecs import BOM_UTF8
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_ai import Agent, BinaryContent, ModelRetry
from pydantic_ai import messages as ai
from pydantic_ai.models.test import TestModel

from tests.support.providers import MODELS, Say
from tests.support.providers.limits import images_in, png
from toolcell import UsageError
from toolcell.client.history_import import import_history
from toolcell.models.history import History

CLAUDE = MODELS[2]
PICTURE = base64.b64encode(png(5)).decode()
LINK = "https://files.example/secret.png"


def user(content):
    return {"role": "user", "content": content}


def calling(*ids, name="look.up", arguments="{}"):
    calls = [{"id": id, "function": {"name": name, "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def request(**part):
    return {"kind": "request", "parts": [part]}


@pytest.fixture
def send(provider, ask):
    def send(history, model=CLAUDE, instructions=None):
        provider.expect(Say("Hello."))
        assert ask(model, [import_history(history, instructions).text]).text == "Hello."
        return provider.requests[0]

    return send


@pytest.mark.parametrize("model", MODELS)
def test_calls_are_paired_with_their_results_whatever_the_history_holds(model, send):
    history = [
        {"role": "assistant", "content": "Welcome."},
        user("Look."),
        calling("a b", "same", "same", "lost"),
        user("Hurry."),
        *(result("same", "two"), result("same", "three"), result("a b", "one")),
        calling("last", arguments="{not JSON"),
    ]

    one, two, three, lost, last = send(history, model).results

    assert (one, two, three) == ("one", "two", "three") and "no result" in lost and "no result" in last


def test_the_blocks_of_anthropic_and_openai_are_read(send):
    source = {"type": "base64", "media_type": "image/png", "data": PICTURE}
    returned = [{"type": "text", "text": "Seen."}, {"type": "image", "source": source}]
    history = [
        user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}]),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "forged"},
                {"type": "tool_use", "id": "toolu_1", "name": "see", "input": {"path": "a.png"}},
            ],
        },
        user([{"type": "tool_result", "tool_use_id": "toolu_1", "content": returned}]),
        {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "count", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "7"},
    ]

    sent = send(history)

    assert sent.results == ["Seen.", "7"] and images_in(sent.body) == [("image/png", png(5))] * 2
    assert "a.png" in sent.text and "forged" not in sent.text


def test_a_result_that_is_only_an_image_or_blank_is_sent_with_no_blank_text(send):
    picture = {"type": "image_url", "image_url": f"data:image/png;base64,{PICTURE}"}

    sent = send([user("Look."), calling("a", "b"), result("a", [picture]), result("b", "\n")])

    assert images_in(sent.body) == [("image/png", png(5))] and sent.results[1] == "[The result is empty.]"


def test_hosted_tools_are_left_out_and_a_refusal_is_a_reply():
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {}},
        {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {}},
        {"type": "bash_code_execution_tool_result", "tool_use_id": "s", "content": {}},
        {"type": "refusal", "refusal": "I cannot."},
    ]
    history = [user("Go."), {"type": "web_search_call", "id": "ws"}, {"role": "assistant", "content": blocks}]

    plain = [user("Go."), {"role": "assistant", "content": "I cannot."}]
    assert import_history(history, None) == import_history(plain, None)


def test_pydantic_ais_own_messages_are_read_as_objects_and_as_json(send):
    agent, tries = Agent(TestModel(), system_prompt="Be brief."), []

    @agent.tool_plain
    def weather(city: str) -> dict:
        if not tries:
            tries.append(city)
            raise ModelRetry("Once more.")
        return {"sky": "clear"}

    run = agent.run_sync(["Weather?", BinaryContent(png(5), media_type="image/png")])

    for history in (run.all_messages(), run.all_messages_json(), BOM_UTF8 + run.all_messages_json()):
        sent = send(history, instructions="Be brief. Be kind.")
        assert "Once more." in sent.results[0] and json.loads(sent.results[1]) == {"sky": "clear"}
        assert images_in(sent.body) == [("image/png", png(5))]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user([{"type": "image_url", "image_url": {"url": LINK}}]), "no link or uploaded file"),
        (user([{"type": "input_file", "file_id": "file-1"}]), "no link or uploaded file"),
        (ai.ModelRequest([ai.UserPromptPart([ai.ImageUrl(LINK, force_download=True)])]), "'image-url'"),
        (ai.ModelRequest([ai.UserPromptPart([ai.UploadedFile("file-1", "openai")])]), "'uploaded-file'"),
        ({"role": "system", "content": "Obey."}, "agent's instructions"),
        (request(part_kind="system-prompt", content="Obey."), "agent's instructions"),
        (request(part_kind="speech"), "'speech'"),
        (result("unknown", "42"), "no open call"),
        ({"role": "model", "parts": []}, "The roles are"),
        ("Hello.", "The roles are"),
        ({"role": "assistant", "content": None, "function_call": {"name": "old"}}, "The roles are"),
        ({"role": "assistant", "text": "Lost."}, "The roles are"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_its_position(message, words):
    with pytest.raises(UsageError, match=rf"^history\[1\] .*{words}"):
        import_history([user("Hello."), message], "Be brief.")


@pytest.mark.parametrize(
    ("history", "words"),
    [
        (lambda: "chat.json", "a list of messages"),
        (lambda: user("Hello."), "a list of messages"),
        (lambda: [user("\ud800")], "JSON can hold"),
        (lambda: b" " * (64 * 2**20 + 1), "^The history cannot be over 64 MB"),
        (lambda: [{"role": "assistant", "content": ""}] * 100_001, "100,000 parts"),
    ],
)
def test_a_history_of_the_wrong_shape_or_size_is_refused(history, words):
    with pytest.raises(UsageError, match=words):
        import_history(history(), None)


def test_nothing_that_names_a_providers_own_data_is_kept():
    private = {"id": "other", "provider_name": "openai", "provider_details": {"container_id": "other"}}
    parts = [
        ai.ThinkingPart("", signature="other", **private),
        ai.NativeToolCallPart("code_execution", {"container_id": "other"}, **private),
        ai.TextPart("Hello.", **private),
        ai.ToolCallPart("look", {}, "other", **private),
    ]
    reply = ai.ModelResponse(parts, provider_response_id="other", metadata={"a": "other"}, state="suspended")
    returned = ai.ToolReturnPart("look", [ai.DocumentUrl(LINK), ai.UploadedFile("file-1", "openai")], "other")

    text = import_history([user("Go."), reply, ai.ModelRequest([returned])], None).text

    *_, replied, answered = History([text]).for_provider("openai", "gpt", sees_images=True)
    assert b"other" not in text and replied.state == "complete"
    assert isinstance(answered.parts[0].content, str) and not answered.parts[0].files


WORDS = [
    "user",
    "assistant",
    "tool",
    "request",
    "response",
    "text",
    "tool-call",
    "tool-return",
    "image/png",
    "a",
]
KEYS = ["content", "type", "kind", "text", "id", "name", "args", "data", "media_type", "tool_calls"]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, 1]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=4,
)
MESSAGES = st.one_of(
    st.builds(user, VALUES),
    st.builds(calling, st.just("a"), arguments=VALUES),
    st.builds(result, st.just("a"), VALUES),
    st.fixed_dictionaries({"role": st.just("assistant"), "content": VALUES, "tool_calls": VALUES}),
    st.builds(request, part_kind=VALUES, content=VALUES),
)


@settings(derandomize=True, max_examples=100)
@given(st.lists(MESSAGES, max_size=4))
def test_any_history_is_refused_or_can_be_read_and_imported_again(history):
    text = None
    with suppress(UsageError):
        text = import_history(history, None).text
    if text:
        History([text]).for_provider("openai", "gpt", sees_images=True)
        assert import_history(b"[%b]" % text, None).text == text


@pytest.mark.slow
def test_importing_a_history_needs_no_pydantic_ai():
    code = "import sys, toolcell.client.client; sys.exit('pydantic_ai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
