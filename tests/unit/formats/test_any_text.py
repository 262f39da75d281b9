"""What holds for every input: no error, no dependence on chunking, and work in proportion to length."""

import json
import sys
from itertools import count, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.formats import CASES, LONG_REPLIES, NOTE, long_reply, pieces, stream
from toolcell.formats import parse, parser
from toolcell.formats.families import FAMILIES
from toolcell.formats.grammar import grammar_for, special_markers
from toolcell.formats.literals import MAX_DEPTH
from toolcell.formats.scanner import Scanner

FRAGMENTS = sorted({*grammar_for(None).rules, *special_markers(None)})
FRAGMENTS += [
    *"{}[]()\"'\\,;:=>.\n `",
    "note",
    "text",
    "12",
    '"name": "note"',
    '"arguments": {',
    "functions.",
]


@st.composite
def damaged_cases(draw):
    case = draw(st.sampled_from(CASES))
    text = case["text"] + draw(st.sampled_from(CASES))["text"]
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(["", *FRAGMENTS])) + text[at + draw(st.integers(0, 12)) :]
    return text, case["tools"]


marker_soup = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(), max_size=3), max_size=25).map(
    "".join
)


@settings(max_examples=500)
@given(
    damaged_cases() | st.tuples(marker_soup, st.sampled_from([None, [NOTE]])),
    st.none() | st.sampled_from(list(FAMILIES)),
    st.booleans(),
    st.lists(st.integers(0, 400), max_size=8),
)
def test_any_text_in_any_chunks_gives_the_result_of_the_whole(sample, format, starts_in_reasoning, cuts):
    text, tools = sample
    options = (tools, format, starts_in_reasoning)
    whole = parse(text, *options)
    json.dumps([call.arguments for call in whole.calls], allow_nan=False)
    edges = [0, *sorted(cuts), None]
    for chunks in (pieces(text, 1), [text[start:end] for start, end in pairwise(edges)]):
        result, shown = stream(chunks, *options)
        assert result == whole
        if starts_in_reasoning or not ("</think>" in text or "[/THINK]" in text):
            assert shown == whole.content


@pytest.fixture
def work_for(monkeypatch):
    """Counts the functions entered, and the characters that the scanner copied or went back over."""
    moved = [0]
    feed, seek = Scanner.feed, Scanner.seek

    def counting_feed(scan, chunk):
        feed(scan, chunk)
        moved[0] += len(scan._window)

    def counting_seek(scan, position):
        window = scan._window
        moved[0] += abs(scan.position - position)
        seek(scan, position)
        moved[0] += 0 if scan._window is window else len(scan._window)

    monkeypatch.setattr(Scanner, "feed", counting_feed)
    monkeypatch.setattr(Scanner, "seek", counting_seek)

    def measure(chunks, count_steps=True):
        steps, moved[0] = count(), 0
        sys.setprofile((lambda *_: next(steps)) if count_steps else None)
        try:
            stream(chunks, [NOTE])
        finally:
            sys.setprofile(None)
        return next(steps), moved[0]

    return measure


@pytest.mark.parametrize("kind", LONG_REPLIES)
@pytest.mark.parametrize("chunk_size", [5, sys.maxsize])
def test_work_grows_no_faster_than_the_text(kind, chunk_size, work_for, monkeypatch):
    monkeypatch.setattr(parser, "MAX_BROKEN_CALLS", sys.maxsize)  # Stopping early would hide the growth.
    short, long = (work_for(pieces(long_reply(kind, length), chunk_size)) for length in (1500, 6000))
    assert all(more <= 4.6 * less for less, more in zip(short, long, strict=True))


QUICK = ("prose", "unclosed <tool_call>", "unclosed values")


@pytest.mark.parametrize(
    "kind", [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in LONG_REPLIES]
)
@pytest.mark.slow
def test_ten_megabytes_are_gone_over_only_a_few_times(kind, work_for):
    text = long_reply(kind, 10_000_000)
    for chunks in ([text], pieces(text, 1000)):
        assert work_for(chunks, count_steps=False)[1] < 8 * len(text)


@pytest.mark.parametrize(
    "wrapping",
    [
        '<tool_call>{"name": "f", "arguments": {"x": VALUE}}</tool_call>',
        '{"name": "f", "arguments": {"x": VALUE}}',
        "[f(x=VALUE)]",
        "<|tool_call>call:f{x:VALUE}<tool_call|>",
        "<function=f><parameter=x>VALUE</parameter></function>",
        "<tool_call>f<arg_key>x</arg_key><arg_value>VALUE</arg_value></tool_call>",
        '<｜DSML｜invoke name="f"><｜DSML｜parameter name="x" string="false">'
        "VALUE</｜DSML｜parameter></｜DSML｜invoke>",
    ],
)
def test_nesting_past_the_limit_is_malformed(wrapping):
    def nested(depth):
        tools = [{"name": "f", "parameters": {"properties": {"x": {"type": "array"}}}}]
        return parse(wrapping.replace("VALUE", "[" * depth + "]" * depth), tools)

    assert isinstance(nested(MAX_DEPTH - 2).calls[0].arguments["x"], list)
    for result in (nested(MAX_DEPTH + 1), nested(100_000)):
        assert (result.calls, result.content) == ([], "")
        assert f"more than {MAX_DEPTH} deep" in result.problem
