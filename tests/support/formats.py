"""Replies to parse, and ways to feed them."""

import json

from tests.support.components import PROJECT
from toolcell.formats import StreamParser

CASES_PATH = PROJECT / "tests/unit/formats/cases.jsonl"
CASES = [json.loads(line) for line in CASES_PATH.read_text(encoding="utf-8").splitlines()]
"""Model-labelled replies, with the calls and text in each."""

NOTE = {
    "name": "note",
    "description": "Keep a note.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}, "n": {"type": "integer"}}},
}

# For each kind of long reply: how it begins, and what it then repeats.
LONG_REPLIES = {
    "prose": ("", "The tide turns at noon, and the ferry leaves at one. "),
    "one word": ("", "a"),
    "white space": ("Well", " "),
    "a long JSON string": ('<tool_call>{"name": "note", "arguments": {"text": "', "one \\n two "),
    "a long array": ('<tool_call>{"name": "note", "arguments": {"n": [', "1234567, "),
    "many calls": ("", '<tool_call>{"name": "note", "arguments": {"text": "high water"}}</tool_call>\n'),
    "a raw value that quotes its end": ("<function=note><parameter=text>", "a line </parameter> more "),
    "unclosed <tool_call>": ("", "<tool_call>"),
    "unclosed <think>": ("", "<think>so "),
    "unclosed values": ("", "<function=note><parameter=text>"),
    "unclosed drafts": ("", "<think><function=note><parameter=text></think>"),
    "unclosed Gemma strings": ("", 'call:other{text:<escape>a<|"|>'),
    "unclosed objects": ("", '{"a":'),
    "unclosed brackets": ("", "[a(b="),
    "unclosed fences": ("", "```json\n{"),
    "unclosed headers": ("", "<|channel|>commentary to="),
    "beginnings of markers": ("", "<tool_cal"),
}


def long_reply(kind, length):
    start, unit = LONG_REPLIES[kind]
    return start + unit * (length // len(unit))


def pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def stream(chunks, *options):
    """The result, and all the text that was shown on the way."""
    parser = StreamParser(*options)
    shown = [parser.feed(chunk).content for chunk in chunks]
    shown.append(parser.close().content)
    return parser.result, "".join(shown)


def calls_of(result):
    return [(call.name, call.arguments) for call in result.calls]
