import pytest

from toolcell.formats import parse

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DEFINITIONS = {"Count": INTEGER, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "boolean"}]}}


def read(reply, schema):
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}, "$defs": DEFINITIONS}}]
    return parse(reply, tools).calls[0].arguments["x"]


@pytest.mark.parametrize(
    "wrapping",
    [
        "<function=f><parameter=x>\n{}\n</parameter></function>",
        "f<arg_key>x</arg_key><arg_value>{}</arg_value>",
    ],
)
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("007", "1e5", "true", "null", '"quoted"', " [1] ", "")),
        (INTEGER, "007", 7),
        (INTEGER, " -3 ", -3),
        (INTEGER, "9007199254740993.0", 9007199254740993),
        *((INTEGER, text, text) for text in ("2.5", "many", "null", "true", "1_000", "٣", "")),
        ({"type": "number"}, "1e5", 100000.0),
        ({"type": "number"}, "9007199254740993", 9007199254740993),
        *(({"type": "number"}, text, text) for text in ("nan", "inf", "1e999")),
        ({"type": "float"}, ".5", 0.5),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "boolean"}, "yes", "yes"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, NULL]}, "none", "none"),
        ({"oneOf": [STRING, INTEGER]}, "7", 7),
        ({"oneOf": [STRING, INTEGER]}, "007", "007"),
        ({"oneOf": [STRING, INTEGER]}, "7.0", "7.0"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["None", None]}, "None", "None"),
        ({"const": True}, "true", True),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "4", 4),
        ({"$ref": "#/$defs/Loop"}, "true", True),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "{}", "{}"),
        ({}, "[1]", [1]),
        (True, "plain", "plain"),
    ],
)
def test_text_gets_the_type_that_the_schema_asks_for_or_stays_text(wrapping, schema, text, value):
    assert repr(read(wrapping.format(text), schema)) == repr(value)


def test_gemma_values_are_typed_at_any_depth():
    schema = {"items": {"properties": {"code": STRING, "n": INTEGER, "either": {"anyOf": [STRING, INTEGER]}}}}
    reply = "call:f{x:[{code:007,n:<escape>7<escape>,either:<escape>7<escape>,free:7}]}"
    assert read(reply, schema) == [{"code": "007", "n": 7, "either": "7", "free": 7}]


def test_json_keeps_the_types_that_it_was_written_with():
    assert read('{"name": "f", "arguments": {"x": "7"}}', INTEGER) == "7"


def test_without_a_schema_qwen_values_are_text_and_glm_values_json():
    assert parse("<function=f><parameter=x>7</parameter></function>").calls[0].arguments == {"x": "7"}
    assert parse("f<arg_key>x</arg_key><arg_value>7</arg_value>").calls[0].arguments == {"x": 7}
