from toolcell.models.parameters import as_plain_object

NODE = {"properties": {"next": {"$ref": "#/$defs/Node"}}, "required": ["next"]}


def test_a_root_that_is_a_reference_becomes_its_definition():
    definitions = {"$defs": {"Node": NODE}}

    assert as_plain_object({"$ref": "#/$defs/Node", **definitions}) == {
        "type": "object",
        **NODE,
        **definitions,
    }


def test_alternatives_offer_all_their_properties_and_require_none():
    schema = {"oneOf": [{"$ref": "#/$defs/Node"}, {"properties": {"id": {}}}], "$defs": {"Node": NODE}}

    plain = as_plain_object(schema)

    assert set(plain) == {"type", "properties", "$defs"} and set(plain["properties"]) == {"next", "id"}
    assert "oneOf" in schema
