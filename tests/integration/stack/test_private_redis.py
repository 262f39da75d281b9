import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
import redis

from tests.support.images import redis_image
from tests.support.stack import eventually
from toolcell.stack.joining import join_stack
from toolcell_proto.errors import UnavailableError
from toolcell_runtime.settings import load_settings


def join():
    return closing(join_stack(load_settings()))


def ask(stack, *command):
    with redis.Redis.from_url(stack.redis_url, decode_responses=True, protocol=2, retry=None) as connection:
        return connection.execute_command(*command)


def answer_if_any(stack, *command):
    with suppress(redis.ConnectionError):
        return ask(stack, *command)


def put_on_path(monkeypatch, folder, **programs):
    (folder / "bin").mkdir()
    for name, target in programs.items():
        (folder / "bin" / name).symlink_to(target)
    monkeypatch.setenv("PATH", str(folder / "bin"))


def test_it_is_private_and_durable_and_its_data_outlasts_it(home):
    with join() as stack:
        address = urlsplit(stack.redis_url)
        wanted = {"bind": "127.0.0.1", "appendfsync": "always", "appendonly": "yes"}
        wanted["maxmemory-policy"] = "noeviction"
        assert ask(stack, "CONFIG GET", *wanted) == wanted
        with pytest.raises(redis.AuthenticationError):
            redis.Redis(address.hostname, address.port, retry=None).get("kept")
        assert address.password not in str(home.processes())
        assert stat.S_IMODE(home.path.stat().st_mode) == 0o700
        ask(stack, "SET", "kept", "yes")
    home.wait_until_empty()
    with join() as stack:
        assert ask(stack, "GET", "kept") == "yes"


def test_clients_that_come_and_go_at_once_always_meet_one_redis(home):
    def visit(_):
        with join() as stack:
            return ask(stack, "INCR", "visits")

    with ThreadPoolExecutor(4) as pool:
        counts = [count for _ in range(4) for count in pool.map(visit, range(4))]
    assert sorted(counts) == list(range(1, 17))
    home.wait_until_empty()


def test_it_stays_while_any_client_does(home):
    with join() as first, join() as second:
        pid = ask(first, "INFO")["process_id"]
        first.close()
        with join() as third:
            assert ask(second, "INFO")["process_id"] == ask(third, "INFO")["process_id"] == pid


def test_a_killed_redis_comes_back_at_the_same_address(home):
    with join() as stack:
        ask(stack, "SET", "kept", "yes")
        os.kill(ask(stack, "INFO")["process_id"], signal.SIGKILL)
        assert eventually(lambda: answer_if_any(stack, "GET", "kept")) == "yes"
    home.wait_until_empty()


def test_a_killed_daemon_is_replaced_and_redis_keeps_its_address(home):
    with join() as stack:
        ask(stack, "SET", "kept", "yes")
        for _ in range(2):
            before = ask(stack, "INFO")["run_id"]
            os.kill(home.process("toolcell.stack.redis_daemon"), signal.SIGKILL)
            eventually(lambda: (answer_if_any(stack, "INFO") or {}).get("run_id") not in (None, before))  # noqa: B023
            assert ask(stack, "GET", "kept") == "yes"
        with join() as later:
            assert later.redis_url == stack.redis_url
    home.wait_until_empty()
    with join() as later:
        assert urlsplit(later.redis_url).password != urlsplit(stack.redis_url).password


def test_an_address_that_another_program_has_taken_is_given_up_with_its_password(home):
    with socket.create_server(("127.0.0.1", 0)) as other:
        left = f"redis://:secret@127.0.0.1:{other.getsockname()[1]}/0"
        (load_settings().folder("stack") / "url").write_text(left)
        with join() as stack:
            assert ask(stack, "PING")
            assert "secret" not in stack.redis_url


def test_joining_imports_neither_docker_nor_celery(home):
    program = """
import sys
from toolcell.stack.joining import join_stack
from toolcell_runtime.settings import load_settings
join_stack(load_settings())
print(*{"celery", "docker", "toolcell_workers"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "\n"
    home.wait_until_empty()


def test_with_no_redis_and_no_docker_the_error_names_each_remedy(home, monkeypatch, tmp_path):
    put_on_path(monkeypatch, tmp_path)
    with pytest.raises(UnavailableError, match=r"Install redis-server .* Docker .* TOOLCELL_REDIS_URL"):
        join()


def test_a_redis_that_cannot_start_is_quoted(home):
    data = load_settings().folder("stack") / "redis"
    data.mkdir()
    (data / "appendonly.aof").write_text("*1\r\nspoiled\r\n")
    with pytest.raises(UnavailableError, match="Bad file format"):
        join()
    home.wait_until_empty()


def test_with_no_program_it_runs_in_docker_on_loopback_and_leaves_no_container(
    home, engine, monkeypatch, tmp_path
):
    monkeypatch.setenv("TOOLCELL_REDIS_IMAGE", redis_image(engine))
    with join() as stack:
        ask(stack, "SET", "kept", "yes")
    home.wait_until_empty()

    def containers():
        return engine.api.containers(all=True, filters={"volume": str(home.path / "stack/redis")})

    put_on_path(monkeypatch, tmp_path, docker=shutil.which("docker"))
    with join() as stack:
        assert ask(stack, "GET", "kept") == "yes"
        (container,) = containers()
        assert {port["IP"] for port in container["Ports"] if "IP" in port} == {"127.0.0.1"}
        assert urlsplit(stack.redis_url).password not in str(engine.api.inspect_container(container["Id"]))
    eventually(lambda: not containers())
