"""The walk is over the application's own routes, so a new one is covered without a change here."""

import json
import re
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi.routing import iter_route_contexts

from tests.integration.server.conftest import Tenant
from tests.support.server import Server, read_events
from tests.support.stack import eventually
from toolcell.server.app import create_app
from toolcell.server.scopes import NEEDS, needed_for
from toolcell.server.tokens import Tokens

SCOPES = {"reader": ["read"], "robot": ["submit"], "alice": ["approve"], "developer": ["read", "submit"]}


def token_of(name):
    return f"{name}-token-for-tests"


@pytest.fixture(scope="module")
def guarded(stack, tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "toolcell.toml"

    def configure(**more):
        path.write_text(
            "".join(
                f'[named_tokens.{name}]\ntoken = "{token_of(name)}"\nscopes = {scopes}\ntenant = "bakery"\n'
                for name, scopes in (SCOPES | more).items()
            )
        )

    configure(leaver=["read", "submit"])
    configured = SimpleNamespace(folder=stack.folder, env=stack.env | {"TOOLCELL_CONFIG": str(path)})
    with Server(configured) as server:
        server.configure = configure
        yield server
    assert '"level": "error"' not in server.log.read_text()


@pytest.fixture(scope="module")
def holders(guarded, bakery):
    with ExitStack() as held:
        names = [*SCOPES, "leaver"]
        holders = {name: Tenant(held.enter_context(guarded.http(token_of(name)))) for name in names}
        for holder in holders.values():
            holder.shop = bakery.shop
        yield holders


@pytest.fixture(scope="module")
def routes():
    client = SimpleNamespace(over=lambda _: None, services=SimpleNamespace(impatient=None))
    contexts = iter_route_contexts(create_app(client, Tokens({}))._app.routes)
    found = {(method, each.path_format) for each in contexts for method in each.methods or ()}
    return {(method, path) for method, path in found if path not in ("/", "/health") and method != "HEAD"}


def test_every_route_refuses_a_token_that_lacks_its_scopes(holders, routes):
    assert len(routes) > 25
    for method, template in routes:
        path = re.sub(r"{\w+}", "0" * 20, template)
        needed = needed_for(method, path)
        assert needed or path in ("/v1/me", "/openapi.json")
        assert method == "GET" or set(needed) - {"read"}, path
        for name in SCOPES:
            held = holders[name].send("GET", "/me")["scopes"]
            with holders[name].http.stream(method, path) as response:
                if missing := [scope for scope in needed if scope not in held]:
                    refusal = json.loads(response.read())
                    assert (response.status_code, refusal["missing_scopes"]) == (403, missing), path
                    assert f"`{missing[0]}`" in refusal["detail"]
                else:
                    assert response.status_code != 403, path
                if response.status_code == 201 and path == "/v1/sessions":
                    holders[name].send("DELETE", f"/sessions/{json.loads(response.read())['id']}", 204)


def test_the_table_names_only_real_routes_and_any_other_change_needs_every_scope(routes):
    assert {tuple(route.replace(":path}", "}").split()) for route in NEEDS} <= routes
    assert needed_for("POST", "/v1/not-yet-written") == ("read", "submit", "approve")
    assert needed_for("PUT", "/v1/workspaces/any/files/a/b.txt") == ("submit",)


def test_a_token_that_only_submits_cannot_approve_its_own_calls(holders):
    robot, refund = holders["robot"], {"tool": "refund", "arguments": {"order": 1}}
    job = {"prompt": "Go.", "model": {"steps": [[refund]]}, "toolsets": [robot.shop]}
    calls = f"/toolsets/{robot.shop}/calls"
    for path, options in [
        ("/jobs", {"json": job | {"approval": {"*": "allow"}}}),
        ("/jobs", {"json": job | {"agents": [{"name": "helper", "approval": {"refund": "allow"}}]}}),
        (calls, {"json": refund | {"approved": True}}),
        ("/toolsets", {"files": {"file": ("own.py", b"")}}),
    ]:
        assert robot.send("POST", path, 403, **options)["missing_scopes"] == ["approve"]
    assert robot.send("POST", calls, json=refund)["error"]["kind"] == "denied"
    assert robot.send("POST", "/jobs", 403, json=job | {"after": "0" * 20})["missing_scopes"] == ["read"]


def test_a_decision_records_the_tokens_name_and_no_other(holders, bakery):
    robot, alice = holders["robot"], holders["alice"]
    assert alice.send("GET", "/me") == {"tenant": "bakery", "name": "alice", "scopes": ["read", "approve"]}
    assert bakery.send("GET", "/me")["scopes"] == ["read", "submit", "approve"]
    job = robot.submit(("refund", {"order": 1}), "Done.", approval={"*": "ask"})
    call = f"/jobs/{job}/calls/{alice.wait_for(job, 'pending')['pending'][0]['call_id']}"
    alice.send("POST", f"{call}/deny", 422, json={"by": "bob"})
    alice.send("POST", f"{call}/approve", json={"by": "bob"})
    with alice.http.stream("GET", f"/v1/jobs/{job}/events") as response:
        assert [event["by"] for event in read_events(response) if event["type"] == "decision"] == ["alice"]


def test_a_revoked_token_loses_its_streams_and_its_half_sent_request(guarded, holders, bakery):
    leaver, reader = holders["leaver"], holders["reader"]
    job = leaver.submit(("refund", {"order": 1}), "Done.")
    begun, revoked, late = threading.Event(), threading.Event(), []

    def slow_body():
        yield b'{"prompt": "Go.", '
        begun.set()
        revoked.wait(60)
        yield b'"model": {"steps": [["Hi."]]}}'

    headers = {"Content-Type": "application/json"}
    sender = threading.Thread(
        target=lambda: late.append(leaver.http.post("/v1/jobs", content=slow_body(), headers=headers))
    )
    sender.start()
    with (
        leaver.http.stream("GET", "/v1/changes") as changes,
        leaver.http.stream("GET", f"/v1/jobs/{job}/events") as events,
        reader.http.stream("GET", f"/v1/jobs/{job}/events") as spared,
    ):
        begun.wait(60)
        guarded.configure()
        for stream in (changes, events):
            *_, last = read_events(stream)
            assert (last["type"], last["status"]) == ("problem", 401)
        revoked.set()
        sender.join()
        assert late[0].json() == {"detail": last["detail"]}
        leaver.send("GET", "/me", 401)
        bakery.send("POST", f"/jobs/{job}/cancel")
        assert list(read_events(spared))[-1]["type"] == "finish"


@pytest.mark.slow
def test_a_broken_file_of_settings_changes_no_token(guarded, holders):
    guarded.configure(typist=["reed"])
    eventually(lambda: "`named_tokens.typist.scopes.0`" in guarded.log.read_text())
    assert holders["reader"].send("GET", "/me")["name"] == "reader"
    guarded.configure(typist=["read"])
    with guarded.http(token_of("typist")) as typist:
        eventually(lambda: typist.get("/v1/jobs").is_success)
