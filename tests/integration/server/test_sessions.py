import base64
import hashlib
import json
import socket

import pytest

from tests.support.cells import PICTURE, SHOW_PICTURE
from tests.support.server import TOKENS, Server, read_events
from tests.support.stack import eventually
from toolcell.server import limits

pytestmark = pytest.mark.slow


def python(tenant, session, code, **fields):
    return tenant.send("POST", f"/sessions/{session['id']}/python", json={"code": code, **fields})


def shell(tenant, session, command, status=200, **fields):
    return tenant.send(
        "POST", f"/sessions/{session['id']}/shell", status, json={"command": command, **fields}
    )


def test_a_session_starts_with_a_copy_of_a_workspace_and_keeps_its_variables(bakery, session):
    python(bakery, session, "import os; seen = open('in put/café.txt').read(), os.environ['SHOP']")
    result = python(bakery, session, f"{SHOW_PICTURE}\nseen")
    assert result["output"]["stdout"].endswith("('given', 'bakery')\n")
    assert [base64.urlsafe_b64decode(image["data"]) for image in result["images"]] == [PICTURE]
    assert session["id"] in [each["id"] for each in bakery.send("GET", "/sessions")["sessions"]]


def test_a_command_takes_input_variables_a_folder_and_a_timeout(bakery, session):
    ran = shell(bakery, session, "echo $A $PWD; cat; exit 3", stdin="é", env={"A": "b"}, cwd="/tmp")
    assert ran["output"] == {"exit_code": 3, "stdout": "b /tmp\né", "stderr": ""}
    ran = shell(bakery, session, ["od", "-An", "-tx1"], stdin_base64="/wD+")
    assert ran["output"]["stdout"].split() == ["ff", "00", "fe"]
    ran = shell(bakery, session, "echo begun; sleep 60", timeout=1)
    assert (ran["error"]["kind"], "begun" in ran["text_for_model"]) == ("timeout", True)
    assert "not base64" in shell(bakery, session, "cat", 400, stdin_base64="a b")["detail"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("python", {"code": "print('first')\n!until rm go 2>/dev/null; do sleep .02; done\nprint('last')"}),
        ("shell", {"command": "echo first; until rm go 2>/dev/null; do sleep .02; done; echo last"}),
    ],
)
def test_output_is_streamed_while_the_call_runs(bakery, session, route, body):
    with bakery.http.stream("POST", f"/v1/sessions/{session['id']}/{route}/stream", json=body) as response:
        events = read_events(response)
        first = next(events)
        bakery.send("PUT", f"/workspaces/{session['id']}/files/go", 204)
        *rest, end = events
    assert "".join(event["text"] for event in (first, *rest)) == "first\nlast\n"
    assert (end["type"], end["result"]["output"]["exit_code"]) == ("tool_result", 0)


def test_a_stream_that_cannot_run_ends_with_the_problem(bakery, session):
    body = {"code": "1", "timeout": 9999}
    with bakery.http.stream("POST", f"/v1/sessions/{session['id']}/python/stream", json=body) as response:
        [event] = read_events(response)
    assert (event["type"], event["status"], "300 at most" in event["detail"]) == ("problem", 400, True)


@pytest.mark.parametrize(
    "route", ["sessions/{id}/python", "sessions/{id}/python/stream", "toolsets/{toolset}/calls"]
)
def test_hanging_up_cancels_the_cell_and_keeps_the_variables(server, bakery, session, route):
    cell = {"code": f"import time; mark = {route!r}; open('/tmp/begun', 'w').close(); time.sleep(280)"}
    body = json.dumps({"tool": "run_python", "arguments": cell} if "toolsets" in route else cell)
    with socket.create_connection(("127.0.0.1", bakery.http.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/{route.format(**session)} HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: Bearer {TOKENS['bakery']}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: shell(bakery, session, "rm /tmp/begun")["output"]["exit_code"] == 0)
    assert python(bakery, session, "mark")["output"]["stdout"] == f"{route!r}\n"


def test_files_are_written_read_and_removed_inside_and_outside_the_workspace(bakery, session):
    files = f"/workspaces/{session['id']}/files"
    for path in ("new/é 1.bin", "/tmp/new/é 1.bin"):
        bakery.send("PUT", f"{files}/{path}", 204, content=b"\xff\0")
        assert shell(bakery, session, ["stat", "-c%s", path])["output"]["stdout"] == "2\n"
        assert bakery.http.get(f"/v1{files}/{path}").content == b"\xff\0"
    assert {"path": "new/é 1.bin", "size": 2} in bakery.send("GET", files)["files"]
    bakery.send("DELETE", f"{files}/new", 204)
    assert shell(bakery, session, "test -e new")["output"]["exit_code"] == 1
    bakery.send("GET", f"{files}//tmp/missing", 404)
    bakery.send("PUT", f"{files}//etc/hostname", 400)


def test_a_large_file_reaches_a_session_whole_and_replaces_no_folder(bakery, session):
    files, content = f"/workspaces/{session['id']}/files", bytes(limits.MAX_WRITE_IN_MEMORY_BYTES) + b"end"
    bakery.send("PUT", f"{files}/large", 204, content=iter([content[:1000], content[1000:]]))
    summed = shell(bakery, session, "sha256sum large; rm large")["output"]["stdout"]
    assert summed.startswith(hashlib.sha256(content).hexdigest())
    bakery.send("PUT", f"{files}/in put", 400, content=content)
    bakery.send("PUT", f"{files}//tmp/large", 204, content=content)
    assert (
        shell(bakery, session, "sha256sum /tmp/large; rm /tmp/large")["output"]["stdout"][:64] == summed[:64]
    )


def test_any_workspace_is_changed_and_deleted(bakery):
    workspace = f"/workspaces/{bakery.upload_files({'old': b'1'})}"
    bakery.send("PUT", f"{workspace}/files/new", 204, content=b"22")
    bakery.send("DELETE", f"{workspace}/files/old", 204)
    assert bakery.send("GET", f"{workspace}/files")["files"] == [{"path": "new", "size": 2}]
    bakery.send("DELETE", f"{workspace}/files/old", 404)
    bakery.send("PUT", f"{workspace}/files//tmp/a", 400)
    bakery.send("DELETE", workspace, 204)
    bakery.send("GET", f"{workspace}/files", 404)


def test_a_sessions_tools_serve_a_loop_of_ones_own_and_a_job(bakery, session):
    toolset = f"/toolsets/{session['toolset']}"
    names = {schema["name"] for schema in bakery.send("GET", f"{toolset}/schemas?format=anthropic")}
    assert "run_python" in names and "run_command" not in names
    bakery.send("POST", f"{toolset}/calls", json={"tool": "run_python", "arguments": {"code": "shared = 41"}})
    job = bakery.submit(("run_python", {"code": "shared += 1"}), "Done.", toolsets=[session["toolset"]])
    bakery.wait_for(job, "result")
    assert python(bakery, session, "shared")["output"]["stdout"] == "42\n"


def test_a_jobs_code_tools_take_variables_and_grants(bakery):
    tools = {"env": {"SHOP": "bakery"}, "allow": ["network:shop.invalid"]}
    job = bakery.submit(("run_shell", {"command": "echo $SHOP"}), "{{result}}", code_tools=tools)
    assert "bakery" in bakery.wait_for(job, "result")["result"]["text"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"allow": ["scope:orders"]}, "scope:orders"),
        ({"memory": "100GB"}, "memory"),
        ({"image": "not-on-the-list"}, "not-on-the-list"),
        ({"env": {"A=B": ""}}, "variable's name"),
    ],
)
def test_a_session_beyond_the_rules_is_refused_and_not_left_open(florist, options, cause):
    assert cause in florist.send("POST", "/sessions", 400, json=options)["detail"]
    assert florist.send("GET", "/sessions") == {"sessions": []}


def test_a_session_and_its_fork_outlive_the_server_and_closing_keeps_the_files(stack, bakery):
    with Server(stack) as other, other.http(TOKENS["bakery"]) as http:
        first = http.post("/v1/sessions").json()
        python(bakery, first, "total = 42; open('note', 'w').write('kept')")
        fork = http.post(f"/v1/sessions/{first['id']}/fork").json()
        other.process.terminate()
        assert other.process.wait(60) == 0
    for session in (first, fork):
        assert python(bakery, session, "total")["output"]["stdout"] == "42\n"
    died = [
        python(bakery, fork, code) for code in ("later = (n for n in [1])", "import os; os._exit(1)", "1")
    ]
    assert "later" in [name for each in died for name in each.get("lost", {}).get("variables", ())]

    bakery.send("DELETE", f"/sessions/{first['id']}", 204)
    bakery.send("DELETE", f"/workspaces/{fork['id']}", 204)
    for session in (first, fork):
        bakery.send("GET", f"/sessions/{session['id']}", 404)
    assert bakery.http.get(f"/v1/workspaces/{first['id']}/files/note").content == b"kept"


def test_a_tenant_is_told_why_a_sessions_files_cannot_be_stored(florist):
    session = florist.send("POST", "/sessions", 201, json={"disk": "16MB"})
    shell(florist, session, "truncate -s 10M a b")
    for method, path in ("GET", "/workspaces/{id}/files"), ("DELETE", "/sessions/{id}"):
        assert "a disk of 16 MB" in florist.send(method, path.format(**session), 409)["detail"]
