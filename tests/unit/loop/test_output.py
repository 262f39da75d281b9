import json
from decimal import Decimal

import pytest
from pydantic import BaseModel, TypeAdapter

from toolcell.loop import validation
from toolcell.loop.output import check_output_schema, output_from_call, output_from_text, output_tool
from toolcell_proto.errors import UsageError


class City(BaseModel):
    name: str
    suburbs: list["City"] = []


@pytest.mark.parametrize(
    ("kind", "value"), [(int, 42), (list[City], [{"name": "Oslo"}]), (City, {"name": "Oslo", "suburbs": []})]
)
def test_an_answer_that_is_no_plain_object_is_wrapped_for_the_tool(kind, value):
    schema = TypeAdapter(kind).json_schema()
    parameters = output_tool(schema).parameters

    assert parameters["required"] == ["result"] and parameters.get("$defs") == schema.get("$defs")
    assert output_from_call(schema, json.dumps({"result": value})) == value
    with pytest.raises(ValueError, match="not as the schema asks"):
        output_from_call(schema, '{"result": "other"}')


def test_a_decimal_in_an_answer_keeps_every_digit():
    digits = "12345678901234567.89"
    alone, named = (TypeAdapter(kind).json_schema() for kind in (Decimal, dict[str, Decimal]))

    assert output_from_call(alone, f'{{"result": {digits}}}') == digits
    assert output_from_call(named, f'{{"total": {digits}}}') == {"total": digits}
    assert output_from_text(named, f'{{"total": {digits}}}') == {"total": digits}


def test_an_answer_may_be_text_in_a_fence():
    assert output_from_text({"type": "array"}, "```json\n[1]\n```\n") == [1]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"items": {"$ref": "http://127.0.0.1:9/schema"}}, "Put that schema in its"),
        ({"patternProperties": {"^a": {}}}, "patternProperties"),
        ({"unevaluatedItems": False}, "Use items instead"),
        ({"description": "long " * 60_000}, "over 256 KB"),
        (json.loads('{"not":' * 150 + "{}" + "}" * 150), "too deep"),
        ({"pattern": "("}, r"not valid at \$.pattern"),
        ({"type": "number", "minimum": "one"}, r"not valid at \$.minimum"),
    ],
)
def test_a_bad_schema_is_refused(schema, words):
    with pytest.raises(UsageError, match=words):
        check_output_schema(schema)


def test_a_reference_to_nothing_is_the_callers_fault():
    with pytest.raises(UsageError, match="does not define"):
        output_from_text({"$ref": "#/$defs/Missing"}, "1")


def test_a_pattern_that_backtracks_is_answered_at_once():
    inner = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"}

    assert output_from_text({"items": inner}, '["aa"]') == ["aa"]
    with pytest.raises(ValueError, match="does not match"):
        output_from_text({"items": inner}, json.dumps(["a" * 60 + "!"]))


def test_a_schema_that_doubles_at_each_level_is_stopped(monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_SECONDS", 0.05)
    levels = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}

    with pytest.raises(UsageError, match="Simplify"):
        output_from_text({"$ref": "#/$defs/0", "$defs": levels | {"40": {}}}, "1")


def test_checking_the_schema_itself_is_stopped_too(monkeypatch):
    monkeypatch.setattr(validation, "MAX_VALIDATION_SECONDS", 0.05)

    with pytest.raises(UsageError, match="Simplify"):
        check_output_schema({"allOf": [{}] * 80_000})


def test_many_objects_are_found_unique_without_comparing_each_pair():
    rows = [{"n": number} for number in range(30_000)]

    assert output_from_text({"uniqueItems": True}, json.dumps(rows)) == rows
    assert output_from_text({"uniqueItems": True}, '[1, true, "1", [], {}]')
    with pytest.raises(ValueError, match="repeated"):
        output_from_text({"uniqueItems": True}, '[{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}]')


def test_a_field_may_be_named_like_a_keyword():
    with pytest.raises(ValueError, match="not of type 'string'"):
        output_from_text({"properties": {"$schema": {"type": "string"}}}, '{"$schema": 1}')
