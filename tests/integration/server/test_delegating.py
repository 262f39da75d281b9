from base64 import b64encode

from tests.support.components import PROJECT

ASK = {"name": "ask", "json_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
ASKER = {
    "name": "asker",
    "model": {"steps": [[{"tool": "ask", "arguments": {"city": "Oslo"}}], ["It is {{result}}."]]},
    "caller_tools": [ASK],
}


def test_a_sub_agents_call_of_a_callers_tool_is_answered_on_its_parent(bakery, florist):
    job = bakery.submit(("asker", {"prompt": "Go."}), "{{result}}", agents=[ASKER])
    view = bakery.wait_for(job, "requests")
    [request] = view["requests"]
    assert (view["status"], request["agent"], request["arguments"]) == ("waiting", "asker", {"city": "Oslo"})

    path = f"/jobs/{job}/calls/{request['call_id']}/answer"
    image = {"data": b64encode((PROJECT / "tests/unit/models/images/plain.png").read_bytes()).decode()}
    florist.send("POST", path, 404, json={"output": "stolen"})
    calls = f"/jobs/{job}/calls/{job}.9.9"
    assert "`requests`" in bakery.send("POST", f"{calls}/answer", 400, json={"output": 1})["detail"]
    assert "`pending`" in bakery.send("POST", f"{calls}/approve", 400)["detail"]
    assert "not both" in bakery.send("POST", path, 400, json={"output": 1, "error": "No."})["detail"]
    assert "not base64" in bakery.send("POST", path, 400, json={"images": [{"data": "?"}]})["detail"]
    assert bakery.send("POST", path, json={"output": "cold", "images": [image]})["requests"] == []
    assert bakery.wait_for(job, "result")["result"]["text"] == "It is cold."
    assert bakery.send("GET", f"/jobs/{request['call_id'].split('.')[0]}")["parent_id"] == job
