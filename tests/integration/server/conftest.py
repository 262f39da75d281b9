from pathlib import Path

import pytest

from tests.support.server import TOKENS, Server
from tests.support.stack import eventually


class Tenant:
    """One tenant's side of the API."""

    def __init__(self, http):
        self.http = http

    def send(self, method, path, status=200, **options):
        response = self.http.request(method, f"/v1{path}", **options)
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def upload_shop(self):
        file = ("shop.py", Path(__file__).with_name("shop.py").read_bytes())
        return self.send("POST", "/toolsets", 201, files={"file": file}, data={"allow": "scope:payments"})[
            "id"
        ]

    def upload_files(self, files):
        return self.send("POST", "/workspaces", 201, files=[("files", item) for item in files.items()])["id"]

    def submit(self, *steps, key=None, delay=0, **fields):
        """A step is a text, or a tool's name with its arguments."""
        script = [
            [step if isinstance(step, str) else {"tool": step[0], "arguments": step[1]}] for step in steps
        ]
        body = {"prompt": "Go.", "model": {"steps": script, "delay": delay}, "toolsets": [self.shop]} | fields
        return self.send("POST", "/jobs", 201, json=body, headers={"Idempotency-Key": key} if key else {})[
            "id"
        ]

    def wait_for(self, job_id, field):
        return eventually(lambda: (job := self.send("GET", f"/jobs/{job_id}"))[field] and job)


@pytest.fixture(scope="session")
def server(stack):
    with Server(stack) as server:
        yield server
    assert '"level": "error"' not in server.log.read_text()


@pytest.fixture(scope="session")
def bakery(server):
    with server.http(TOKENS["bakery"]) as http:
        tenant = Tenant(http)
        tenant.shop = tenant.upload_shop()
        yield tenant


@pytest.fixture(scope="session")
def session(bakery):
    """One of bakery's, which tests share and so must not close."""
    workspace = bakery.upload_files({"in put/café.txt": b"given"})
    session = bakery.send("POST", "/sessions", 201, json={"workspace": workspace, "env": {"SHOP": "bakery"}})
    yield session
    bakery.send("DELETE", f"/sessions/{session['id']}", 204)


@pytest.fixture(scope="session")
def florist(server):
    with server.http(TOKENS["florist"]) as http:
        yield Tenant(http)
