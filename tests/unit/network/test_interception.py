"""Real TLS through the gate, to servers that the test started."""

import asyncio
import hashlib
import http.client
import json
import os
import queue
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import pytest

from tests.support.gate import echo, read_all, read_head, serving
from tests.support.https import make_authority, web_service
from tests.support.stack import eventually
from toolcell_proto.hosts import Host
from toolcell_proto.wire.allowlist import Allowlist
from toolcell_proto.wire.tunnel import Op, Stream, unpack
from toolcell_runtime.settings import Settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.network import Gate, authority, gate, interception
from toolcell_workers.network.trust import authorities_for
from toolcell_workers.secrets import BoundSecret

KEY = BoundSecret("KEY", (Host("127.0.0.1"),), b"sk-9fQx7Lm2Zp4Tt8Vw1")
PLACEHOLDER = KEY.placeholder.decode()
GET = b"GET / HTTP/1.1\r\nHost: 127.0.0.1:%d\r\nX-Key: " + KEY.placeholder + b"\r\n"


class Sandbox:
    """Gives sockets whose other ends are carried to a gate, as the relay does."""

    def __init__(self, cleanup):
        self._cleanup, self._streams, self._carrying = cleanup, [], []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.attempt = Attempt(Mock(stopped=threading.Event()))
        settings = Settings(private_hosts=["127.0.0.1"])
        self.gate = Gate(Allowlist(KEY.hosts), self.attempt, settings, self._deliver, [KEY])

    def connect(self, port):
        near, far = map(self._cleanup.enter_context, socket.socketpair())
        near.settimeout(30)
        far.setblocking(False)
        self._streams.append(stream := Stream(len(self._streams), self.gate.receive))
        stream.send(Op.OPEN, b"127.0.0.1:%d" % port)
        self._carrying.append(asyncio.run_coroutine_threadsafe(stream.carry(far), self._loop))
        return near

    def connect_tls(self, port, context=None, name="127.0.0.1"):
        context = context or ssl.create_default_context(cadata=authority.CERTIFICATE)
        return self._cleanup.enter_context(context.wrap_socket(self.connect(port), server_hostname=name))

    def client(self, port, **options):
        client = http.client.HTTPConnection("127.0.0.1", port)
        client.sock, client.auto_open = self.connect_tls(port, **options), False
        return client

    def wait_until_all_is_sent(self):
        eventually(lambda: all(stream.sent_all.is_set() for stream in self._streams))

    def close(self):
        self.gate.close()
        for stream, carrying in zip(self._streams, self._carrying, strict=True):
            self._loop.call_soon_threadsafe(stream.deliver, Op.RESET)
            carrying.result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _deliver(self, payload):
        op, number, data = unpack(payload)
        self._loop.call_soon_threadsafe(self._streams[number].deliver, op, data)


@pytest.fixture(scope="module")
def private_authority(tmp_path_factory):
    return make_authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def service(private_authority):
    with web_service(private_authority[1]) as server:
        yield server


@pytest.fixture
def sandbox(private_authority, monkeypatch, caplog):
    monkeypatch.setenv("SSL_CERT_FILE", str(private_authority[0]))
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    interception._verifying_context.cache_clear()
    with ExitStack() as cleanup:
        yield (sandbox := Sandbox(cleanup))
        sandbox.close()
    interception._verifying_context.cache_clear()
    assert not caplog.get_records("call")
    assert KEY.value.decode() not in repr([sandbox.attempt.spans, sandbox.gate.take_notes(), KEY])


def ask(client, path="/", body=None):
    client.request("POST" if body else "GET", path, body, {"X-Key": PLACEHOLDER})
    return client.getresponse()


def test_one_connection_serves_many_requests_and_large_bodies(sandbox, service):
    client, data = sandbox.client(service.port), os.urandom(5_000_000)
    for path in ("/", "/gzip", "/"):
        assert json.load(ask(client, path))["x-key"] == PLACEHOLDER
    assert ask(client, "/mirror", data).read() == data
    assert [request["x-key"] for request in service.requests] == [KEY.value.decode()] * 4
    assert (service.connections, sandbox.gate.take_notes()) == (1, ())


def test_an_event_arrives_before_the_next_is_sent(sandbox, service):
    reply = ask(sandbox.client(service.port), "/events")
    assert reply.readline() + reply.readline() == f"data: {PLACEHOLDER}\n\n".encode()
    service.may_go_on.set()
    assert reply.read() == b"data: last\n\n"


def test_a_client_that_expects_100_continue_gets_it_before_it_sends_the_body(sandbox, service):
    connection = sandbox.connect_tls(service.port)
    connection.sendall(GET % service.port + b"Expect: 100-continue\r\nContent-Length: 4\r\n\r\n")
    assert read_head(connection).startswith(b"HTTP/1.1 100 ")
    connection.sendall(b"body")
    assert read_head(connection).startswith(b"HTTP/1.1 200 ")
    assert service.requests[0]["body"] == hashlib.sha256(b"body").hexdigest()


def test_an_answer_in_mid_upload_arrives(sandbox, private_authority):
    def turn_down(connection):
        with private_authority[1].wrap_socket(connection, server_side=True) as client:
            read_head(client)
            client.sendall(b"HTTP/1.1 413 Too large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            read_all(client)

    with serving(turn_down) as server:
        assert ask(sandbox.client(server.port), body=bytes(5_000_000)).status == 413


def test_an_idle_connection_ends_when_the_server_ends_it(sandbox):
    def answer_once(connection):
        read_head(connection)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    with serving(answer_once) as server:
        (connection := sandbox.connect(server.port)).sendall(GET % server.port + b"\r\n")
        assert read_all(connection).endswith(b"\r\n\r\nok")


def test_a_request_sent_just_before_the_call_ends_arrives(sandbox, private_authority, monkeypatch):
    monkeypatch.setattr(gate, "_FLUSH_SECONDS", 30)
    monkeypatch.setattr(interception, "_FLUSH_SECONDS", 30)
    heads = queue.Queue()

    def answer_late(connection):
        eventually(lambda: sandbox.gate._closed)
        with private_authority[1].wrap_socket(connection, server_side=True) as client:
            heads.put(read_head(client))

    with serving(answer_late) as server, sandbox.connect_tls(server.port) as connection:
        connection.sendall(GET % server.port + b"\r\n")
        connection.shutdown(socket.SHUT_WR)
        sandbox.wait_until_all_is_sent()
        sandbox.gate.take_notes()  # It waits for the gate to catch up.
        sandbox.gate.close()
        assert KEY.value in heads.get(timeout=10)


def test_a_server_that_the_worker_does_not_trust_gets_nothing(sandbox, service, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    reply = ask(sandbox.client(service.port))
    assert (reply.status, service.requests) == (502, [])
    assert b"SSL_CERT_FILE" in reply.read() and "does not trust" in sandbox.gate.take_notes()[0]


def test_a_client_that_names_another_site_in_tls_gets_no_secret(sandbox, service):
    careless = ssl._create_unverified_context()
    assert ask(sandbox.client(service.port, context=careless, name="other.test")).status == 421
    assert service.requests == []


def test_a_client_that_pins_the_servers_authority_is_told_why_it_fails(sandbox, service, private_authority):
    with suppress(ssl.SSLCertVerificationError):
        sandbox.connect_tls(service.port, ssl.create_default_context(cafile=private_authority[0]))
    assert "pin no certificate" in eventually(sandbox.gate.take_notes)[0]


def test_a_client_that_has_only_http_2_is_told_why_it_fails(sandbox, service):
    context = ssl.create_default_context(cadata=authority.CERTIFICATE)
    context.set_alpn_protocols(["h2"])
    with sandbox.connect_tls(service.port, context) as connection:
        assert connection.selected_alpn_protocol() is None
    assert "gRPC" in eventually(sandbox.gate.take_notes)[0]


@pytest.mark.parametrize(("is_public", "status"), [(True, b"403"), (False, b"200")])
def test_plain_http_is_refused_where_the_address_is_public(sandbox, monkeypatch, is_public, status):
    monkeypatch.setattr(gate, "is_public", lambda *_: is_public)
    with web_service() as server:
        (connection := sandbox.connect(server.port)).sendall(GET % server.port + b"\r\n")
        assert (read_head(connection).split()[1], bool(server.requests)) == (status, not is_public)


@pytest.mark.parametrize(
    ("greeting", "opening"),
    [(b"220 mail\r\n", b"EHLO "), (b"", b"SSH-2.0 "), (b"", b"*1"), (b"", b"NICK me\r\n")],
)
def test_other_protocols_pass_as_they_are(sandbox, greeting, opening):
    with serving(lambda connection: (connection.sendall(greeting), echo(connection))) as server:
        connection = sandbox.connect(server.port)
        assert connection.recv(len(greeting)) == greeting
        connection.sendall(opening + KEY.placeholder)
        connection.shutdown(socket.SHUT_WR)
        assert read_all(connection) == opening + KEY.placeholder


@pytest.mark.parametrize("part", ["Rewriter", "Exchange"])
def test_a_fault_in_the_gate_ends_the_connection_and_is_logged_without_its_text(sandbox, monkeypatch, part):
    monkeypatch.setattr(interception, part, Mock(side_effect=ValueError(KEY.value)))
    monkeypatch.setattr(gate, "logger", logger := Mock())
    with serving(echo) as server:
        sandbox.connect(server.port).sendall(GET % server.port + b"\r\n")
        assert "ValueError" in eventually(sandbox.gate.take_notes)[0]
        assert sandbox._carrying[0].result(30) is None
    assert "ValueError" in str(logger.mock_calls) and KEY.value.decode() not in str(logger.mock_calls)


def test_the_gates_certificates_pass_the_strictest_checks(sandbox, service):
    strict = ssl.create_default_context(cadata=authority.CERTIFICATE)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    assert ask(sandbox.client(service.port, context=strict)).status == 200


def test_a_key_in_the_workers_file_of_authorities_is_not_sent(private_authority, tmp_path, monkeypatch):
    certificate = private_authority[0].read_text()
    (both := tmp_path / "both.pem").write_text(
        private_authority[0].with_suffix(".key").read_text() + certificate
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(both))
    assert authorities_for(has_bound_secrets=False) == certificate


@pytest.mark.slow
def test_a_worker_starts_without_the_libraries_for_bound_secrets():
    code = "import sys, toolcell_workers.role; sys.exit('cryptography.x509' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
