"""Shapes that each grammar allows, and damage that it must not guess at."""

import pytest

from tests.support.formats import NOTE, calls_of, pieces, stream
from toolcell.formats import parse

BODY = '{"text": "hi"}'
CALL = f'{{"name": "note", "arguments": {BODY}}}'
QWEN = "<function=note>\n<parameter=text>\nhi\n</parameter>\n</function>"
GLM = "note<arg_key>text</arg_key><arg_value>hi</arg_value>"
GPT = f"<|channel|>commentary to=functions.note<|message|>{BODY}<|call|>"
DSML = '<｜DSML｜parameter name="text" string="true">hi</｜DSML｜parameter>'

ONE_CALL = [
    ("standard", f'<tool_call>{{"name": "note", "args": {BODY}}}</tool_call>'),
    ("standard", f'<tool_call>{{"type": "function", "function": {CALL}}}</tool_call>'),
    ("standard", f"<tool_call>\r\n{CALL}\r\n</tool_call>\r\n"),
    ("standard", f"<tool_call>[{CALL}]</tool_call>"),
    ("standard", f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>"),
    ("standard", f"<tool_call>{CALL}</tool_ca"),
    ("standard", f"<tool_call><tool_call>{CALL}</tool_call>"),
    ("standard", f"<tools>\n{CALL}\n</tools>"),
    ("standard", f"```xml\n<response>\n{CALL}\n</response>\n```"),
    ("standard", f"```xml\n<tool_call>\n{CALL}\n</tool_call>\n```"),
    ("standard", f"```\n{CALL}\n```"),
    ("standard", f'{{"tool_calls": [{CALL}]}}'),
    ("standard", f"{CALL}\n</tool_call>"),
    ("standard", f"<|im_start|>assistant\n<tool_call>{CALL}</tool_call><|im_end|>"),
    ("standard", f"<tool_call>{CALL}</tool_call><tool_response>ok</tool_response><tool_call>{CALL}"),
    ("standard", f"<think>I will call it.\n<tool_call>{CALL}</tool_call>\n"),
    ("standard", f'<think>Say <tool_call>{{"name": "no</think><tool_call>{CALL}</tool_call>'),
    ("standard", f'<function name="note">\n{BODY}\n</function>'),
    ("standard", f"<tool_call>\n{QWEN}\n</tool_call>"),
    ("qwen", f"{QWEN}\n</tool_call>"),
    ("qwen", f"<tool_call>\n{QWEN}"),
    ("qwen", "<tool_call><function=note><parameter=text>hi</parameter></tool_call>"),
    ("qwen", "<tool_call>\n<function=note>\n<parameter=text>\nhi\n</function>\n</tool_call>"),
    ("qwen", "<function=note>\r\n<parameter=text>\r\nhi\r\n</parameter>\r\n</function>"),
    ("qwen", f"<tool_call>{CALL}</tool_call>"),
    ("glm", "<tool_call>\nnote\n  <arg_key> text </arg_key>\n  <arg_value>hi</arg_value>\n</tool_call>"),
    ("glm", f"<tool_call>{GLM}<|observation|>invented"),
    ("glm", "note\n<arg_key>text</arg_key>\n<arg_value>hi</arg_value>\n</tool_call>"),
    ("mistral", f"<s>[TOOL_CALLS] {CALL}</s>"),
    ("mistral", f"[TOOL_CALLS] note [ARGS] {BODY}"),
    ("mistral", f"[{CALL}]"),
    ("mistral", "[THINK]Perhaps [TOOL_CALLS]other[ARGS]{} first[/THINK][TOOL_CALLS]note[ARGS]" + BODY),
    ("gemma3", "```tool_code\nprint(default_api.note(text='hi'))\n```\n```tool_output\nok\n```"),
    ("gemma3", '```tool_code\n[note(text="hi")]\n```'),
    ("gemma3", f"```tool_code\n{CALL}\n```"),
    ("gemma", '<|tool_call>:note{text:<|"|>hi<|"|>}<tool_call|><tool_call|>'),
    ("gemma", ':note{text:<|"|>hi<|"|>}<channel|>'),
    ("gemma", 'call:note{text:<">hi<">}'),
    ("gemma", "call:note{ text : <|>hi<|> }"),
    ("gemma", "call:note{text:hi}"),
    ("gemma", f"<|tool_call>call:note{BODY}<tool_call|>"),
    ("gemma", "<|tool_call>call:note{<|\"|>text<|\"|>:'hi'}"),
    ("gemma", '<|tool_call>call:note(text="hi")<tool_call|>'),
    ("gemma", "<|toolcall>call:note{text:hi}<|toolcall>"),
    ("gemma", '<|channel>thought\nNow.<|tool_call>call:note{text:<|"|>hi<|"|>}<tool_call|>'),
    ("gpt", f"<|start|>assistant to=functions.note<|channel|>analysis<|constrain|>json<|message|>{BODY}"),
    ("gpt", f"<|channel|>commentary to=note json<|message|>{BODY}<|end|>"),
    ("gpt", f"<|channel|>commentary to=functions.note<|channel|>commentary<|message|>{BODY}"),
    ("gpt", f"<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.<|end|>{GPT}"),
    ("gpt", f"{GPT}<|start|>functions.note to=assistant<|message|>ok<|end|><|start|>assistant{GPT}"),
    ("gpt", f"{GPT}<|start|>assistant<|channel|>final<|message|>It worked."),
    ("gpt", f"functions.note<|message|>{BODY}"),
    ("phi", f"functools [\n  {CALL}\n]"),
    ("phi", f"<|tool_call>{CALL}</tool_call>"),
    ("llama", f'{{"type": "function", "name": "note", "parameters": {BODY}}};'),
    ("llama", "<|python_tag|>{'name': 'note', 'parameters': {'text': 'hi'}}"),
    ("llama", '<|python_tag|>note.call(text="hi")<|eom_id|>'),
    ("llama", "[ note( text = '''hi''', ), ]"),
    ("llama", "[note(text=('hi'))]"),
    ("llama", "[note(text=r'hi')]"),
    ("llama", r"<|python_tag|>[note(text='\x68\151')]"),
    ("llama", f"<|start_header_id|>assistant<|end_header_id|>\n\n<function=note>{BODY}"),
    (
        "deepseek",
        f"<｜tool_calls_begin｜>function<｜tool▁sep｜>note\n```json\n{BODY}\n```<｜tool▁call▁end｜>",
    ),
    ("deepseek", f"<｜tool▁call▁begin｜> note <｜tool▁sep｜>\n{BODY}"),
    ("deepseek", f'<｜DSML｜invoke name="note">{BODY}</｜DSML｜invoke>'),
    (
        "deepseek",
        f'<｜DSML｜calls><｜DSML｜invoke name="note">{DSML}</｜DSML｜invoke>'.replace("L｜", "L｜ "),
    ),
]

TWO_CALLS = [
    ("standard", f"<tool_call>{CALL}\n{CALL}</tool_call>"),
    ("standard", f"<tool_call>{CALL}<tool_call>{CALL}"),
    ("standard", f"```json\n{CALL},\n{CALL}\n```"),
    ("llama", f"{CALL} ; {CALL}"),
    ("qwen", f"<tool_call>\n{QWEN}\n{QWEN}\n</tool_call>"),
    ("mistral", f"[TOOL_CALLS]note{BODY}note{BODY}"),
    ("gemma3", "```tool_code\nnote(text='hi')\nnote(text='hi')\n```"),
    ("gpt", f"{GPT}<|start|>assistant{GPT}"),
]

BROKEN = [
    "<tool_call>",
    "<tool_call>\n<func",
    "<tool_call>not a call</tool_call> More.",
    '<tool_call>{"name": "note", "arguments": {"n": 1}</tool_call>',
    '<tool_call>{"name": "note", "arguments": {"n": 1}}, "text": "hi"}}</tool_call>',
    '<tool_call>{"name": "note", "text": "hi"}</tool_call>',
    '<tool_call>{"arguments": {}}</tool_call>',
    '<tool_call>{"name": "note", "arguments": [1]}</tool_call>',
    '<tool_call>{"name": "note", "arguments": "{\\"n\\": 1"}</tool_call>',
    '<tool_call>{"name": "note", "arguments": {"n": NaN}}</tool_call>',
    '<tool_call>{"name": "note", "arguments": {"n": 1e999}}</tool_call>',
    '<tool_call>{"name": "note", "arguments": {"text": "C:\\new\\dir"}}</tool_call>',
    '<tool_call>{"name": "note", "arguments": {"n": ' + "9" * 5000 + "}}",
    '<think>Now.<tool_call>{"name": "note", "arguments": {"n": 1',
    '{"name": "note", "parameters": {"n": 12',
    '```json\n{"name": "note", "parameters": {"n": 12',
    "<function=note><parameter=n>1</parameter>",
    "<tool_call>note",
    f"<tool_call>{GLM}",
    f"{GLM}<arg_k",
    r'<|tool_call>call:note{text:"D:\users\new"}<tool_call|>',
    "[TOOL_CALLS]note[ARGS]",
    "[note(n=12",
    "[note(n=1 + 1)]",
    "[note('hi')]",
    "call:note{n:12",
    "<|tool_call>call:note{n:,text:hi}<tool_call|>",
    "<|channel|>commentary to=functions.no",
    "<|python_tag|>import os",
    "functools[{",
    "<｜tool▁calls▁begin｜>",
    f'<｜DSML｜function_calls><｜DSML｜invoke name="note">{DSML}',
]

PLAIN = [
    '{"name": "stranger", "arguments": {}}',
    f'{{"example": {CALL}}}',
    '{"name": "note", "description": "Keep a note.", "parameters": {"type": "object"}}',
    f"Write `{CALL}` to call it.",
    f"```python\ncall = {CALL}\nrows = [note(text='hi')]\n```",
    "Wrap it in `<tool_call>` and `</tool_call>`, after `</think>`.",
    "cells[note(n=1)] and [note()](https://example.com)",
    "It was <s>ten</s> nine, see <response><ok/></response>.",
    ":root{color:red} and a mail to=me, usage: cmd [ARGS]",
    "Sets such as {1, 2} and [a, b], and an open { or [",
]


def parse_every_way(text, format=None, tools=(NOTE,)):
    result = parse(text, tools, format)
    assert stream(pieces(text, 1), tools, format) == (result, result.content)
    return result


@pytest.mark.parametrize(
    ("format", "text", "count"), [*((*row, 1) for row in ONE_CALL), *((*row, 2) for row in TWO_CALLS)]
)
def test_a_variant_is_read_and_leaves_no_text(format, text, count):
    for result in (parse_every_way(text, format), parse_every_way(text)):
        assert (calls_of(result), result.content) == ([("note", {"text": "hi"})] * count, "")
        assert not result.malformed


@pytest.mark.parametrize("text", BROKEN, ids=lambda text: text[:70])
def test_a_broken_call_is_reported_and_neither_repaired_nor_shown(text):
    result = parse_every_way("One moment.\n" + text)
    assert (result.calls, result.content, result.malformed) == ([], "One moment.", True)


@pytest.mark.parametrize("text", PLAIN)
def test_text_that_resembles_a_call_stays_text(text):
    result = parse_every_way(text)
    assert (result.calls, result.content, result.malformed) == ([], text, False)


def test_the_problem_says_whether_the_call_was_cut_off():
    assert parse('<tool_call>{"name": "note", "argu').problem == "it was cut off"
    assert parse('<tool_call>{"name": "note" "arguments": {}}').problem == "a comma or } was expected"


def test_whole_calls_around_a_broken_one_are_kept():
    result = parse_every_way(f"<tool_call>{CALL}</tool_call><tool_call>{{oops}}</tool_call><tool_call>{CALL}")
    assert (len(result.calls), result.malformed) == (2, True)


@pytest.mark.parametrize(
    "value", ["a </parameter> b", "a\n<parameter=other>\nb", "a\n</function>\n</tool_call>\nb"]
)
def test_a_qwen_value_may_quote_its_own_tags(value):
    text = f"<function=note>\n<parameter=text>\n{value}\n</parameter>\n</function>"
    assert calls_of(parse_every_way(text)) == [("note", {"text": value})]


@pytest.mark.parametrize(
    "text",
    [
        "<function=note>\n<parameter=text>\nhi\n<parameter=n>\n2\n</parameter>\n</function>",
        "<tool_call>note\n<arg_key>text</arg_key><arg_value>hi\n<arg_key>n</arg_key><arg_value>2</arg_value>"
        "</tool_call>",
        "<tool_call><function=note><parameter=text>hi<parameter=n>2</function></tool_call>",
        '<|tool_call>call:note{n:2 text:<|"|>hi<|"|>}<tool_call|>',
    ],
)
def test_a_missing_separator_does_not_merge_two_arguments(text):
    assert calls_of(parse_every_way(text)) == [("note", {"text": "hi", "n": 2})]


@pytest.mark.parametrize(("call", "closer"), [(GLM, "</arg_value>"), (QWEN, "</parameter>\n")])
def test_an_unclosed_value_does_not_swallow_the_next_call(call, closer):
    unclosed = call.replace(closer, "")
    result = parse_every_way(f"<tool_call>{unclosed}</tool_call>And<tool_call>{call}</tool_call>")
    assert (result.calls, result.malformed) == ([], True)


@pytest.mark.parametrize("value", ["a <arg_key>n</arg_key> b", "<arg_key>other</arg_key><arg_value>b"])
def test_a_glm_value_may_quote_its_own_tags(value):
    text = f"<tool_call>note<arg_key>text</arg_key><arg_value>{value}</arg_value></tool_call>"
    assert calls_of(parse_every_way(text)) == [("note", {"text": value})]


def test_a_raw_python_string_keeps_its_backslashes():
    assert calls_of(parse_every_way(r'[note(text=r"\bword\n")]')) == [("note", {"text": r"\bword\n"})]


def test_a_raw_newline_in_a_json_string_is_data():
    result = parse_every_way('<tool_call>{"name": "note", "arguments": {"text": "a\nb\\tc"}}')
    assert calls_of(result) == [("note", {"text": "a\nb\tc"})]


def test_a_draft_followed_by_more_thought_is_not_a_call():
    result = parse_every_way(f"<think><tool_call>{CALL}</tool_call> No, wait")
    assert (result.calls, result.content, result.reasoning) == ([], "", "No, wait")


def test_a_built_in_tool_of_gpt_oss_is_not_a_call():
    result = parse_every_way("<|channel|>analysis to=python code<|message|>print(1)<|call|>")
    assert (result.calls, result.content) == ([], "")


def test_a_given_format_leaves_other_families_markers_alone():
    text = f"[TOOL_CALLS]note[ARGS]{BODY}</s> and <|end|>"
    assert parse(text, [NOTE], "qwen").content == text


def test_an_unknown_format_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"no format 'hermes'.*standard"):
        parse("", format="hermes")
