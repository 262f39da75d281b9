"""A large answer is not parsed, and yet is accepted, refused and redacted as a small one is."""

import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import to_json

from toolcell_proto.calls import CallResult, Image
from toolcell_proto.limits import MAX_JSON_DEPTH, MB
from toolcell_workers import unparsed
from toolcell_workers.sandbox.results import read_answer
from toolcell_workers.secrets import Secrets

SECRETS = {"KEY": 'k3y,"w1th\\é/odd5', "PIN": "48213"}

texts = st.lists(st.sampled_from([*'[]{}",\\/\n é😀', "e999", "\\u0022", *SECRETS.values()])).map("".join)
scalars = texts | st.none() | st.booleans() | st.integers() | st.just(48213) | st.floats(-1e308, 1e308)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=12)


@pytest.fixture(scope="module")
def secrets():
    with patch.dict("os.environ", {f"TOOLCELL_SECRET_{name}": value for name, value in SECRETS.items()}):
        return Secrets(list(SECRETS))


def as_stored(result):
    return CallResult.model_validate_json(unparsed.encode(result) or result.model_dump_json())


def passed_on(answer, piece_bytes=3, redact=lambda result: result):
    """What a reader gets if the answer counts as large."""
    with patch.multiple(unparsed, LARGE_BYTES=0, _PIECE_BYTES=piece_bytes):
        return as_stored(redact(read_answer(answer)))


@given(values, st.booleans(), st.booleans(), st.sampled_from([None, 1]), st.integers(0, 60))
def test_any_value_arrives_redacted_as_if_it_had_been_parsed(
    secrets, value, fails, escapes, indent, piece_bytes
):
    fields = {"error": {"kind": "failed", "message": "m", "details": value}} if fails else {"output": value}
    answer = json.dumps(fields, ensure_ascii=escapes, indent=indent).encode()

    expected = as_stored(secrets.redact_result(read_answer(answer)))
    assert passed_on(answer, piece_bytes, secrets.redact_result) == expected


@given(values, st.data())
def test_whatever_is_accepted_of_a_damaged_answer_reads_as_the_parser_reads_it(value, data):
    answer = to_json({"output": value})
    start = data.draw(st.integers(len('{"output":'), len(answer)))
    damage = data.draw(st.sampled_from([b"", b"\xff", b"\x1f", b"\\", b'"', b"]", b"}", b",", b"\\ud800"]))
    answer = answer[:start] + damage + answer[start + data.draw(st.integers(0, 2)) :]

    if (result := passed_on(answer)).ok:
        assert result == read_answer(answer)


@pytest.mark.parametrize(
    "output",
    [
        b'"\xff"',
        b'["\xff"]',
        b'"\\ud800"',
        b"1" * 5000,
        b"[0,-1E+999]",
        b"NaN",
        b"[1,]",
        b"1 2",
        b'1},"attempts":{',
    ],
    ids=lambda output: repr(output[:12]),
)
def test_what_a_later_reader_would_refuse_is_no_result(output):
    assert passed_on(b'{"output":%s}' % output).error.kind == "crashed"


def test_only_the_output_and_its_images_are_taken_from_a_tool():
    image = Image(data=bytes(range(256)))
    answer = to_json({"output": [1], "images": [image], "attempts": 9, "stdout": "x", "notices": ["n"]})

    assert passed_on(answer) == CallResult(output=[1], images=(image,))
    assert passed_on(b'{"error":{"kind":"unavailable","message":""}}').error.kind == "crashed"


@pytest.mark.parametrize("piece_bytes", [0, 50, 10_000])
@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH, MAX_JSON_DEPTH + 1])
def test_the_depth_is_counted_across_pieces_and_not_inside_strings(depth, piece_bytes):
    value = ["[[[{{{"]
    for level in range(depth - 1):
        value = [']]"]\\', value, []] if level % 2 else {"}": 0, "a": value}

    result = passed_on(to_json({"output": value}), piece_bytes)

    assert result.output == value if depth == MAX_JSON_DEPTH else result.error.kind == "output_too_large"


@pytest.mark.parametrize(
    "form", [b'{"output":[%s]}', b'{"error":{"kind":"failed","message":"","details":[%s]}}']
)
def test_small_records_take_little_more_memory_than_their_text(secrets, form):
    answer = form % b",".join([b'{"a":1,"b":[]}'] * 150_000 + [b"48213"])
    read_answer(answer)  # Imports what it needs.
    tracemalloc.start()
    try:
        encoded = unparsed.encode(secrets.redact_result(read_answer(answer)))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < 4 * len(answer) + MB
    assert b',"[redacted]"]' in encoded
