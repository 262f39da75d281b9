"""Real clients in a real sandbox, reaching servers that these tests started on loopback."""

import hashlib
import json
import os
import queue
import re
import shutil
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.components import missing
from tests.support.gate import echo, read_all, read_head, serving
from tests.support.stack import RedisServer

HERE = Path(__file__).parent
HTTP_CLIENTS = ["with_urllib", "with_requests", "with_httpx", "with_curl", "with_aiohttp"]
REDIS_CLIENTS = ["with_redis_py", "with_redis_cli"]


def website(name, paths, tls=None):
    """It keeps connections alive whatever the client asks, as some servers do."""

    def handle(connection):
        connection = tls.wrap_socket(connection, server_side=True) if tls else connection
        with connection, connection.makefile("rb") as body:
            while head := read_head(connection).decode():
                length = re.search(r"(?i)content-length: (\d+)", head)
                body.read(int(length[1]) if length else 0)
                paths.append(head.split()[1])
                text = f"{name} {paths[-1]}".encode()
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))

    return handle


def copy_programs(folder, *names):
    folder.mkdir()
    for name in names:
        program = shutil.which(name)
        if not program or not shutil.which("ldd"):
            missing(f"A Linux build of {name} is not on the path.")
        libraries = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
        for path in [program, *re.findall(r"(/\S+) \(0x", libraries)]:
            shutil.copy(path, folder)


def make_certificate(folder, key):
    certificate = folder / "certificate.txt"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=web.test -addext subjectAltName=DNS:web.test"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return tls


@pytest.fixture(
    scope="module", params=["", pytest.param("runsc", marks=pytest.mark.slow)], ids=["runc", "gvisor"]
)
def world(request, engine, start_module_stack, tmp_path_factory):
    if request.param and request.param not in engine.info()["Runtimes"]:
        missing("Docker has no runtime named runsc.")
    scratch = tmp_path_factory.mktemp("network")
    folder = shutil.copytree(HERE / "toolset", scratch / "toolset")
    copy_programs(folder / "programs", "curl", "redis-cli")
    paths, uploads = [], queue.Queue()
    handlers = {
        "http": website("http", paths),
        "https": website("https", paths, make_certificate(folder, scratch / "key")),
        "second": website("second", paths),
        "unlisted": echo,
        "echo": echo,
        "sink": lambda connection: uploads.put(hashlib.sha256(read_all(connection)).hexdigest()),
    }
    with ExitStack() as cleanup:
        servers = {name: cleanup.enter_context(serving(handle)) for name, handle in handlers.items()}
        servers["redis"] = RedisServer(scratch)
        cleanup.callback(servers["redis"].kill)
        ports = {name: server.port for name, server in servers.items()}
        (folder / "ports.json").write_text(json.dumps(ports))
        listed = ",".join(f"127.0.0.1:{port}" for name, port in ports.items() if name != "unlisted")
        path = os.pathsep.join(filter(None, [str(HERE / "resolver"), os.environ.get("PYTHONPATH")]))
        environment = {
            "TOOLCELL_PRIVATE_HOSTS": listed,
            "TOOLCELL_RUNTIME": request.param,
            "PYTHONPATH": path,
        }
        client = start_module_stack(env=environment, orchestrators=0).client()
        tools = client.load(folder, allow=["network", "packages"])

        def run(tool, client, *arguments):
            return tools.call(tool, {"client": client, "arguments": arguments})

        yield SimpleNamespace(
            **servers,
            run=run,
            paths=paths,
            uploads=uploads,
            load=lambda allow, **options: client.load(folder, allow=allow, **options),
        )


def told(result):
    """All that the model is told."""
    return result.for_model()


@pytest.mark.parametrize("tool", ["anywhere", "by_name"])
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_http_clients_reach_a_granted_host(world, tool, scheme, client):
    result = world.run(tool, client, f"{scheme}://web.test:{getattr(world, scheme).port}/page?q=1")
    assert (told(result), result.stderr) == (f"{scheme} /page?q=1", "")


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_a_refusal_tells_the_tool_and_the_user_which_grant_is_missing(world, scheme, client):
    before = world.second.connections
    result = world.run("by_name", client, f"{scheme}://other.test:{world.second.port}/")
    assert "--allow network:other.test" in result.stderr
    if client != "with_curl" or scheme == "http":  # curl shows only the status of a refused CONNECT.
        assert "--allow network:other.test" in told(result)
    assert world.second.connections == before


@pytest.mark.parametrize("client", REDIS_CLIENTS)
@pytest.mark.parametrize(
    ("tool", "name"), [("by_name", "db.test"), ("by_name", "localhost"), ("anywhere", "127.0.0.1")]
)
def test_a_database_client_reaches_a_server_that_is_granted_and_listed(world, client, tool, name):
    assert told(world.run(tool, client, name, world.redis.port, world.redis.password)) == "through"


@pytest.mark.parametrize("client", REDIS_CLIENTS)
def test_a_database_client_reaches_no_server_that_the_operator_has_not_listed(world, client):
    result = world.run("by_name", client, "web.test", world.unlisted.port, "")
    assert f"add web.test:{world.unlisted.port} to TOOLCELL_PRIVATE_HOSTS" in result.stderr
    assert world.unlisted.connections == 0


def test_a_database_client_reaches_no_server_that_the_caller_has_not_granted(world):
    arguments = {"client": "with_redis_py", "arguments": ["db.test", world.redis.port, world.redis.password]}
    error = world.load(["network:web.test"]).call("by_name", arguments).error
    assert error.kind == "denied" and f"--allow network:db.test:{world.redis.port}" in error.message


def test_the_gate_is_the_same_under_container_isolation(world):
    tools = world.load(["network"], isolation="container")

    def reach(name):
        return tools.call("by_name", {"client": "round_trip", "arguments": [name, world.echo.port, 1000]})

    assert [reach("a.open.test").output for _ in range(2)] == [True, True]
    assert "--allow network:other.test" in told(reach("other.test"))


def test_a_granted_hosts_other_ports_stay_shut(world):
    before = world.echo.connections
    result = world.run("by_name", "round_trip", "db.test", world.echo.port, 1)
    assert f"PermissionError: [Errno 13] The tool may not connect to db.test:{world.echo.port}" in told(
        result
    )
    assert world.echo.connections == before


def test_a_pattern_reaches_any_port_of_names_beneath_it_but_not_its_root(world):
    assert told(world.run("by_name", "round_trip", "a.b.open.test", world.echo.port, 1)) == "true"
    assert "--allow network:open.test" in told(
        world.run("by_name", "round_trip", "open.test", world.echo.port, 1)
    )


def test_the_gate_is_closed_while_the_file_is_imported(world):
    assert "closed while a tool file is imported" in told(world.run("by_name", "at_import"))
    assert "/import" not in world.paths


def test_one_session_never_sends_a_request_to_the_previous_host(world):
    urls = [f"http://web.test:{server.port}/" for server in (world.http, world.second, world.http)]
    assert world.run("anywhere", "in_one_session", *urls).output == ["http /", "second /", "http /"]


def test_many_windows_of_data_pass_both_ways_intact(world):
    assert told(world.run("anywhere", "round_trip", "echo.test", world.echo.port, 20_000_000)) == "true"


def test_a_hundred_connections_at_once_keep_apart(world):
    assert world.run("anywhere", "many_at_once", "echo.test", world.echo.port, 100).output == list(range(100))


def test_what_a_tool_sent_just_before_it_returned_arrives(world):
    result = world.run("anywhere", "send_and_leave", "sink.test", world.sink.port, 3_000_000)
    assert world.uploads.get(timeout=30) == result.output


def test_nothing_of_an_abandoned_connection_reaches_the_next_call(world):
    for _ in range(3):
        assert world.run("anywhere", "abandon_a_download", "echo.test", world.echo.port).output == 1
        assert world.run("anywhere", "round_trip", "echo.test", world.echo.port, 1000).output is True


@pytest.mark.slow
def test_a_thread_that_outlives_its_call_does_not_spoil_the_next(world):
    for _ in range(2):
        assert world.run("anywhere", "keep_connecting_in_a_thread", "echo.test", world.echo.port).ok
        assert world.run("anywhere", "round_trip", "echo.test", world.echo.port, 1).output is True


def test_a_crash_after_a_connection_may_have_had_an_effect(world):
    error = world.run("anywhere", "connect_and_crash", "echo.test", world.echo.port).error
    assert (error.kind, error.may_have_run, error.retryable) == ("crashed", True, False)


@pytest.mark.parametrize("tool", ["no_host", "anywhere", "by_name"])
@pytest.mark.parametrize("by_proxy", [False, True])
def test_a_server_in_the_sandbox_is_reached_and_a_closed_port_asks_for_no_grant(world, tool, by_proxy):
    others = [("with_curl", "127.0.0.1"), ("with_curl", "0.0.0.0")]
    for client, name in [*((client, "localhost") for client in HTTP_CLIENTS), *others]:
        result = world.run(tool, "own_website", client, name, by_proxy)
        served, closed = result.output
        assert (served, result.stderr) == ("mine", "")
        assert closed.startswith(("failed", "curl: (")) and "--allow" not in closed
        assert by_proxy or re.search("(?i)refused|connect (to|call)", closed)


@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_with_every_port_of_the_worker_granted_the_sandboxs_own_server_comes_first(world, client):
    assert world.run("every_local_port", "own_website", client, "localhost", False).output[0] == "mine"
    for tool in ("every_local_port", "anywhere"):
        assert told(world.run(tool, client, f"http://localhost:{world.http.port}/")) == "http /"


@pytest.mark.parametrize("tool", ["no_host", "by_name"])
def test_a_port_of_the_worker_stays_closed_unless_it_is_granted(world, tool):
    before, url = world.second.connections, f"http://localhost:{world.second.port}/"
    for options in ([], ["--noproxy", ""], ["--noproxy", "", "--proxytunnel"]):
        assert told(world.run(tool, "with_program", "curl", "-sS", *options, url)).startswith("curl: (")
    assert world.second.connections == before


def test_looking_up_a_local_address_asks_for_no_grant(world):
    assert world.run("no_host", "look_up_own_address").stderr == ""


def test_a_tool_keeps_its_own_loopback_and_has_no_other_interface(world):
    assert told(world.run("anywhere", "own_server")) == "mine"
    assert world.run("anywhere", "interfaces").output == ["lo"]
