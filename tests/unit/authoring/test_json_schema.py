import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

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
        ({"unevaluatedProperties": False}, "`unevaluatedProperties`, which toolcell cannot check"),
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
