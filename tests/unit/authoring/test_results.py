"""Every value that a tool returns reaches the model, or the call fails and says why."""

import dataclasses
import datetime
import json
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_serializer

from toolcell import Image, ToolContext, tool
from toolcell_runner.authoring import tool_of

MOMENT = "2031-01-02T03:04:05.000000006"


def call(value):
    return tool_of(tool(lambda: value)).invoke("{}", ToolContext())


def seen(value):
    result = call(value)
    assert result.ok, result.error.message
    return json.loads(result.for_model())


@dataclasses.dataclass(frozen=True)
class Box:
    it: Any


class Report(BaseModel):
    it: Any


def test_concatenated_frames_keep_every_row():
    frame = pd.concat([pd.DataFrame({"a": [1, 2]}), pd.DataFrame({"a": [3, 4]})])
    assert seen(frame) == {"columns": ["index", "a"], "rows": [[0, 1], [1, 2], [0, 3], [1, 4]]}


def test_a_frame_grouped_by_month_names_its_months():
    frame = pd.DataFrame({"day": pd.to_datetime(["2031-01-02", "2031-01-09", "2031-02-01"]), "n": [1, 2, 4]})
    totals = frame.groupby(frame.day.dt.to_period("M"))[["n"]].sum()
    assert seen(totals) == {"columns": ["day", "n"], "rows": [["2031-01", 3], ["2031-02", 4]]}


def test_a_pivot_says_what_its_columns_are():
    frame = pd.DataFrame({"shop": ["a"], "year": [2031], "n": [1]}).pivot(index="shop", columns="year")
    assert seen(frame) == {
        "columns": ["shop", ["n", 2031]],
        "rows": [["a", 1]],
        "column_levels": [None, "year"],
    }


RECORDS = np.array([(1, MOMENT)], dtype=[("n", "i4"), ("at", "M8[ns]")])
NANOSECONDS = int(np.datetime64(MOMENT).astype("i8"))


@pytest.mark.parametrize(
    ("value", "output"),
    [
        (np.array(["2031-01-02", MOMENT, "NaT"], "M8[ns]"), ["2031-01-02T00:00:00", MOMENT, None]),
        (np.array([3600 * 10**9, 5], "m8[ns]"), ["PT1H", "5 nanoseconds"]),
        ([np.timedelta64(2, "M"), np.array(MOMENT, "M8[ns]")], ["2 months", MOMENT]),
        (RECORDS, [{"n": 1, "at": MOMENT}]),
        (np.ma.array(RECORDS, mask=[(True, False)]), [{"n": None, "at": MOMENT}]),
        (np.ma.array(np.array([MOMENT] * 2, "M8[ns]"), mask=[0, 1]), [MOMENT, None]),
        (np.array([1.5], np.longdouble), ["1.5"]),
        (pd.DataFrame(columns=["a"]), {"columns": ["a"], "rows": []}),
        (pd.Series([pd.NA, pd.NaT]), {"columns": ["value"], "rows": [[None], [None]]}),
        (pd.DataFrame({"a": [1]}).dtypes, {"columns": ["index", "value"], "rows": [["a", "int64"]]}),
        (
            pl.Series([[NANOSECONDS], None], dtype=pl.List(pl.Datetime("ns"))),
            [[MOMENT.replace("T", " ")], None],
        ),
        (pl.Series([{"a": [1]}, None]), [{"a": [1]}, None]),
        (pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)), [[1, 2]]),
        (pl.Series([5], dtype=pl.Duration("ns")), ["PT0.000000005S"]),
        (
            pa.array([{"at": [5]}], pa.struct({"at": pa.list_(pa.time64("ns"))})),
            [{"at": ["00:00:00.000000005"]}],
        ),
        (pa.chunked_array([[5, None]], pa.duration("ns")), ["5 nanoseconds", None]),
    ],
)
def test_times_records_and_gaps_are_readable(value, output):
    assert seen(value) == output


@pytest.mark.parametrize("holder", [dict, Box, Report, lambda it: Report(it=Box(it))])
@pytest.mark.parametrize(
    ("value", "output"),
    [
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        ([{b"k": 1, "k": 2}], [[["k", 1], ["k", 2]]]),
        ([pd.NaT, pd.Timestamp(MOMENT), float("inf")], [None, MOMENT, "Infinity"]),
        (Image(data=b"\x89PNG"), "[image 1: image/png]"),
    ],
)
def test_nothing_is_lost_inside_a_mapping_a_dataclass_or_a_model(holder, value, output):
    assert seen(holder(it=value)) in ({"it": output}, {"it": {"it": output}})


def test_a_model_still_decides_what_it_shows():
    class Account(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        frame: pd.DataFrame = Field(serialization_alias="table")
        closed: datetime.datetime
        counts: dict[int | str, float]
        chart: Image
        scan: Image = Field(exclude=True)
        key: SecretStr
        card: str

        @field_serializer("card", when_used="json")
        def mask(self, card):
            return card[-2:]

    image = Image(data=b"\x89PNG")
    fields = {"counts": {1: 1, "1": 2}, "chart": image, "scan": image, "key": "k", "card": "1234"}
    result = call(
        Account.model_construct(
            **fields | {"key": SecretStr("k")}, frame=pd.DataFrame({"a": [1]}), closed=pd.NaT
        )
    )
    assert result.images == (image,)
    assert result.output == {
        "table": {"columns": ["a"], "rows": [[1]]},
        "closed": None,
        "counts": [[1, 1], ["1", 2]],
        "chart": "[image 1: image/png]",
        "key": "**********",
        "card": "34",
    }


@pytest.mark.parametrize(
    ("value", "told"),
    [
        (pd.DataFrame({"a": [b"\xff"]}), "base64"),
        (pd.Series([object()]), "of type object"),
        (Report(it=object()), "of type object"),
        (pl.LazyFrame({"a": [1]}), "of type LazyFrame"),
    ],
)
def test_what_cannot_be_sent_fails_and_says_why(value, told):
    message = call(value).error.message
    assert "The tool ran" in message and told in message


# For each type: a column made from small numbers, and how each of those numbers must read.
DAY = np.datetime64("2031-01-01", "ns")
PLAIN = {
    "integer": (lambda ns: np.array(ns, "i8") + 2**60, lambda n: n + 2**60),
    "float": (lambda ns: np.array([n / 4 or np.nan for n in ns], "f8"), lambda n: n / 4 or None),
    "boolean": (lambda ns: np.array(ns, "i8") > 2, lambda n: n > 2),
    "text": (lambda ns: np.array([f"é{n}" for n in ns], "U2"), lambda n: f"é{n}"),
    "bytes": (lambda ns: np.array([b"b%d" % n for n in ns], "S2"), lambda n: f"b{n}"),
    "time": (lambda ns: DAY + np.array(ns, "i8") + 1, lambda n: f"2031-01-01T00:00:00.00000000{n + 1}"),
}
PANDAS = PLAIN | {
    "position": (lambda ns: np.array(ns, "i8"), lambda n: n),
    "nullable": (lambda ns: pd.array([n or None for n in ns], "Int64"), lambda n: n or None),
    "category": (lambda ns: pd.Categorical([f"c{n}" for n in ns]), lambda n: f"c{n}"),
    "period": (
        lambda ns: pd.PeriodIndex([f"2031-0{n + 1}" for n in ns], freq="M"),
        lambda n: f"2031-0{n + 1}",
    ),
    "duration": (lambda ns: pd.to_timedelta(ns, unit="h"), lambda n: f"0 days 0{n}:00:00"),
    "interval": (lambda ns: pd.cut(np.array(ns, "f8") + 0.5, range(7)), lambda n: f"({n}, {n + 1}]"),
    "zoned": (
        lambda ns: pd.DatetimeIndex([f"2031-01-0{n + 1}" for n in ns], tz="Asia/Tokyo"),
        lambda n: f"2031-01-0{n + 1}T00:00:00+09:00",
    ),
    "mixed": (
        lambda ns: np.array([[1, "1", Decimal("1.5"), 2.5, "x"][n] for n in ns], object),
        lambda n: [1, "1", "1.5", 2.5, "x"][n],
    ),
}
NAMES = st.sampled_from(["a", "b", "index", "", "1", 1, 0, 2.5])
HOLDERS = st.sampled_from([dict, Box, Report])


@st.composite
def columns(draw, kinds, names=NAMES, min_size=1):
    """A name, the values and how they must read, for each of some columns of one length."""
    length, drawn = draw(st.integers(0, 4)), []
    for kind in draw(st.lists(st.sampled_from(sorted(kinds)), min_size=min_size, max_size=5)):
        numbers = draw(st.lists(st.integers(0, 4), min_size=length, max_size=length))
        make, read = kinds[kind]
        drawn.append((draw(names), make(numbers), [read(n) for n in numbers]))
    return drawn


def table(names, texts):
    return {"columns": list(names), "rows": [list(row) for row in zip(*texts, strict=True)]}


@settings(max_examples=200)
@given(columns(PANDAS), st.integers(0, 3), HOLDERS, st.booleans())
def test_every_value_of_a_pandas_frame_or_series_reaches_the_model(drawn, levels, holder, as_series):
    names, values, texts = zip(*drawn, strict=True)
    levels = min(levels, len(drawn) - 1)
    frame = pd.DataFrame(dict(enumerate(values)))
    if levels:
        frame = frame.set_index(list(range(levels)))
        frame.index.names = names[:levels]
    frame.columns = pd.Index(names[levels:], dtype=object)
    value = frame.iloc[:, 0] if as_series and frame.shape[1] == 1 else frame
    assert seen(holder(it=value)) == {"it": table(names, texts)}


@settings(max_examples=100)
@given(columns(PLAIN, st.sampled_from("ab")), HOLDERS)
def test_every_value_of_numpy_polars_and_pyarrow_reaches_the_model(drawn, holder):
    def read(value):  # The libraries part a date from its time with a space, or with a T.
        return json.loads(json.dumps(seen(holder(it=value))["it"]).replace("-01 00", "-01T00"))

    names, values, texts = zip(*drawn, strict=True)
    distinct = [f"{name}{position}" for position, name in enumerate(names)]
    assert read(values) == list(texts)
    assert read(values[0].reshape(1, -1)) == [texts[0]]
    hidden = [position % 2 for position in range(len(texts[0]))]
    assert read(np.ma.array(values[0], mask=hidden)) == [
        None if h else t for h, t in zip(hidden, texts[0], strict=True)
    ]
    records = [dict(zip(distinct, row, strict=True)) for row in zip(*texts, strict=True)]
    assert read(np.rec.fromarrays(values, names=distinct)) == records
    assert read(pl.DataFrame(dict(zip(distinct, values, strict=True)))) == table(distinct, texts)
    assert read(pa.table(list(values), names=names)) == table(names, texts)


def test_a_models_own_serializer_gets_the_real_value():
    class Score(BaseModel):
        best: float

        @field_serializer("best")
        def capped(self, best):
            return min(best, 100)

    assert seen(Score(best=float("inf"))) == {"best": 100}
