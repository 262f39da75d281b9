import json


def test_a_group_is_budgeted_retried_exported_and_deleted_by_its_own_tenant(bakery, florist):
    path = "/groups/night%2F3"
    bakery.send("PUT", f"{path}/budget", 422, json={"max_token": 1})
    bakery.send("PUT", f"{path}/budget", json={"max_tokens": 1})
    first, second = (
        bakery.wait_for(bakery.submit("Done.", group="night/3", metadata={"row": row}), "result")
        for row in (1, 2)
    )
    assert second["result"]["finish_reason"] == "group_budget"
    for route in (path, f"/jobs/{second['id']}"):
        florist.send("DELETE", route, 404)
        florist.send("POST", f"{route}/retry", 404)
    florist.send("GET", "/export?group=night/3", 404)

    bakery.send("PUT", f"{path}/budget", json={})
    assert bakery.send("POST", f"{path}/retry") == {"retried": 1, "skipped": {}}

    assert bakery.wait_for(second["id"], "result")["status"] == "succeeded"
    lines = bakery.http.get("/v1/export?group=night/3").text.splitlines()
    assert [json.loads(line)["metadata"] for line in lines] == [{"row": 1}, {"row": 2}]
    assert bakery.send("DELETE", f"/jobs/{first['id']}") == {"kept_by": []}
    bakery.send("DELETE", path, 204)
    bakery.send("GET", f"/jobs/{second['id']}", 404)
