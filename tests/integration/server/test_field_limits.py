from toolcell_proto.limits import MB


def test_a_field_past_its_limit_is_named(bakery):
    body = {"prompt": "Go.", "model": {"steps": [["Hello."]]}, "settings": {"stop_sequences": ["x" * MB]}}
    detail = bakery.send("POST", "/jobs", 400, json=body)["detail"]
    assert detail.startswith("The agent's settings cannot be over 1 MB.")
