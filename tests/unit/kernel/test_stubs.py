"""What a model reads of the tools that its code can call, and the functions that it then has."""

import ast
import json
import os
import sys
from types import ModuleType

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.coding.stubs import write_stubs
from toolcell.coding.toolset.calls import define
from toolcell_proto.tools import ToolSpec

ORDER = ToolSpec(
    name="shop.order",
    description="Place an order.",
    parameters={
        "type": "object",
        "properties": {
            "gift-note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
            "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "description": "What\nto send."},
            "from": {"type": "string", "format": "date"},
        },
        "required": ["lines"],
        "$defs": {
            "Line": {
                "properties": {
                    "size": {"enum": ["small", "large"], "description": "Of the cup."},
                    "extras": {"type": "array", "items": {"$ref": "#/$defs/Line"}},
                },
                "required": ["size"],
            }
        },
    },
    returns={"properties": {"order-id": {"type": "integer"}}, "required": ["order-id"]},
)


def code_of(stubs):
    return stubs.text.partition("```python\n")[2].removesuffix("\n```")


def functions_for(*tools):
    """Each returns the request that it sent."""
    stubs = write_stubs(tools)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "toolcell", ModuleType("toolcell"))
        return define(stubs.functions, stubs.classes, lambda sent: json.dumps({"output": sent.decode()}))


def test_a_tool_is_shown_as_a_typed_function():
    assert (
        code_of(write_stubs([ORDER]))
        == '''\
class Line(TypedDict):
    size: Literal["small", "large"]  # Of the cup.
    extras: NotRequired[list[Line]]

ShopOrderResult = TypedDict("ShopOrderResult", {
    "order-id": int,
})

def shop_order(lines: list[Line], gift_note: str | None = None, from_: str = ...) -> ShopOrderResult:
    """Place an order.

    Args:
        lines: What to send.
        from_: (format date)
    """'''
    )


def test_a_function_sends_the_tools_own_names_and_leaves_defaults_to_it():
    names = functions_for(ORDER, ToolSpec(name="shop_order"), ToolSpec(name="import"))

    assert names["shop_order_2"]([names["Line"](size="small")], from_="today") == (
        'shop.order\n{"lines": [{"size": "small"}], "from": "today"}'
    )
    assert names["shop_order_2"]([], **{"gift-note": "Hi"}) == 'shop.order\n{"lines": [], "gift-note": "Hi"}'
    assert (names["shop_order"](), names["import_"](any=1)) == ("shop_order\n{}", 'import\n{"any": 1}')


def sent_as(value):
    return json.loads(functions_for(ToolSpec(name="tool"))["tool"](a=value).partition("\n")[2])["a"]


def test_an_entry_of_a_folder_is_sent_as_its_path(tmp_path):
    (tmp_path / "a").touch()
    assert sent_as(list(os.scandir(tmp_path))) == [str(tmp_path / "a")]


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_numpys_times_are_sent_as_times_in_any_unit(unit):
    times = np.array(["2020-01-02T03:04:05", "NaT"], f"M8[{unit}]")

    assert sent_as([times[0], times]) == ["2020-01-02T03:04:05", ["2020-01-02T03:04:05", None]]
    assert sent_as(np.timedelta64(90, "s").astype(f"m8[{unit}]")) == "P0DT90.000000S"


KEYS = st.sampled_from(
    "type properties required items anyOf allOf enum const $ref $defs default title class a-b 1 é".split()  # noqa: SIM905
)
LEAVES = st.sampled_from([None, True, 3, "object", "array", "string", "#", "#/$defs/a-b", "class", "a\nb"])
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4)
)
SCHEMAS = st.dictionaries(KEYS, JSON, max_size=4)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(SCHEMAS, SCHEMAS)
def test_any_schema_gives_valid_python_and_a_function(properties, other):
    tool = ToolSpec(name="tool", parameters=other | {"properties": properties}, returns=other)

    ast.parse(code_of(write_stubs([tool])))
    assert callable(functions_for(tool)["tool"])


def test_a_tool_does_not_replace_a_builtin():
    names = functions_for(ToolSpec(name="list"))
    assert "list" not in names and names["list_"](a={1: 2}.keys()) == 'list\n{"a": [1]}'


def test_tools_share_a_recursive_class():
    other = ToolSpec(name="other", parameters=json.loads(json.dumps(ORDER.parameters)))
    assert "Line_2" not in write_stubs([ORDER, other]).text
