import hashlib
import json
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from toolcell_proto.errors import UnavailableError
from toolcell_workers.engine.connection import connect_docker


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders can be too long for a socket.
        yield Path(folder, "docker.sock")


def test_the_current_context_is_followed_when_docker_host_is_unset(socket_path, tmp_path, monkeypatch):
    meta = tmp_path / "contexts/meta" / hashlib.sha256(b"desktop").hexdigest() / "meta.json"
    meta.parent.mkdir(parents=True)
    endpoint = {"Host": f"unix://{socket_path}", "SkipTLSVerify": False}
    meta.write_text(json.dumps({"Name": "desktop", "Metadata": {}, "Endpoints": {"docker": endpoint}}))
    (tmp_path / "config.json").write_text('{"currentContext": "desktop"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)

    def tell_version():
        with server.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b'HTTP/1.0 200 OK\r\n\r\n{"ApiVersion": "1.99"}')

    with socket.create_server(str(socket_path), family=socket.AF_UNIX) as server:
        threading.Thread(target=tell_version, daemon=True).start()
        assert connect_docker().api.api_version == "1.99"


def test_no_engine_is_one_clear_error(socket_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{socket_path}")
    with pytest.raises(UnavailableError, match=r"Docker does not answer at unix://.*Install or start Docker"):
        connect_docker()


def test_an_engine_behind_ssh_is_refused_with_a_way_to_reach_it(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "ssh://me@127.0.0.1:1")
    with pytest.raises(UnavailableError, match=r"over ssh.*`ssh -NL \S+ ssh://me@127.0.0.1:1`"):
        connect_docker()
