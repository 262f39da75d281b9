import io
import os
import socket
import tarfile
import zipfile
from itertools import takewhile
from urllib.parse import quote

import pytest

from tests.support.server import TOKENS, read_events
from toolcell.server import limits

REFUND = ("refund", {"order": 7})


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def test_a_tool_is_called_and_its_failure_is_a_result(bakery):
    def call(tool, arguments):
        return bakery.send(
            "POST", f"/toolsets/{bakery.shop}/calls", json={"tool": tool, "arguments": arguments}
        )

    assert "add" in [tool["name"] for tool in bakery.send("GET", f"/toolsets/{bakery.shop}")["tools"]]
    assert call("add", {"a": 15, "b": 27})["output"] == 42
    assert call("add", '{"a": 1,')["error"]["kind"] == "invalid_arguments"
    assert call(*REFUND)["error"]["kind"] == "denied"


def test_a_call_joins_the_trace_of_its_request(bakery):
    trace_id = os.urandom(16).hex()
    headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    result = bakery.send("POST", f"/toolsets/{bakery.shop}/calls", json={"tool": "draw_lot"}, headers=headers)
    assert result["trace_id"] == trace_id


def test_a_repeated_key_gives_the_first_workspace(bakery):
    upload = {"files": [("files", ("a.txt", b"a"))], "headers": {"Idempotency-Key": "files"}}

    assert len({bakery.send("POST", "/workspaces", 201, **upload)["id"] for _ in range(2)}) == 1


def test_a_key_used_for_another_request_is_a_conflict(bakery):
    headers, model = {"Idempotency-Key": "clash"}, {"steps": [["Hi."]]}
    bakery.send("POST", "/jobs", 201, json={"prompt": "One.", "model": model}, headers=headers)
    refusal = bakery.send("POST", "/jobs", 409, json={"prompt": "Two.", "model": model}, headers=headers)
    assert "differs in its prompt" in refusal["detail"]

    path = f"/toolsets/{bakery.shop}/calls"
    bakery.send("POST", path, json={"tool": "draw_lot"}, headers=headers)
    refusal = bakery.send("POST", path, 409, json={"tool": "draw_lot", "context": {"a": 1}}, headers=headers)
    assert "differs in its context" in refusal["detail"]


def test_a_repeated_key_gives_the_first_call_and_the_first_job(bakery):
    def draw(key):
        path, headers = f"/toolsets/{bakery.shop}/calls", {"Idempotency-Key": key}
        return bakery.send("POST", path, json={"tool": "draw_lot"}, headers=headers)["output"]

    assert draw("one") == draw("one") != draw("two")
    assert (
        bakery.submit("Hi.", key="one") == bakery.submit("Hi.", key="one") != bakery.submit("Hi.", key="two")
    )


def test_files_go_into_a_job_and_come_out_only_as_downloads(bakery):
    page = b"<!doctype html><script>alert(1)</script>"
    workspace = bakery.upload_files({"in put/café.html": page, "empty": b""})
    target = 'a"b\r\nX-Forged: 1.html'
    job = bakery.submit(
        ("copy", {"source": "in put/café.html", "target": target}), "Done.", workspace=workspace
    )
    bakery.wait_for(job, "result")

    assert {"path": target, "size": len(page)} in bakery.send("GET", f"/jobs/{job}/files")["files"]
    assert len(bakery.send("GET", f"/workspaces/{workspace}/files")["files"]) == 2
    response = bakery.http.get(f"/v1/jobs/{job}/files/{quote(target)}")
    assert response.content == page
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].startswith("attachment;")
    assert response.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in response.headers["content-security-policy"]
    assert "x-forged" not in response.headers
    assert bakery.http.get(f"/v1/workspaces/{workspace}/files/in put/café.html").content == page
    assert bakery.http.get(f"/v1/workspaces/{workspace}/files/empty").content == b""
    bakery.send("GET", f"/jobs/{job}/files/absent", 404)


def test_an_archive_has_every_file_and_folder_and_no_link(bakery, stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"empty": b"", f"in put/{'é' * 100}": b"x" * 512, "in put/large": os.urandom(5_000_001)}
    (tmp_path / "in put/none").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "empty").chmod(0o700)
    (tmp_path / "link").symlink_to("empty")
    workspace = stack.client("bakery").workspace(["."])
    assert "link" in workspace.list()
    job = bakery.submit("Done.", workspace=workspace.id)

    for path in (f"workspaces/{workspace.id}", f"jobs/{job}"):
        with tarfile.open(fileobj=io.BytesIO(bakery.http.get(f"/v1/{path}/archive").content)) as archive:
            assert {each.name: archive.extractfile(each).read() for each in archive if each.isfile()} == files
            assert [each.name for each in archive if not each.isfile()] == ["in put", "in put/none"]
            assert archive.getmember("empty").mode == 0o700


def test_calls_share_a_workspace(bakery):
    workspace = bakery.send("POST", "/workspaces", 201)["id"]
    body = {"tool": "spread", "arguments": {"text": "x"}, "workspace": workspace}
    (change,) = bakery.send("POST", f"/toolsets/{bakery.shop}/calls", json=body)["files"]
    assert bakery.send("GET", f"/workspaces/{workspace}/files")["files"] == [
        {"path": change["path"], "size": 1}
    ]


def test_a_stream_resumes_after_an_approval_with_nothing_lost_or_repeated(bakery):
    job = bakery.submit(REFUND, "It is {{result}}.")
    path = f"/v1/jobs/{job}/events"
    with bakery.http.stream("GET", path) as response:
        early = list(takewhile(lambda event: event["type"] != "approval", read_events(response)))
    (request,) = bakery.send("GET", f"/jobs/{job}")["pending"]
    assert (request["arguments"], request["permissions"]["scopes"]) == ({"order": 7}, ["payments"])

    with bakery.http.stream("GET", path, headers={"Last-Event-ID": early[-1]["id"]}) as response:
        bakery.send("POST", f"/jobs/{job}/calls/{request['call_id']}/approve")
        late = list(read_events(response))

    assert early + late == list(read_events(bakery.http.get(path)))
    assert late[-1]["result"]["text"] == "It is refunded 7."
    assert f"id: {late[-1]['id']}" in bakery.http.get(path, params={"after": late[-2]["id"]}).text
    assert bakery.http.get(path, headers={"Last-Event-ID": late[-1]["id"]}).status_code == 204
    assert "not waiting" in bakery.send("POST", f"/jobs/{job}/calls/{request['call_id']}/deny", 400)["detail"]


def test_a_denial_reaches_the_model_and_the_conversation_can_go_on(bakery):
    job = bakery.submit(REFUND, "{{result}}")
    (request,) = bakery.wait_for(job, "pending")["pending"]
    bakery.send("POST", f"/jobs/{job}/calls/{request['call_id']}/deny", json={"reason": "Too late."})
    assert "Too late." in bakery.wait_for(job, "result")["result"]["text"]

    sequel = bakery.submit("Again: {{result}}", after=job)
    assert "Too late." in bakery.wait_for(sequel, "result")["result"]["text"]
    assert bakery.send("GET", f"/jobs/{sequel}?messages=true")["result"]["messages"]


def test_jobs_are_listed_in_pages_and_by_status(bakery):
    jobs = [bakery.submit(REFUND, group="paged") for _ in range(4)]
    assert bakery.send("POST", f"/jobs/{jobs[1]}/cancel")["status"] == "cancelled"

    first = bakery.send("GET", "/jobs?group=paged&limit=2")
    second = bakery.send("GET", f"/jobs?group=paged&limit=2&before={first['next']}")
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == jobs[::-1]
    assert second["next"] is None
    assert [job["id"] for job in bakery.send("GET", "/jobs?group=paged&status=cancelled")["jobs"]] == [
        jobs[1]
    ]


def test_a_folder_is_uploaded_as_an_archive(bakery):
    source = "from toolcell import tool\nfrom words import WORD\n@tool\ndef say() -> str:\n    return WORD\n"
    archive = zipped({"kit/tools.py": source, "kit/words.py": "WORD = 'hi'"})
    toolset = bakery.send("POST", "/toolsets", 201, files={"file": ("kit.zip", archive)})["id"]
    assert bakery.send("POST", f"/toolsets/{toolset}/calls", json={"tool": "say"})["output"] == "hi"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (lambda: {"../tools.py": ""}, "not a path inside"),
        (lambda: {"tools.py": bytes(limits.MAX_TOOLSET_UPLOAD_BYTES + 1)}, "more than a toolset may"),
    ],
)
def test_an_archive_that_escapes_or_swells_is_refused(bakery, files, reason):
    assert (
        reason
        in bakery.send("POST", "/toolsets", 400, files={"file": ("kit.zip", zipped(files()))})["detail"]
    )


@pytest.mark.parametrize(
    ("path", "media_type", "limit"),
    [
        ("/v1/jobs", "application/json", limits.MAX_JSON_BYTES),
        ("/v1/toolsets", "multipart/form-data; boundary=x", limits.MAX_TOOLSET_UPLOAD_BYTES),
        ("/v1/workspaces", "multipart/form-data; boundary=x", limits.MAX_FILES_UPLOAD_BYTES),
    ],
)
def test_a_body_is_refused_unread_if_it_is_too_large_or_a_strangers(server, path, media_type, limit):
    def first_answer(token, length):
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60) as connection:
            connection.sendall(
                f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
                f"Expect: 100-continue\r\nContent-Type: {media_type}\r\n"
                f"Content-Length: {length}\r\n\r\n".encode()
            )
            return int(connection.recv(100).split()[1])

    assert first_answer(TOKENS["bakery"], limit) == 100
    assert first_answer(TOKENS["bakery"], limit + 1) == 413
    assert first_answer("unknown", limit) == 401


def test_a_body_of_unstated_length_is_cut_off(bakery):
    chunks = (b" " * (limits.MAX_JSON_BYTES // 4) for _ in range(5))
    response = bakery.http.post("/v1/jobs", content=chunks, headers={"Content-Type": "application/json"})
    assert response.status_code == 413


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b'{"prompt": "x"}', 400, "Name a model"),
        (b'{"prompt": "x", "model": "gemini"}', 400, "google:gemini"),
        (b'{"model": "scripted:x"}', 422, "prompt: Field required"),
        (b'\xef\xbb\xbf{"prompt": "x",\r\n "model": "scripted:x", "max_steps": 0}', 422, "max_steps"),
        (b'{"prompt": "caf\xe9"}', 400, "not UTF-8"),
        (b'{"prompt": "caf\xe9"}', 400, "Encode it as UTF-8"),
        ('{"prompt": "x"}'.encode("utf-16-le"), 400, "Encode it as UTF-8"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"context": {"x": NaN}}', 400, "not valid JSON"),
        (b'{"context": ' + b"[" * 150 + b"]" * 150 + b"}", 400, "nested more than"),
        (b'{"prompt": "x", "model": "scripted:x", "files": ["notes.txt"]}', 422, "files: Extra"),
        (b'{"prompt": "x", "model": "scripted:x", "toolsets": ["tools.py"]}', 404, "no toolset"),
        (b'{"prompt": "x", "model": {"name": "scripted:x", "options": {"api_key": "k"}}}', 422, "Extra"),
        (
            b'{"prompt": "x", "model": "scripted:x", "settings": {"base_url": "x"}}',
            400,
            "not a model setting",
        ),
    ],
)
def test_a_bad_job_is_refused_with_its_reason(bakery, body, status, reason):
    headers = {"Content-Type": "application/json"}
    assert reason in bakery.send("POST", "/jobs", status, content=body, headers=headers)["detail"]


@pytest.mark.parametrize("name", ["../up.txt", "/top.txt"])
def test_an_upload_cannot_name_a_place_outside_its_workspace(bakery, name):
    bakery.send("POST", "/workspaces", 400, files={"files": (name, b"x")})


def test_a_misnamed_field_or_a_missing_media_type_is_explained(bakery):
    assert "body.file:" in bakery.send("POST", "/workspaces", 422, files={"file": ("a.txt", b"x")})["detail"]
    assert "Content-Type" in bakery.send("POST", "/jobs", 422, content=b'{"prompt": "x"}')["detail"]


def test_an_uploaded_toolset_has_its_variables_at_import(bakery):
    source = "import os\nfrom toolcell import tool\nZ = os.environ['ZONE']\n@tool\ndef zone():\n    return Z"
    upload = {"files": {"file": ("zone.py", source)}}
    id = bakery.send("POST", "/toolsets", 201, data={"env": ["ZONE=a=b"]}, **upload)["id"]
    assert bakery.send("POST", f"/toolsets/{id}/calls", json={"tool": "zone"})["output"] == "a=b"
    assert bakery.http.post("/v1/toolsets", data={"env": "ZONE"}, **upload).is_client_error
