import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from referencing.exceptions import Unresolvable

from toolcell import LoadError
from toolcell_runner.authoring.json_schema import JsonSchema

SCALARS = [None, True, False, 0, 1, 1.0, 2.5, -3, "", "a", "ab", "b"]
VALUES = [
    *SCALARS,
    *([], [1], [1, 1.0], [1, True], ["a", 2.5, None], [[1], [1]]),
    *({}, {"a": 1}, {"b": "a"}, {"a": "ab", "b": None}, {"ab": [1], "a": {"a": 0}}),
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
SIZES = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]
LEAVES = [
    *({"type": name} for name in [*TYPES, ["string", "null"]]),
    *({keyword: 1} for keyword in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", *SIZES]),
    *(
        {"const": 1},
        {"const": [1, True]},
        {"enum": [0, "a", {"a": 1.0}]},
        {"multipleOf": 2},
        {"pattern": "b$"},
    ),
    *({"uniqueItems": True}, {"required": ["a"]}, {"dependentRequired": {"a": ["b"]}}, {"$ref": "#/$defs/n"}),
]


def around(inner):
    single = ["items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"]
    keyword = st.one_of(
        st.tuples(st.sampled_from(single), inner | st.booleans()),
        st.tuples(
            st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"]),
            st.lists(inner, min_size=1, max_size=2),
        ),
        st.tuples(st.sampled_from(["properties", "patternProperties"]), st.fixed_dictionaries({"a": inner})),
    )
    return st.lists(keyword, min_size=1, max_size=3).map(dict)


def assert_agrees(inner):
    schema = {"type": "object", "properties": {"it": inner}, "$defs": {"n": {"type": "number"}}}
    ours, reference = JsonSchema(schema), Draft202012Validator(schema)
    ours.require_checkable()
    for value in VALUES:
        assert (not ours.check({"it": value}, limit=1)) == reference.is_valid({"it": value}), value


def test_each_keyword_agrees_with_the_reference_library():
    for leaf in LEAVES:
        assert_agrees(leaf)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.recursive(st.sampled_from(LEAVES), around, max_leaves=5))
def test_nested_schemas_agree_with_the_reference_library(schema):
    assert_agrees(schema)


def test_decimal_multiples_nullable_and_annotations_work_as_people_expect():
    price = {"type": "number", "multipleOf": 0.1, "nullable": True, "format": "money", "x-unit": "EUR"}
    schema = JsonSchema({"type": "object", "properties": {"price": price}})
    schema.require_checkable()
    assert [bool(schema.check({"price": each}, limit=1)) for each in (0.3, None, 0.35)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("inner", "told"),
    [
        ({"anyOf": [{"maxlength": 3}]}, "`maxlength`"),
        ({"type": "str"}, "'str' is none of"),
        ({"required": True}, "`required` cannot be True"),
        ({"$ref": "other.json#/a"}, "points to nothing"),
        ({"pattern": "("}, "not valid"),
        ({"default": object()}, "not valid"),
        ("string", "stands where a schema should"),
    ],
)
def test_what_cannot_be_checked_is_refused_and_not_ignored(inner, told):
    with pytest.raises(LoadError, match=told):
        JsonSchema({"type": "object", "properties": {"it": inner}}).require_checkable()


def problems(inner, value, **root):
    schema = JsonSchema({"type": "object", "properties": {"it": inner}, **root})
    schema.require_checkable()
    return schema.check({"it": value}, limit=10)


@pytest.mark.parametrize(
    ("inner", "good", "bad"),
    [
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        ({"prefixItems": [{}], "unevaluatedItems": False}, [1], [1, 2]),
        ({"contains": {"const": 1}, "minContains": 2}, [1, 1], [1]),
        ({"dependentSchemas": {"a": {"required": ["b"]}}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"$ref": "#n", "$defs": {"n": {"$anchor": "n", "type": "number"}}}, 1, "1"),
        ({"$ref": "urn:n", "$defs": {"n": {"$id": "urn:n", "type": "number"}}}, 1, "1"),
    ],
)
def test_the_rest_of_2020_12_is_checked(inner, good, bad):
    assert not problems(inner, good) and problems(inner, bad)


def test_nullable_holds_beside_any_keyword_and_through_a_reference_to_the_root():
    inner = {"$ref": "#", "enum": [{"it": None}], "nullable": True}
    assert not problems(inner, {"it": None}, **{"$schema": "http://json-schema.org/draft-07/schema#"})


def test_a_long_value_does_not_crowd_out_the_reason():
    inner = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"maxLength": 3}}]}
    assert problems(inner, ["x" * 9999]) == [(("it", 0), "Must have at most 3 characters")]


def test_a_reference_to_elsewhere_is_never_fetched(tmp_path):
    (target := tmp_path / "anything.json").write_text("{}")
    schema = JsonSchema({"type": "object", "properties": {"it": {"$ref": target.as_uri()}}})
    with pytest.raises(LoadError, match="points to nothing"):
        schema.require_checkable()
    with pytest.raises(Unresolvable):
        schema.check({"it": 1}, limit=1)


def test_the_library_is_imported_only_for_a_declared_schema():
    program = (
        "import sys; from toolcell_runner.authoring import *; import toolcell_runner.authoring.loading\n"
        "tool_of(tool(lambda a: a, name='a')).spec; assert 'jsonschema' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_template_imports_the_library_for_a_toolset_that_declares_a_schema(tmp_path):
    (tmp_path / "tools.py").write_text("@tool(json_schema={})\ndef label(): ...")
    program = (
        "import pathlib, sys; from toolcell_runner.authoring.loading import warm_up\n"
        "warm_up(root := pathlib.Path(sys.argv[1]), [root / 'tools.py']); assert 'jsonschema' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
