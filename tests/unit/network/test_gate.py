"""The gate, with the test in the relay's place. It reaches only servers that the test started."""

import os
import queue
import socket
import threading
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from unittest.mock import Mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.components import free_port
from tests.support.gate import call_of, echo, read_all, read_head, serving
from toolcell import CallResult, Permissions
from toolcell_proto.calls import ErrorKind
from toolcell_proto.hosts import Host
from toolcell_proto.wire.frames import FrameError
from toolcell_proto.wire.tunnel import MAX_CONNECTIONS, WINDOW_BYTES, Op, pack, unpack
from toolcell_runtime.settings import Settings
from toolcell_workers.attempt import Attempt
from toolcell_workers.network import Gate, dialer
from toolcell_workers.network.upstream import upstream_for
from toolcell_workers.policy import allowlist_for

CHUNK = bytes(64 * 1024)


class Relay:
    def __init__(self, network, begin_effect=lambda once: True, **operator):
        lease = Mock(stopped=threading.Event(), begin_effect=begin_effect)
        self.stop = lease.stopped.set
        self.attempt = Attempt(lease)
        self.inbox = queue.Queue()
        call = call_of(permissions=Permissions(network=network))
        self.gate = Gate(
            allowlist_for(call, Settings(**operator)), self.attempt, Settings(**operator), self.inbox.put
        )

    def send(self, op, data=b"", stream=1):
        self.gate.receive(pack(op, stream, data))

    def next(self):
        op, _, data = unpack(self.inbox.get(timeout=30))
        return op, data

    def open(self, host, stream=1):
        """The refusal, or None."""
        self.send(Op.OPEN, host.encode(), stream)
        op, data = self.next()
        return None if op is Op.OPENED else data.decode()


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """No name reaches a resolver, and the machine's own proxy is out of the way."""
    known, asked = {"db.test": "127.0.0.1", "127.0.0.1": "127.0.0.1"}, []

    def getaddrinfo(name, *_):
        asked.append(name)
        if name not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (known[name], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    return asked


@pytest.fixture
def start():
    """A server, its name, and a relay whose tool may reach it unless the test says otherwise."""
    with ExitStack() as stack:

        def start(handle=echo, network=("db.test",), **options):
            server = stack.enter_context(serving(handle))
            host = f"db.test:{server.port}"
            relay = Relay(network, **{"private_hosts": [host]} | options)
            stack.callback(relay.gate.close)
            return server, host, relay

        yield start


def test_a_connection_carries_bytes_and_a_half_close_and_is_a_span(start, names):
    server, host, relay = start(lambda connection: connection.sendall(read_all(connection) * 2))
    assert relay.open(host) is None
    relay.send(Op.DATA, b"abc")
    relay.send(Op.END)
    assert [relay.next(), relay.next()] == [(Op.DATA, b"abcabc"), (Op.END, b"")]
    relay.gate.close()
    [span] = relay.attempt.spans
    assert (span.name, span.error, names) == ("connect", None, ["db.test"])
    assert span.attributes == {
        "server.address": "db.test",
        "server.port": server.port,
        "network.peer.address": "127.0.0.1",
        "toolcell.bytes_sent": 3,
        "toolcell.bytes_received": 6,
    }


@pytest.mark.parametrize("network", [["other.test"], ["db.test:1"], ["*.db.test"]])
def test_an_undeclared_host_is_not_even_looked_up_whatever_the_relay_says(start, names, network):
    server, host, relay = start(network=network)
    assert f"--allow network:{host}" in relay.open(host)
    relay.gate.close()
    assert (server.connections, names, relay.attempt.had_effect) == (0, [], False)
    assert [span.error for span in relay.attempt.spans] == ["denied"]
    explained = relay.gate.explain(CallResult.failure(ErrorKind.EXCEPTION, "ConnectionResetError"))
    assert "--allow" in explained.error.message and "--allow" in explained.stderr


@pytest.mark.parametrize("name", ["db.test", "127.0.0.1", "[::ffff:127.0.0.1]"])
def test_a_granted_host_on_loopback_is_refused_unless_the_operator_lists_it(start, name):
    server, _, relay = start(network=True, private_hosts=[])
    assert "TOOLCELL_PRIVATE_HOSTS" in relay.open(f"{name}:{server.port}")
    assert (server.connections, relay.attempt.had_effect) == (0, False)


def test_the_ledger_is_told_once_and_before_the_first_connection(start, monkeypatch):
    order, connect = [], dialer._connect
    monkeypatch.setattr(dialer, "_connect", lambda *where: order.append("connect") or connect(*where))
    _, host, relay = start(begin_effect=lambda once: order.append("ledger") or True)
    assert [relay.open(host, 1), relay.open(host, 2)] == [None, None]
    assert (order, relay.attempt.had_effect) == (["ledger", "connect", "connect"], True)


@pytest.mark.parametrize("begin_effect", [lambda once: False, lambda once: 1 / 0])
def test_no_connection_opens_if_the_ledger_does_not_agree(start, begin_effect):
    server, host, relay = start(begin_effect=begin_effect)
    assert "lost its lease" in relay.open(host)
    assert server.connections == 0


def test_a_stopped_call_opens_no_further_connection(start):
    _, host, relay = start()
    assert relay.open(host) is None
    relay.stop()
    assert "stopped" in relay.open(host, 2)


def test_an_unreachable_host_is_explained(start):
    closed = f"db.test:{free_port()}"
    _, _, relay = start(network=True, private_hosts=[closed])
    assert relay.open(closed) == f"502 Cannot reach {closed}: Connection refused"
    assert relay.open("absent.test:1", 2) == "502 Cannot reach absent.test:1: Name or service not known"


def test_closing_delivers_what_was_sent_and_then_nothing_passes(start):
    received = queue.Queue()
    server, host, relay = start(lambda connection: received.put(read_all(connection)))
    relay.send(Op.OPEN, host.encode())
    relay.send(Op.DATA, b"last words")
    relay.send(Op.END)
    relay.gate.close()
    assert received.get(timeout=30) == b"last words"
    relay.send(Op.OPEN, host.encode(), 2)
    assert (server.connections, relay.gate._thread.is_alive()) == (1, False)


def test_a_connection_left_open_is_reset_when_the_call_ends(start):
    ended = queue.Queue()

    def wait(connection):
        try:
            ended.put(connection.recv(1))
        except ConnectionResetError:
            ended.put("reset")

    _, host, relay = start(wait)
    assert relay.open(host) is None
    relay.gate.close()
    assert ended.get(timeout=30) == "reset"


def test_a_tool_that_does_not_read_holds_back_only_its_own_connection(start):
    def flood_or_echo(connection):
        if connection.recv(1) == b"f":
            connection.sendall(CHUNK * 64)
        connection.sendall(b"other")

    _, host, relay = start(flood_or_echo)
    assert relay.open(host) is None
    relay.send(Op.DATA, b"f")
    received = 0
    while received < WINDOW_BYTES:
        received += len(relay.next()[1])
    assert relay.open(host, 2) is None
    relay.send(Op.DATA, b"e", 2)
    assert (received, relay.next()) == (WINDOW_BYTES, (Op.DATA, b"other"))


def test_a_relay_that_ignores_its_window_is_cut_off(start):
    done = threading.Event()
    _, host, relay = start(lambda connection: done.wait(60))
    assert relay.open(host) is None
    with pytest.raises(FrameError):
        for _ in range(2500):  # 160 MB
            relay.send(Op.DATA, CHUNK)
    relay.stop()
    done.set()


def test_open_connections_are_limited(start):
    _, host, relay = start()
    assert not any(relay.open(host, stream) for stream in range(MAX_CONNECTIONS))
    assert f"at most {MAX_CONNECTIONS}" in relay.open(host, MAX_CONNECTIONS)


def test_endless_refusals_leave_a_bounded_record(start):
    _, _, relay = start()
    for number in range(1500):
        relay.send(Op.BLOCKED, f"host{number}.test".encode())
    relay.gate.close()
    assert len(relay.attempt.spans) == 1000
    assert relay.gate.explain(CallResult()).stderr.count("\n") == 5


def test_taking_the_notes_gives_one_for_each_host_and_starts_the_limits_again(start):
    _, _, relay = start()
    for _ in range(2):
        for host in ["a.test", "a.test:443", *(f"b.test:{port}" for port in range(1, 1200))]:
            relay.send(Op.BLOCKED, host.encode())
        notes = relay.gate.take_notes()
        assert [note.split()[-1] for note in notes] == ["network:a.test", "network:b.test:1"]
        assert relay.gate.take_notes() == ()
    assert len(relay.attempt.spans) == 2000


def test_a_connection_outlives_the_taking_of_notes(start):
    _, host, relay = start()
    assert relay.open(host) is None
    relay.gate.take_notes()
    relay.send(Op.DATA, b"still here")
    assert relay.next() == (Op.DATA, b"still here")


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.none() | st.binary(max_size=5))))
def test_no_messages_crash_or_hang_the_gate(start, caplog, messages):
    _, host, relay = start()
    for op, stream, data in messages:
        with suppress(FrameError):
            relay.send(op, host.encode() if data is None else data, stream)
    relay.gate.close()
    assert not caplog.records and not relay.gate._streams


def start_with_proxy(start, monkeypatch, reply=b"200 OK\r\n\r\nhello", **options):
    heads = []

    def be_proxy(connection):
        heads.append(read_head(connection).decode())
        connection.sendall(b"HTTP/1.1 " + reply)
        connection.recv(1)

    proxy, _, relay = start(be_proxy, network=True, **options)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
    return heads, relay


def test_the_operators_proxy_is_given_the_address_that_was_checked(start, monkeypatch):
    # The mock proxy connects to nothing. Loopback plays a public address, so that no slip could either.
    monkeypatch.setattr(dialer, "is_public", lambda address, _: address == ip_address("127.0.0.1"))
    heads, relay = start_with_proxy(start, monkeypatch, private_hosts=["db.test"])
    assert relay.open(f"db.test:{(port := free_port())}") is None
    assert relay.next() == (Op.DATA, b"hello")
    assert heads[0].startswith(f"CONNECT 127.0.0.1:{port} HTTP/1.1\r\n")
    assert "Proxy-Authorization: Basic bWU6cEBzcw==" in heads[0] and relay.attempt.had_effect


def test_a_proxy_resolves_names_only_if_the_operator_trusts_it_to(start, monkeypatch):
    heads, relay = start_with_proxy(start, monkeypatch)
    assert "TOOLCELL_TRUST_PROXY" in relay.open("outside.test:443")
    assert heads == []
    heads, relay = start_with_proxy(start, monkeypatch, trust_proxy=True)
    assert "TOOLCELL_PRIVATE_HOSTS" in relay.open(f"127.0.0.1:{free_port()}")
    assert relay.open("outside.test:443", 2) is None
    assert [head.split()[1] for head in heads] == ["outside.test:443"]


def test_a_proxys_refusal_reaches_the_tool_without_its_password(start, monkeypatch):
    _, relay = start_with_proxy(start, monkeypatch, b"407 No\r\n\r\n", trust_proxy=True)
    assert (
        relay.open("outside.test:443")
        == "502 Cannot reach outside.test:443: the operator's proxy answered 407"
    )


def test_the_standard_variables_choose_the_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", "plain.test:1")
    monkeypatch.setenv("HTTPS_PROXY", "http://secure.test:2")
    monkeypatch.setenv("NO_PROXY", "near.test")
    chosen = [upstream_for(Host.parse(host)) for host in ("a.test:80", "a.test:5432", "a.near.test:443")]
    assert [each and each.name for each in chosen] == ["plain.test", "secure.test", None]
    monkeypatch.setenv("HTTPS_PROXY", "socks5://secure.test:2")
    with pytest.raises(OSError, match="such as http://"):
        upstream_for(Host("a.test", 443))
