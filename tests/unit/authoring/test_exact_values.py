"""Arguments and results keep their digits, their names, and whether they were given at all."""

import functools
import json
import sqlite3
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tests.unit.authoring.test_invoking import invoke
from tests.unit.authoring.test_results import seen
from toolcell_runner.authoring.arguments import COMMON_HINTS

LONG = "12345678901234567.89"


class Line(BaseModel):
    price: Decimal


@pytest.mark.parametrize(
    ("hint", "sent", "received"),
    [
        (Decimal, LONG, Decimal(LONG)),
        (Decimal | None, "1e-400", Decimal("1e-400")),
        (list[Line], f'[{{"price": {LONG}}}]', [Line(price=LONG)]),
        (dict[str, Decimal], f'{{"a": {LONG}}}', {"a": Decimal(LONG)}),
        (int, "9007199254740993.0", 9007199254740993),
        (float, LONG, float(LONG)),
        (list, f'[{LONG}, "{LONG}"]', [float(LONG), LONG]),
    ],
)
def test_a_number_arrives_with_every_digit_that_its_type_can_hold(hint, sent, received):
    def take(value: hint):
        return repr(value)

    assert invoke(take, f'{{"value": {sent}}}').output == repr(received)


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(
        [0, 1, 1.0, 2.0**53 + 2, 1e22, 1e23, 2**64, 10**400, "1", "1.0", " 1", "true", "inf", "é"]
    )
)
values = st.recursive(
    scalars, lambda items: st.lists(items, max_size=2) | st.dictionaries(st.just("a"), items), max_leaves=3
)


@given(values)
@pytest.mark.slow
def test_simple_hints_take_a_value_as_they_do_beside_any_other_hint(value):
    text = json.dumps({"value": value}, separators=(",", ":"), ensure_ascii=False)
    for hint in COMMON_HINTS:

        def simple(value: hint):
            return repr(value)

        def other(value: hint, price: Decimal = Decimal(0)):
            return repr(value)

        assert invoke(simple, text) == invoke(other, text + " "), hint


@pytest.mark.parametrize(("hint", "sent"), [(int, "1.00000000000000000001"), (float, "1e400"), (str, LONG)])
def test_a_number_that_its_type_cannot_hold_is_refused(hint, sent):
    def take(value: hint): ...

    assert invoke(take, f'{{"value": {sent}}}').error.kind == "invalid_arguments"


def test_a_decorator_gets_only_the_arguments_that_were_sent():
    def pay(amount: int, currency: str = "USD", tags: list = [], fee: int = Field(2)): ...  # noqa: B006

    spy = functools.wraps(pay)(lambda **named: named)

    assert invoke(spy, '{"amount": 1}').output == {"amount": 1, "fee": 2}
    assert invoke(spy, '{"amount": 1, "currency": "USD"}').output["currency"] == "USD"


def rows(query):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    found = database.execute(query).fetchall()
    database.close()
    return found


PRICES = np.array([19.99, np.nan], "float32")
PRICE_TABLE = {"columns": ["a"], "rows": [[19.99], [None]]}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (rows("select 1 a, 2 b"), [{"a": 1, "b": 2}]),
        (rows("select 1 id, 2 id"), [[["id", 1], ["id", 2]]]),
        (namedtuple("Place", "lat lon")(1, 2), {"lat": 1, "lon": 2}),
        (pd.DataFrame({"a": [5]}).itertuples(), [{"Index": 0, "a": 5}]),
        ([pd.StringDtype(), pd.CategoricalDtype()], ["string", "category"]),
        (pl.DataFrame({"a": [1], "b": ["x"]}).schema, {"a": "Int64", "b": "String"}),
        (pa.table({"a": [1]}).schema, {"a": "int64"}),
        ([PRICES[0], np.float16(0.1), np.array(PRICES[0])], [19.99, 0.1, 19.99]),
        (np.ma.array([PRICES, PRICES], mask=[[0, 0], [1, 0]]), [[19.99, None], [None, None]]),
        (pd.DataFrame({"a": PRICES}), PRICE_TABLE),
        (pd.DataFrame({"a": PRICES}, dtype="Float32"), PRICE_TABLE),
        (pd.Series([1], index=PRICES[:1]), {"columns": ["index", "value"], "rows": [[19.99, 1]]}),
        (pl.DataFrame({"a": PRICES}), PRICE_TABLE),
        (pa.table({"a": PRICES}), PRICE_TABLE),
        (pa.array([[19.99, None]], pa.list_(pa.float32())), [[19.99, None]]),
    ],
)
def test_rows_keep_their_names_and_types_and_short_floats_read_as_they_print(value, expected):
    assert seen(value) == expected
