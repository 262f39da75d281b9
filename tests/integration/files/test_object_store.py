"""Against rclone's S3 server, on loopback."""

import random
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.components import free_port, missing
from tests.support.stack import eventually
from toolcell import UnavailableError
from toolcell_proto.limits import MB
from toolcell_runtime.store import FileStore, collect_garbage, upload
from toolcell_runtime.store.manifest import load_manifest
from toolcell_runtime.store.objects import DamagedObjectError, MissingObjectError


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not (rclone := shutil.which("rclone")):
        missing("rclone is not on the path.")
    root, port = tmp_path_factory.mktemp("s3"), free_port()
    (root / "bucket").mkdir()
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", "tester,right", "--config", "", "--quiet"]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        subprocess.Popen([rclone, "serve", "s3", *options, root]) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {
            "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",  # Where a missing key would be looked up.
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "right",
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        try:
            eventually(listens)
            yield root / "bucket"
        finally:
            server.kill()


@pytest.mark.slow
def test_a_workspace_travels_through_a_bucket(bucket, start_stack, file_tools_path):
    stack = start_stack(env={"TOOLCELL_STORE": "s3://bucket/files"}, orchestrators=0)
    client, large = stack.client(), random.Random(0).randbytes(9 * MB)
    workspace = client.workspace({"large": large, "small": b"abc"})

    code = "Path('joined').write_bytes(Path('small').read_bytes() + Path('large').read_bytes())"
    assert client.load(file_tools_path).call("writer", {"code": code}, workspace=workspace).error is None

    assert (workspace.read("joined"), workspace.read("small")) == (b"abc" + large, b"abc")
    assert sum(path.stat().st_size for path in (bucket / "files").rglob("*")) > 18 * MB
    assert not (stack.folder / "home/store").exists()


def test_a_buckets_unreferenced_content_is_collected(bucket, monkeypatch):
    store = FileStore("s3://bucket/garbage")
    dead, live = upload(store, {"a": b"dead"}), upload(store, {"a": b"live"})

    deleted = []
    for later in (time.time() + 3 * 3600, time.time() + 6 * 3600):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda later=later: later)
            deleted.append(collect_garbage(store, lambda: [live], 3600))

    assert deleted == [0, 2]
    assert list(load_manifest(store, live).entries) == ["a"]
    with pytest.raises(UnavailableError, match="not in the store at s3://bucket/garbage"):
        load_manifest(store, dead)


def test_a_wrong_key_gets_one_clear_error(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(
        UnavailableError, match=r"Cannot use the file store at s3://bucket/x \(.*403.*SignatureDoesNotMatch"
    ):
        upload(FileStore("s3://bucket/x"), {"a": b"a"})


def test_a_missing_bucket_is_not_taken_for_missing_files(bucket):
    store = FileStore("s3://misspelt/x")
    for use in (lambda: store.add(b"a"), lambda: store.get("a"), lambda: list(store.names())):
        with pytest.raises(UnavailableError, match="NoSuchBucket: The specified bucket does not") as raised:
            use()
        assert not isinstance(raised.value, MissingObjectError)


@contextmanager
def answering(monkeypatch, *answers):
    """In the bucket's place, a server that gives each status and body in turn, and then the last again."""
    waiting = list(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = waiting.pop(0) if waiting[1:] else waiting[0]
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("ETag", "1")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        try:
            yield FileStore("s3://bucket/x")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (301, "PermanentRedirect"),
        (400, "AuthorizationHeaderMalformed"),
        (400, "IllegalLocationConstraintException"),
    ],
)
def test_a_bucket_in_another_region_names_the_variable(bucket, monkeypatch, status, code):
    with (
        answering(monkeypatch, (status, f"<Error><Code>{code}</Code></Error>".encode())) as store,
        pytest.raises(UnavailableError, match=r"Set AWS_REGION .* ~/\.aws/config is not read"),
    ):
        store.get("a")


def test_an_object_that_is_being_written_again_is_not_taken_for_damaged(bucket, monkeypatch):
    real = FileStore("s3://bucket/again")
    digest = upload(real, {"a": b"whole"})
    listed = bytes(real.get(digest))
    with answering(monkeypatch, (200, listed[:9]), (200, listed), (200, b"wh"), (200, b"whole")) as store:
        files = load_manifest(store, digest).contents(store, ["a"])
        assert [b"".join(chunks) for _, chunks in files] == [b"whole"]


def test_an_object_that_has_shrunk_is_read_again_and_is_no_outage(bucket, monkeypatch):
    monkeypatch.setattr("toolcell_runtime.store.objects._REREAD_SECONDS", [0])
    too_short = (416, b"<Error><Code>InvalidRange</Code></Error>")
    with answering(monkeypatch, too_short, (200, b"whole"), too_short) as store:
        assert store.get_checked("a", bool) == b"whole"
        with pytest.raises(DamagedObjectError):
            store.get_checked("a", bool)
