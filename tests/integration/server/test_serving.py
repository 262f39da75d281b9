import signal
import socket
import stat
from pathlib import Path

import httpx2
import pytest

from tests.support.server import Server, read_events
from tests.support.stack import eventually


@pytest.mark.slow
def test_with_no_token_set_one_is_made_and_an_open_stream_does_not_hold_up_the_exit(stack):
    with Server(stack, tokens={}) as server:
        assert server.url.startswith("http://127.0.0.1:")
        token_file = Path(server.announcement["token_file"])
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
        with server.http(token_file.read_text().strip()) as http:
            slow = {"prompt": "Go.", "model": {"steps": [["Hello."]], "delay": 60}}
            job = http.post("/v1/jobs", json=slow).json()["id"]
            with http.stream("GET", f"/v1/jobs/{job}/events") as response:
                events = read_events(response)
                assert next(events)["type"] == "started"
                server.process.send_signal(signal.SIGTERM)
                with pytest.raises(httpx2.RemoteProtocolError):
                    list(events)
        assert server.process.wait(60) == 0
    stack.client().job(job).cancel()
    assert not server.log.read_text()


def test_a_taken_port_gives_one_clear_message(stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = stack.cli("serve", "--port", taken.getsockname()[1])
    assert ran.returncode == 2
    assert "Address already in use. Choose another --port" in ran.stderr


@pytest.mark.slow
def test_health_follows_redis(start_stack):
    stack = start_stack(workers=0, orchestrators=0)
    with Server(stack) as server, server.http() as http:
        stack.redis.kill()
        assert http.get("/health").status_code == 503
        stack.redis.start()
        eventually(lambda: http.get("/health").status_code == 200)
