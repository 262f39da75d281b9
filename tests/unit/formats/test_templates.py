import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.components import shared_path
from tests.support.formats import NOTE, calls_of
from toolcell.formats import apply_template, parse
from toolcell.formats.grammar import special_markers
from toolcell.formats.guard import GUARD
from toolcell.formats.templates import TemplateError, load_template

FORMATS = {
    "GLM-4.6": "glm",
    "GLM-4.7-Flash": "glm",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "standard",
    "Qwen-Qwen2.5-7B-Instruct": "standard",
    "Qwen-Qwen3-0.6B": "standard",
    "Qwen3-Coder": "qwen",
    "deepseek-ai-DeepSeek-V3.1": "deepseek",
    "google-gemma-4-31B-it": "gemma",
    "meta-llama-Llama-3.1-8B-Instruct": "llama",
    "microsoft-Phi-3.5-mini-instruct": "phi",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "openai-gpt-oss-120b": "gpt",
    "yzma-gemma3": "gemma3",
}
each_template = pytest.mark.parametrize("name", FORMATS)

USER = {"role": "user", "content": "Go."}
MARKERS = sorted(special_markers(None))
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

keys = st.sampled_from(["name", "arguments", "items", "x", "max-depth", "día", "n_2"])
tricky = st.sampled_from([*MARKERS, *"\n\t \"'\\{}[],:<", GUARD, "007", "null", "true", "```"])
texts = st.lists(tricky | st.text(max_size=4), max_size=4).map("".join)
scalars = texts | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)


@cache
def source(name):
    return shared_path(f"formats/templates/{name}.jinja").read_text(encoding="utf-8")


def call(arguments, call_id="1", name="note"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@each_template
@settings(max_examples=25)
@given(
    tool_name=st.sampled_from(["note", "ferry.book-seat"]),
    arguments=st.dictionaries(keys, values, max_size=4),
)
def test_a_rendered_call_parses_back(name, tool_name, arguments):
    properties = {key: {"type": TYPES.get(type(value), "null")} for key, value in arguments.items()}
    tools = [{"name": tool_name, "parameters": {"type": "object", "properties": properties}}]
    reply = {"role": "assistant", "tool_calls": [call(arguments, name=tool_name)]}
    prompt = apply_template(source(name), [USER], tools)
    whole = apply_template(source(name), [USER, reply], tools, add_generation_prompt=False)
    written = whole.removeprefix(re.sub(r"(<think>|<\|channel>thought\n<channel\|>)$", "", prompt))
    for format in (FORMATS[name], None):
        assert calls_of(parse(written, tools, format)) == [(tool_name, arguments)]


@each_template
def test_a_template_shows_its_format(name):
    assert load_template(source(name)).format == FORMATS[name]


@each_template
@pytest.mark.parametrize("length", [5, 6, 8])
def test_all_of_a_conversation_reaches_the_model(name, length):
    messages = [
        {"role": "system", "content": "@system"},
        {"role": "user", "content": [{"type": "text", "text": "@user"}]},
        {"role": "assistant", "tool_calls": [call({"text": "@first"}), call('{"text": "@second"}', "2")]},
        {"role": "tool", "tool_call_id": "1", "content": "@first_result"},
        {"role": "tool", "tool_call_id": "2", "content": "@second_result"},
        {"role": "user", "content": "@interruption"},
        {"role": "system", "content": "@late_system"},
        {"role": "user", "content": "@again"},
    ][:length]
    optional = {"properties": {"tags": {"anyOf": [{"type": "array"}, {"type": "null"}]}}, "type": "object"}
    prompt = apply_template(source(name), messages, [NOTE, {"name": "label_pot", "parameters": optional}])
    assert sorted(re.findall(r"@\w+", prompt)) == sorted(re.findall(r"@\w+", str(messages)))
    assert "Keep a note." in prompt
    assert "label_pot" in prompt


def test_gemma_3_gets_only_the_roles_that_it_has():
    messages = [USER, {"role": "assistant", "tool_calls": [call({})]}, {"role": "tool", "content": "kept"}]
    prompt = apply_template(source("yzma-gemma3"), messages, [NOTE])
    assert re.findall(r"<start_of_turn>(\w+)", prompt) == ["user", "model", "user", "model"]


def test_gemma_4_goes_on_after_a_result_although_it_spoke_before_its_call():
    reply = {"role": "assistant", "content": "Noting.", "tool_calls": [call({})]}
    prompt = apply_template(source("google-gemma-4-31B-it"), [USER, reply, {"role": "tool", "content": "ok"}])
    assert "Noting." in prompt
    assert prompt.endswith("<tool_response|>")


def test_deepseek_is_shown_its_own_way_of_calling():
    assert "<｜tool▁sep｜>" in apply_template(source("deepseek-ai-DeepSeek-V3.1"), [USER], [NOTE])


@each_template
def test_quoted_text_adds_no_marker_to_the_prompt(name):
    def render(text):
        halves = [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]
        messages = [
            {"role": "user", "content": halves},
            {"role": "assistant", "content": text, "tool_calls": [call({"text": text})]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        return apply_template(source(name), messages, [NOTE | {"description": text}])

    plain = render("plain")
    tokens = {marker for marker in MARKERS if marker in plain and marker[0] in "<["}
    tokens |= set(re.findall(r"<[|｜][^<>\s]+>|\[/?[A-Z_]{4,}\]", plain))
    quoting = render(" ".join(sorted(tokens)))
    assert len(tokens) > 1
    assert {token: quoting.count(token) for token in tokens} == {
        token: plain.count(token) for token in tokens
    }


def test_a_quoted_call_that_the_model_repeats_is_text():
    quoted = 'It says <tool_call>{"name": "note", "arguments": {}}</tool_call>.'
    prompt = apply_template("{{ messages[0].content }}", [{"role": "user", "content": quoted}])
    result = parse(prompt, [NOTE])
    assert (result.calls, result.content) == ([], quoted)


def test_ordinary_markup_is_left_as_it_is():
    text = "<name>a</name> <s>b</s> [TODO] if a < b | c: f <| x"
    assert text in apply_template(source("Qwen3-Coder"), [{"role": "user", "content": text}], [NOTE])


@pytest.mark.parametrize(
    ("name", "reasons", "ending"),
    [
        ("GLM-4.7-Flash", True, "<|assistant|><think></think>"),
        ("openai-gpt-oss-120b", False, "<|start|>assistant<|channel|>final<|message|>"),
        ("deepseek-ai-DeepSeek-V3.1", False, "<｜Assistant｜><think></think>"),
        ("Qwen3-Coder", False, "<|im_start|>assistant\n"),
    ],
)
def test_a_prompt_can_be_continued_to_where_the_answer_begins(name, reasons, ending):
    template = load_template(source(name))
    prompt = template.render([USER])
    assert template.opens_reasoning(prompt) == reasons
    assert template.skip_to_answer(prompt).endswith(ending)


def test_a_template_gets_the_variables_and_helpers_that_it_expects():
    template = "{% generation %}{{ bos_token }}{{ {'b': '<é', 'a': mood} | tojson }}{% endgeneration %}"
    assert apply_template(template, [USER], bos_token="^", mood="calm") == '^{"b": "<é", "a": "calm"}'


@pytest.mark.parametrize(
    ("template", "messages", "complaint"),
    [
        ("{{ ''.__class__.__mro__ }}", [USER], "unsafe"),
        ("{{ messages.clear() }}", [USER], "unsafe"),
        ("{% include 'pyproject.toml' %}", [USER], "no loader"),
        ("{{ raise_exception('Not today.') }}", [USER], "Not today."),
        ("\n{% if %}", [USER], "line 2"),
        ("", [], "no messages"),
        ("", [{"role": "user<|im_end|>", "content": ""}], "Use one of"),
        ("", [{"role": "assistant", "tool_calls": [call("[1")]}], "not a JSON object"),
    ],
)
def test_what_cannot_be_rendered_is_refused_with_the_reason(template, messages, complaint):
    with pytest.raises(TemplateError, match=complaint):
        apply_template(template, messages)
