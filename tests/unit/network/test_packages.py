"""The gate as a package index, behind which are only this test's servers on loopback."""

import hashlib
import json
import logging
import os
import ssl
import subprocess
from contextlib import suppress
from http.client import HTTPResponse, IncompleteRead
from io import BytesIO
from queue import Queue
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.components import free_port
from tests.support.gate import read_head, serving
from tests.support.package_index import JSON, PASSWORD, TOKEN, USER, serving_index
from tests.support.wheels import Index
from toolcell_proto.wire.allowlist import PACKAGE_INDEX, Allowlist, Flag
from toolcell_proto.wire.tunnel import WINDOW_BYTES, Op, pack, unpack
from toolcell_runtime.settings import Settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.network import Gate, listings, packages
from toolcell_workers.network.indexes import find_indexes

WHEEL = "demo-1.0-py3-none-any.whl"
FILE = f"/files/demo/{WHEEL}"


class Sandbox:
    def __init__(self, flags=Flag.PACKAGES, **options):
        self.attempt, self.inbox, self.stream = Attempt(Mock(stopped=Mock(is_set=lambda: False))), Queue(), 0
        self.gate = Gate(Allowlist((), flags), self.attempt, Settings(), self.inbox.put, **options)
        self.heard = b""

    def send(self, op, data=b""):
        self.gate.receive(pack(op, self.stream, data))

    def begin(self, path, method="GET", headers=""):
        self.stream += 1
        self.send(Op.OPEN, str(PACKAGE_INDEX).encode())
        self.send(Op.DATA, f"{method} {path} HTTP/1.1\r\nHost: x\r\n{headers}\r\n".encode())

    def ask(self, path, method="GET", headers=""):
        self.begin(path, method, headers)
        data = b""
        while (message := unpack(self.inbox.get(timeout=30)))[0] not in (Op.END, Op.RESET):
            data += message[2] if message[0] is Op.DATA else b""
            self.send(Op.CREDIT, len(message[2]).to_bytes(4))
        self.send(Op.END)
        self.heard += data
        response = HTTPResponse(SimpleNamespace(makefile=lambda _: BytesIO(data)), method=method)
        response.begin()
        return response.status, response.read()


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Sets uv's variables, with nothing of this machine's configuration left."""
    for name in [name for name in os.environ if name.startswith("UV_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "uv.toml").touch()

    def configure(**variables):
        for name, value in ({"UV_CONFIG_FILE": tmp_path / "uv.toml"} | variables).items():
            monkeypatch.setenv(name, str(value))
        find_indexes.cache_clear()

    yield configure
    find_indexes.cache_clear()


@pytest.fixture
def index(configure, tmp_path):
    with serving_index(tmp_path / "index") as index:
        index.add_wheel("demo", {"demo.py": "x" * 3 * WINDOW_BYTES})
        index.wheel = (index.folder / "demo" / WHEEL).read_bytes()
        configure(UV_DEFAULT_INDEX=index.url)
        yield index


@pytest.fixture
def sandbox(index, caplog):
    """After every test: neither the sandbox nor a trace was told the login, and nothing was logged."""
    sandbox = Sandbox()
    yield sandbox
    sandbox.gate.close()
    told = f"{sandbox.heard} {sandbox.gate.take_notes()} {sandbox.attempt.spans}"
    assert not any(secret in told for secret in (PASSWORD, TOKEN, "127.0.0.1"))
    assert not any(headers["Authorization"] for _, headers in index.storage.requests)
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
    assert not sandbox.attempt.had_effect


@pytest.mark.parametrize("speaks_json", [True, False])
def test_a_page_in_either_form_keeps_its_hashes_and_links_to_the_gate(index, sandbox, speaks_json):
    index.speaks_json, digest = speaks_json, hashlib.sha256(index.wheel).hexdigest()
    [file] = json.loads(sandbox.ask("/simple/Demo/", headers=f"Accept: {JSON}\r\n")[1])["files"]
    assert (file["url"], file["hashes"], file["core-metadata"]) == (FILE, {"sha256": digest}, True)
    assert f'href="{FILE}#sha256={digest}"'.encode() in sandbox.ask("/simple/demo/")[1]
    assert sandbox.ask(FILE) == (200, index.wheel)
    assert sandbox.ask(FILE, "HEAD") == (200, b"")
    assert b"Name: demo" in sandbox.ask(f"{FILE}.metadata")[1]


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/simple/", "/simple/../", "/simple/%2e%2e/", "/simple/demo/../../admin", "/simple/demo/?a=b"),
        *("/simple/a%2Fb/", "/simple/demo%0A/", "/files/demo/../x", "//other.test/simple/demo/"),
    ],
)
def test_no_other_path_reaches_the_index(index, sandbox, path):
    assert (sandbox.ask(path)[0], index.server.requests) == (404, [])


def test_only_listed_files_can_be_read_and_nothing_of_a_request_is_passed_on(index, sandbox):
    assert sandbox.ask("/simple/demo/", "POST")[0] == 405
    assert sandbox.ask("/files/demo/other.whl", headers="X-Smuggled: 1\r\n")[0] == 404
    [(path, headers)] = index.server.requests
    assert (path, headers["X-Smuggled"]) == ("/simple/demo/", None)


def test_the_gate_refuses_the_index_without_the_grant_whatever_the_relay_says(index):
    sandbox = Sandbox(Flag.ANY_HOST)
    sandbox.begin("/simple/demo/")
    op, _, reason = unpack(sandbox.inbox.get(timeout=30))
    sandbox.gate.close()
    assert (op, index.server.requests) == (Op.REFUSED, []) and b"--allow packages" in reason


@pytest.mark.parametrize(
    ("answer", "status", "note"),
    [
        ((401, {}, PASSWORD.encode()), 424, "answered 401. The operator can check its login"),
        ((503, {}, PASSWORD.encode()), 502, "answered 503"),
        ((302, {"Location": "/simple/demo/"}, b""), 424, "redirects without end"),
        ((200, {"Content-Type": JSON}, b"[]"), 424, "cannot be read"),
        ((200, {}, bytes(2000)), 424, "is over"),
    ],
)
def test_a_fault_of_the_index_is_explained_without_its_words(
    index, sandbox, monkeypatch, answer, status, note
):
    monkeypatch.setattr(packages, "MAX_PAGE_BYTES", 1000)
    index.overrides["/simple/demo/"] = answer
    assert sandbox.ask("/simple/demo/")[0] == status
    assert note in sandbox.gate.take_notes()[0]


def test_an_index_that_is_down_or_misconfigured_is_explained(sandbox, configure, tmp_path):
    configure(UV_DEFAULT_INDEX=f"http://{USER}:{PASSWORD}@127.0.0.1:{free_port()}/{TOKEN}")
    assert sandbox.ask("/simple/demo/") == (502, b"Cannot reach the operator's package index: ConnectError\n")
    (tmp_path / "uv.toml").write_text("not toml")
    configure()
    assert sandbox.ask("/simple/demo/") == (424, b"uv cannot read its configuration on the worker\n")


def test_a_download_that_breaks_off_does_not_look_whole(index, sandbox):
    index.overrides[f"/download/demo/{WHEEL}"] = (200, {"Content-Length": 100}, b"short")
    with pytest.raises(IncompleteRead):
        sandbox.ask(FILE)


def test_an_index_on_the_network_cannot_link_to_the_workers_files(index, sandbox):
    link = (index.folder / "demo" / WHEEL).as_uri()
    index.overrides["/simple/demo/"] = (200, {}, f'<a href="{link}">'.encode())
    assert sandbox.ask(FILE)[0] == 502


def test_a_download_waits_for_a_sandbox_that_does_not_read(index, sandbox):
    ended = Queue()

    def flood(connection):
        read_head(connection)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        connection.settimeout(0.5)
        megabytes = 0
        with suppress(TimeoutError):
            while megabytes < 100:
                connection.sendall(bytes(1 << 20))
                megabytes += 1
        ended.put(megabytes)

    with serving(flood) as server:
        index.overrides["/simple/demo/"] = (200, {}, f'<a href="//127.0.0.1:{server.port}/{WHEEL}">'.encode())
        sandbox.begin(FILE)
        assert ended.get(timeout=30) < 50


def test_the_first_index_that_has_a_project_serves_it_and_may_be_a_folder(
    index, sandbox, configure, tmp_path
):
    folder = Index(tmp_path / "a folder")
    folder.add_wheel("demo", {"demo.py": "private"})
    index.add_wheel("other", {})
    configure(**folder.env)
    assert b"private" in sandbox.ask(FILE)[1]
    assert [sandbox.ask(f"/simple/{name}/")[0] for name in ("other", "absent")] == [200, 404]


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_folder_may_be_given_as_a_plain_path(sandbox, configure, tmp_path, monkeypatch, is_relative):
    folder = Index(tmp_path / "café 1")
    folder.add_wheel("demo", {"demo.py": "private"})
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    (tmp_path / "uv.toml").write_text('[[index]]\nurl = "./café 1"\ndefault = true' * is_relative)
    configure(**{} if is_relative else {"UV_DEFAULT_INDEX": folder.folder})
    assert b"private" in sandbox.ask(FILE)[1]


@pytest.mark.parametrize(("ignored", "status"), [([], 424), ([401], 424), ([401, 403], 200)])
def test_the_search_goes_on_after_an_error_that_uv_ignores(
    index, sandbox, configure, tmp_path, ignored, status
):
    index.overrides["/simple/demo/"] = 403, {}, b""
    fallback = Index(tmp_path / "fallback")
    fallback.add_wheel("demo", {})
    (tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{index.url}"\nignore-error-codes = {ignored}')
    configure(UV_DEFAULT_INDEX=fallback.folder.as_uri())
    assert sandbox.ask("/simple/demo/")[0] == status


def test_pytorchs_index_says_403_for_a_project_that_it_lacks(configure):
    configure(UV_INDEX="https://download.pytorch.org/whl/cpu")  # Only the configuration is read.
    assert [index.ignored_statuses for index in find_indexes()] == [{403}, set()]


@pytest.mark.parametrize("place", ["variables", "netrc"])
def test_the_login_may_be_where_uv_looks_for_it(index, sandbox, configure, tmp_path, monkeypatch, place):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    table = f'[[index]]\nname = "our-own"\nurl = "{index.server.url}/simple"\ndefault = true'
    (tmp_path / "uv.toml").write_text(table)
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login {USER} password {PASSWORD}")
    variables = {"UV_INDEX_OUR_OWN_USERNAME": USER, "UV_INDEX_OUR_OWN_PASSWORD": PASSWORD}
    configure(**variables if place == "variables" else {"NETRC": tmp_path / "netrc"})
    assert sandbox.ask(FILE) == (200, index.wheel)


def test_an_index_over_tls_must_be_one_that_the_worker_trusts(sandbox, configure, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=index -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    def answer(connection):
        with tls.wrap_socket(connection, server_side=True) as secured:
            read_head(secured)
            secured.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with serving(answer) as server:
        configure(UV_DEFAULT_INDEX=f"https://127.0.0.1:{server.port}/simple")
        assert b"SSL_CERT_FILE" in sandbox.ask("/simple/demo/")[1]
        configure(SSL_CERT_FILE=certificate)
        trusting = Sandbox()
        assert trusting.ask("/simple/demo/")[0] == 200
        trusting.gate.close()


def test_the_workers_proxy_is_used(sandbox, configure):
    heads = []

    def be_proxy(connection):
        heads.append(read_head(connection))
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with serving(be_proxy) as proxy:
        url = f"http://127.0.0.1:{free_port()}/simple"
        configure(UV_DEFAULT_INDEX=url, HTTP_PROXY=f"http://127.0.0.1:{proxy.port}")
        assert sandbox.ask("/simple/demo/")[0] == 200
    assert heads[0].startswith(f"GET {url}/demo/ ".encode())


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.sampled_from([b"GET ", b"/simple/", b"demo", b" HTTP/1.1", b"\r\n", b"Host: x"]) | st.binary()
    )
)
def test_no_request_crashes_or_hangs_the_gate(index, caplog, pieces):
    sandbox = Sandbox()
    sandbox.send(Op.OPEN, str(PACKAGE_INDEX).encode())
    sandbox.send(Op.DATA, b"".join(pieces))
    sandbox.send(Op.END)
    while unpack(sandbox.inbox.get(timeout=30))[0] not in (Op.END, Op.RESET):
        pass
    sandbox.gate.close()
    assert not caplog.records and not sandbox.gate._streams


WORDS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=12)
HASHES = st.from_regex(r"[0-9a-f]{8}", fullmatch=True).map(lambda digest: {"sha256": digest})
LINKS = st.fixed_dictionaries(
    {
        "filename": st.from_regex(r"[a-z][a-z0-9._+!-]{0,12}", fullmatch=True),
        "url": st.just(f"https://files.test/{TOKEN}"),
        "hashes": st.just({}) | HASHES,
        "requires-python": st.none() | WORDS,
        "core-metadata": st.booleans() | HASHES,
        "yanked": st.just(False) | WORDS,
    }
).map(listings.Link.model_validate)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(LINKS, max_size=3), st.sampled_from([listings.JSON, listings.HTML]))
def test_a_written_page_reads_back_the_same_but_for_its_urls(links, form):
    page = listings.write_page("demo", links, form)
    read = listings.read_page(page, form, "http://gate.test/simple/demo/")
    assert [link.model_dump(exclude={"url"}) for link in read] == [
        link.model_dump(exclude={"url"}) for link in links
    ]
    assert all(link.url.startswith("http://gate.test/files/demo/") for link in read)


PIECES = [
    '<a href="',
    "<base href=",
    '">',
    "<![",
    "//[",
    "a.whl",
    "#sha256=0",
    '{"files": [',
    '{"url": 1}',
    "]}",
]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=4)), st.sampled_from([JSON, ""]))
def test_any_page_gives_links_or_a_value_error(pieces, form):
    with suppress(ValueError):
        links = listings.read_page(b"".join(pieces), form, "http://index.test/simple/demo/")
        assert not any("/" in link.filename for link in links)
