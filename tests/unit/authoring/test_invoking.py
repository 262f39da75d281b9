import asyncio
import codecs
import dataclasses
import datetime
import decimal
import enum
import io
import json
import sys
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from toolcell import CallResult, Image, ToolContext, ToolFailure, tool
from toolcell_runner.authoring import tool_of


class Colour(enum.StrEnum):
    RED = "red"


class Order(BaseModel):
    item: str
    weight: float = 1


@dataclasses.dataclass
class Point:
    x: float


class Array:
    def tolist(self):
        return [[1.5, float("nan")]]


def invoke(function, arguments="{}", context=None, **options):
    """The result as it arrives, after a trip as JSON."""
    result = tool_of(tool(**options)(function)).invoke(arguments, context or ToolContext())
    json.dumps(result.output, allow_nan=False, ensure_ascii=False).encode()
    return CallResult.model_validate_json(result.model_dump_json())


def add(a: float, b: float = 1, note: str = None):  # noqa: RUF013
    return a + b


def constrained(a: Annotated[float, Field(lt=1e300)], b: float = 1, note: str = None):  # noqa: RUF013
    return a + b


@pytest.mark.parametrize("function", [add, constrained])
@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ('{"a": 1', "not valid JSON"),
        ('{"a": NaN}', "not valid JSON"),
        ('{"a": 1, "note": "\ud800"}', "not valid JSON"),
        ("[1, 2]", "must be a JSON object"),
        ('"{}"', "must be a JSON object"),
        ("", "a: Field required"),
        ('{"a": "many"}', "a: Input should be a valid number"),
        ('{"a": 1, "c": 2}', "c: There is no such argument. The tool takes: a, b, note"),
        pytest.param('{"a":' + "[" * 100 + "]" * 100 + "}", "100 levels", id="deep"),
        pytest.param("[" * 1_000_000, "100 levels", id="very deep"),
        pytest.param(json.dumps({f"{n:0999}": 1 for n in range(999)}), "no such argument", id="wide"),
    ],
)
def test_bad_arguments_tell_the_model_briefly_what_to_change(function, arguments, told):
    error = invoke(function, arguments).error
    assert error.kind == "invalid_arguments"
    assert told in error.message and len(error.message) < 4000


@pytest.mark.parametrize("function", [add, constrained])
def test_defaults_apply_and_numbers_in_quotes_are_accepted(function):
    assert invoke(function, '{"a": "2", "note": null}').output == 3


def test_arguments_arrive_as_the_types_that_were_hinted():
    def describe(day: datetime.date, /, colour: Colour, *, schema: Order, _id: int = Field(7)):
        return [day.year, colour is Colour.RED, schema.item, _id]

    arguments = '{"day": "2031-01-02", "colour": "red", "schema": {"item": "tea"}}'
    assert invoke(describe, arguments).output == [2031, True, "tea", 7]


def test_an_unknown_argument_is_answered_with_the_names_that_the_model_must_use():
    def send(sender: Annotated[str, Field(alias="from")] = "", to: str = ""): ...

    assert invoke(send, '{"sender": "ada"}').error.message.endswith("The tool takes: from, to")


def test_a_literal_admits_only_its_choices():
    def pick(size: Literal["small", 2] = "small"):
        return size

    assert [invoke(pick, text).output for text in ("{}", '{"size": 2}')] == ["small", 2]
    assert "'small' or 2" in invoke(pick, '{"size": "huge"}').error.message


def test_one_model_takes_the_whole_input():
    def place(order: Order):
        return order.item

    assert invoke(place, '{"item": "tea"}').output == "tea"
    assert "item: Field required" in invoke(place, '{"order": {"item": "tea"}}').error.message


def test_the_model_cannot_supply_the_context():
    def whoami(ctx: ToolContext, **rest: str):
        return ctx.context["user"]

    assert invoke(whoami, '{"ctx": "forged"}', ToolContext(context={"user": "ada"})).output == "ada"


def test_unhinted_parameters_and_kwargs_are_checked_against_json_schema():
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"enum": ["x"]}}}

    def echo(a, **rest):
        return [a, rest]

    assert tool_of(tool(json_schema=schema)(echo)).spec.parameters == schema
    assert invoke(echo, '{"a": 1, "b": "x"}', json_schema=schema).output == [1, {"b": "x"}]
    error = invoke(echo, '{"a": "1", "b": "y"}', json_schema=schema).error
    assert error.kind == "invalid_arguments"
    assert "a: Must be of type integer" in error.message and 'b: Must be one of ["x"]' in error.message


def test_a_number_too_large_for_a_float_is_a_bad_argument_under_multiple_of():
    schema = {"type": "object", "properties": {"a": {"multipleOf": 0.5}}}
    assert invoke(add, '{"a": 1e999}', json_schema=schema).error.kind == "invalid_arguments"


def test_an_async_tool_is_awaited():
    async def later(a: int):
        await asyncio.sleep(0)
        return a

    assert invoke(later, '{"a": 1}').output == 1


@pytest.mark.parametrize(
    ("value", "output"),
    [
        ("naïve", "naïve"),
        (None, None),
        (Order(item="tea", weight=float("nan")), {"item": "tea", "weight": None}),
        (Point(float("-inf")), {"x": "-Infinity"}),
        (
            {datetime.date(2031, 1, 2): decimal.Decimal("1.10"), 1: Colour.RED},
            {"2031-01-02": "1.10", "1": "red"},
        ),
        (({3, 1, 2}, range(2), iter("a"), {"k": 1}.keys()), [[1, 2, 3], [0, 1], ["a"], ["k"]]),
        ([Array(), Point(Array())], [[[1.5, None]], {"x": [[1.5, None]]}]),
        ({"caf\udce9": "caf\udce9"}, {"caf?": "caf?"}),
        (Order.model_construct(item="caf\udce9", weight=1), {"item": "caf?", "weight": 1}),
        pytest.param(10**5000, "1" + "0" * 5000, id="huge"),
        (b"text", "text"),
        (type("NaTType", (datetime.date,), {})(1, 1, 1), None),
        ([type("Sub", (kind,), {})(1) for kind in (int, float, str)], [1, 1.0, "1"]),
    ],
)
def test_results_become_strict_json(value, output):
    result = invoke(lambda: value)
    assert (result.error, result.output) == (None, output)


def circular():
    items = []
    items += [items, items]
    return items


class Pages:
    """Like Slack's response, which is its own first page."""

    is_read = False

    def __iter__(self):
        self.is_read = False
        return self

    def __next__(self):
        if self.is_read:
            raise StopIteration
        self.is_read = True
        return self


class Report(BaseModel):
    body: Any


@pytest.mark.parametrize(
    ("value", "told"),
    [
        ([object()], "an object of type object"),
        (circular(), "contains itself"),
        (b"\xff", "utf-8"),
        (io.StringIO("a"), "of type StringIO. Return its content"),
        ({"page": io.BufferedReader(io.BytesIO(b"a"))}, "of type BufferedReader. Return its content"),
        (codecs.getreader("utf-8")(io.BytesIO(b"a")), "of type StreamReader. Return its content"),
        (Report(body=[io.StringIO("a")]), "of type StringIO. Return its content"),
        (Pages(), "of type Pages, which yields itself"),
    ],
)
def test_a_result_that_is_not_json_says_that_the_tool_ran(value, told):
    error = invoke(lambda: value).error
    assert error.kind == "exception"
    assert "The tool ran" in error.message and told in error.message


def test_images_leave_a_placeholder():
    chart, photo = Image(data=b"\x89PNG"), Image(data=b"\xff\xd8", media_type="image/jpeg")
    assert invoke(lambda: chart).images == (chart,)
    result = invoke(lambda: {"chart": chart, "more": [1, photo]})
    assert result.output == {"chart": "[image 1: image/png]", "more": [1, "[image 2: image/jpeg]"]}
    assert result.images == (chart, photo)


def raising(error):
    def fail():
        raise error

    return fail


def test_a_tool_failure_keeps_its_own_words():
    failure = ToolFailure("busy", "Later.", details={"at": datetime.date(2031, 1, 2)}, retryable=True)
    assert json.loads(invoke(raising(failure)).for_model())["error"] == {
        "kind": "failed",
        "code": "busy",
        "message": "Later.",
        "details": {"at": "2031-01-02"},
        "retryable": True,
    }
    assert invoke(raising(ToolFailure("odd", details=object()))).error.code == "odd"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@dataclasses.dataclass
class Uninitialised(ToolFailure):
    item: str


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (lambda: sys.exit(3), "SystemExit: 3"),
        (raising(KeyboardInterrupt()), "KeyboardInterrupt"),
        (raising(Unprintable()), "Unprintable"),
        (raising(Uninitialised("tea")), "'Uninitialised' object has no attribute 'code'"),
        (raising(ValueError("\ud800" * 100_000)), "more characters"),
        (raising(ExceptionGroup("tasks", [KeyError("inner")])), "KeyError: 'inner'"),
        (lambda: Order(), "validation error"),
        (lambda: (1 / 0 for _ in "a"), "ZeroDivisionError"),
        (lambda: (lambda again: again(again))(lambda again: again(again)), "RecursionError"),
    ],
)
def test_whatever_is_raised_becomes_a_short_result(function, told):
    error = invoke(function).error
    assert error.kind == "exception"
    assert told in error.message and len(error.message) < 4000


def test_a_long_message_is_not_cut_inside_a_word_that_may_be_a_secret():
    message = invoke(raising(ValueError("x " * 990 + "sk-0123456789abcdef"))).error.message
    assert "sk-" not in message and message.endswith("[19 more characters]")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.text() | st.text('{}[]":,ab1e-. \\u'))
def test_no_text_makes_invoke_raise(text):
    result = invoke(add, text)
    assert result.ok or result.error.kind == "invalid_arguments"
