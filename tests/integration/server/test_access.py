"""These walk the OpenAPI document, so a new route is covered without a change here."""

import pytest

from tests.support.server import TOKENS


@pytest.fixture(scope="module")
def owned(bakery, session):
    """One of each thing that a path can name, all of them bakery's."""
    workspace = bakery.upload_files({"plan.txt": b"private"})
    job = bakery.submit(("refund", {"order": 1}), "Done.", workspace=workspace, key="taken", group="own")
    call = bakery.wait_for(job, "pending")["pending"][0]["call_id"]
    return {
        "toolset_id": bakery.shop,
        "workspace_id": workspace,
        "job_id": job,
        "session_id": session["id"],
        "call_id": call,
        "entry_id": call,
        "name": "own",
        "path": "plan.txt",
    }


@pytest.fixture(scope="module")
def operations(bakery):
    paths = bakery.http.get("/openapi.json").json()["paths"]
    found = [(method, path) for path, methods in paths.items() for method in methods if path != "/health"]
    assert len(found) >= 16
    return found


@pytest.mark.parametrize(
    "authorization", [None, "Bearer", "Bearer unknown-token-for-tests", TOKENS["bakery"]]
)
def test_every_route_but_health_refuses_a_missing_or_unknown_token(server, operations, owned, authorization):
    with server.http() as stranger:
        stranger.headers.update({"Authorization": authorization} if authorization else {})
        stranger.cookies["token"] = TOKENS["bakery"]
        for method, path in [*operations, ("get", "/openapi.json")]:
            response = stranger.request(method, path.format(**owned), params={"token": TOKENS["bakery"]})
            assert response.status_code == 401, path
        assert stranger.get("/health").json() == {"status": "ok"}


def test_every_route_that_names_a_thing_refuses_another_tenants_token(bakery, florist, operations, owned):
    naming = [(method, path.format(**owned)) for method, path in operations if "{" in path]
    for method, path in naming:
        body = {"calls": {"tool": "draw_lot"}, "budget": {"max_tokens": 1}}.get(path.rpartition("/")[2])
        response = florist.http.request(method, path, json=body)
        # Each tenant has its own group of any name, so florist may change florist's.
        assert response.status_code == 404 or (method != "get" and "/groups/" in path), path

    assert bakery.send("GET", f"/jobs/{owned['job_id']}")["status"] == "waiting"
    assert not (bakery.send("GET", "/groups/own")["budget"] or {}).get("max_tokens")
    for path in (path for method, path in naming if method == "get"):
        with bakery.http.stream("GET", path) as response:
            assert response.status_code == 200, path


def test_no_body_list_or_key_reaches_another_tenant(florist, owned, session):
    job = {"prompt": "Go.", "model": {"steps": [["Hi."]]}}
    for borrowed in (
        {"toolsets": [owned["toolset_id"]]},
        {"workspace": owned["workspace_id"]},
        {"workspace": owned["job_id"]},
        {"workspace": owned["session_id"]},
        {"toolsets": [session["toolset"]]},
        {"after": owned["job_id"]},
    ):
        florist.send("POST", "/jobs", 404, json=job | borrowed)
    source = b"from toolcell import tool\n@tool\ndef one() -> int:\n    return 1\n"
    toolset = florist.send("POST", "/toolsets", 201, files={"file": ("own.py", source)})["id"]
    florist.send(
        "POST", f"/toolsets/{toolset}/calls", 404, json={"tool": "one", "workspace": owned["workspace_id"]}
    )

    florist.send("POST", "/sessions", 404, json={"workspace": session["id"]})
    florist.send("POST", f"/toolsets/{session['toolset']}/calls", 404, json={"tool": "list_files"})
    florist.send("GET", f"/workspaces/{session['id']}/files//etc/passwd", 404)
    assert florist.send("GET", "/sessions") == {"sessions": []}

    own = florist.send("POST", "/jobs", 201, json=job, headers={"Idempotency-Key": "taken"})["id"]
    assert own != owned["job_id"]
    assert [job["id"] for job in florist.send("GET", "/jobs")["jobs"]] == [own]
    status = florist.send("GET", "/status")
    assert status["tenant"] == "florist"
    assert all(isinstance(role["sandboxes"], int) and role["host"] is None for role in status["roles"])
