from urllib.parse import quote


def test_groups_are_paged_and_read_by_their_own_tenant(bakery, florist):
    for name in ("older", "night/2 é?"):
        job = bakery.wait_for(bakery.submit("Done.", group=name), "result")
    path = f"/groups/{quote(name, safe='')}"

    group = bakery.send("GET", path)

    assert group["counts"]["succeeded"] == 1 and group["usage"]["requests"] == 1
    assert group["usage"] == job["usage"] == job["result"]["usage"]
    assert bakery.send("GET", "/groups?limit=1") == {"groups": [group], "next": name}
    assert bakery.send("GET", "/groups", params={"before": name})["groups"][0]["name"] == "older"
    florist.send("GET", path, 404)


def test_max_cost_reaches_the_job(bakery):
    job = bakery.wait_for(bakery.submit("Done.", max_cost=0.5), "result")

    assert "has no known price" in job["result"]["error"]
