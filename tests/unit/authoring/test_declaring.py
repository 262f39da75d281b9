import datetime
import enum
import inspect
import pickle
import sys
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from toolcell import LoadError, Permissions, ToolContext, ToolFailure, tool
from toolcell_runner.authoring import tool_of
from toolcell_runner.authoring.docstrings import parse_docstring


class Unit(enum.Enum):
    METRIC = "metric"
    IMPERIAL = "imperial"


class Node(BaseModel):
    """A tree."""

    children: list["Node"] = []


@tool
def double(number: int) -> int:
    return 2 * number


def spec_of(function, **options):
    return tool_of(tool(**options)(function)).spec


def test_a_decorated_function_is_still_an_ordinary_function():
    assert double(4) == 8
    assert pickle.loads(pickle.dumps(double)) is double
    assert tool_of(double).name == "double"
    assert tool_of(len) is None


def test_a_bound_method_can_be_a_tool():
    class Counter:
        def count(self, text: str) -> int:
            return len(text)

    count = tool_of(tool(Counter().count))
    assert (count.spec.name, count.invoke('{"text": "abc"}', ToolContext()).output) == ("count", 3)


def test_decorating_looks_at_neither_the_signature_nor_the_options(monkeypatch):
    monkeypatch.setattr(inspect, "signature", None)
    monkeypatch.setattr(inspect, "getdoc", None)
    assert tool(timeout="nonsense")(lambda: 1)() == 1


def test_the_schema_comes_from_hints_defaults_fields_and_the_docstring():
    def forecast(
        ctx: ToolContext,
        city: str,
        day: datetime.date,
        hours: Annotated[int, Field(ge=1, description="From Field.")] = 6,
        unit: Unit = Unit.METRIC,
        detail: Literal["low", "high"] = Field("low", description="How much."),
    ):
        """Tell the weather.

        Args:
            city: Its English name.
            hours: Loses to Field.
        """

    spec = spec_of(forecast)
    assert spec.description == "Tell the weather."
    assert spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["city", "day"],
        "properties": {
            "city": {"type": "string", "description": "Its English name."},
            "day": {"type": "string", "format": "date"},
            "hours": {"type": "integer", "minimum": 1, "default": 6, "description": "From Field."},
            "unit": {"$ref": "#/$defs/Unit", "default": "metric"},
            "detail": {
                "type": "string",
                "enum": ["low", "high"],
                "default": "low",
                "description": "How much.",
            },
        },
        "$defs": {"Unit": {"type": "string", "title": "Unit", "enum": ["metric", "imperial"]}},
    }


def test_one_model_is_the_whole_input_and_an_object_even_if_recursive():
    def prune(ctx: ToolContext, tree: Node): ...

    spec = spec_of(prune)
    assert (spec.parameters["type"], list(spec.parameters["properties"])) == ("object", ["children"])
    assert spec.description == "A tree."


def test_hints_may_be_strings_and_the_return_type_is_never_evaluated():
    def convert(ctx: "ToolContext", unit: "Unit | None" = None) -> "OnlyForTypeCheckers": ...  # noqa: F821

    assert list(spec_of(convert).parameters["properties"]) == ["unit"]


def test_options_reach_the_spec():
    permissions = Permissions(destructive=True)
    options = {"timeout": 2.5, "memory": "1.5 GiB", "disk": "64mb", "retries": 2, "idempotent": True}
    spec = spec_of(lambda: 1, name="a.b", description="Mine.", permissions=permissions, **options)
    assert (spec.name, spec.description, spec.permissions) == ("a.b", "Mine.", permissions)
    assert (spec.timeout_seconds, spec.retries, spec.idempotent) == (2.5, 2, True)
    assert (spec.memory_bytes, spec.disk_bytes) == (1536 * 2**20, 64 * 2**20)


def takes_a_socket(connection: pickle.Pickler): ...
def takes_the_undefined(thing: "Missing"): ...  # noqa: F821
def method(self, text: str): ...
def plain(text: str): ...


@pytest.mark.parametrize(
    ("function", "options", "told"),
    [
        (plain, {"timeout": 0}, "`timeout` is 0"),
        (plain, {"timout": 5}, "no option `timout`"),
        (plain, {"memory": "lots"}, 'such as "512MB"'),
        (plain, {"retries": -1}, "`retries` is -1"),
        (plain, {"name": "two words"}, "`name` is 'two words'"),
        (plain, {"permissions": ["network"]}, "`permissions`"),
        (plain, {"json_schema": {"type": "object", "properties": {"other": {}}}}, "offers `other`"),
        (takes_a_socket, {}, "JSON cannot fill.*Pickler"),
        (takes_the_undefined, {}, "hint of `thing`.*Missing"),
        (method, {}, "is a method"),
    ],
)
def test_a_declaration_that_cannot_work_is_named(function, options, told):
    with pytest.raises(LoadError, match=told):
        spec_of(function, **options)


def test_a_name_given_without_its_keyword_is_explained():
    with pytest.raises(TypeError, match="name='add'"):
        tool("add")


def test_a_context_hides_its_secrets_and_a_failure_crosses_processes():
    assert "hunter2" not in repr(ToolContext(secrets={"KEY": "hunter2"}))
    failure = pickle.loads(pickle.dumps(ToolFailure("busy", "Later.", details=[1], retryable=True)))
    assert (failure.code, failure.message, failure.details, failure.retryable) == (
        "busy",
        "Later.",
        [1],
        True,
    )


GOOGLE = """Find it.

Args:
    query (dict(str, int)): What to find,
        note: on two lines.

    limit: How many.

Returns:
    The hits.
"""
NUMPY = """Find it.

Parameters
----------
query : str
    What to find,
    note: on two lines.
limit
    How many.

Returns
-------
    The hits.
"""
SPHINX = """Find it.

:param str query: What to find,
    note: on two lines.
:param limit: How many.
:type limit: int
:returns: The hits.
"""


@pytest.mark.parametrize("text", [GOOGLE, NUMPY, SPHINX])
def test_each_docstring_style_gives_its_parameters_and_keeps_the_rest(text):
    description, parameters = parse_docstring(text)
    assert parameters == {"query": "What to find, note: on two lines.", "limit": "How many."}
    assert description.startswith("Find it.\n\n") and description.endswith("The hits.")
    assert "limit" not in description


def test_a_docstring_may_begin_with_its_arguments():
    def find(query: str):
        """Args:
        query: What to find.
        """

    assert "What to find." in spec_of(find).model_dump_json()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Hints are evaluated late only from Python 3.14.")
def test_a_return_hint_may_name_what_only_a_type_checker_sees():
    @tool
    def count(rows: int) -> DataFrame: ...  # noqa: F821

    assert list(tool_of(count).spec.parameters["properties"]) == ["rows"]
