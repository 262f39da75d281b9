"""The process that keeps the private Redis running for as long as anyone uses it.

It inherits two locks. It releases `gate.lock` once Redis answers, and other clients wait for that. It holds
`keeper.lock` until Redis has stopped, which tells clients that the address in the file `url` is current.
It removes that file when the last user has gone. If it is killed, the next daemon takes the same address.
"""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from toolcell.stack.processes import (
    READY,
    ChildProgram,
    docker_run,
    free_port,
    lock_file,
    open_private,
    tell_parent,
)

PROGRAMS = ("redis-server", "valkey-server")
MAX_START_SECONDS = 600  # Its image may have to be pulled, and its log replayed.

_RESTART_SECONDS = 0.5
_PURGE_SECONDS = 10
_CONFIGURATION = """\
bind {interface}
port {port}
requirepass {password}
appendonly yes
appendfsync always
maxmemory-policy noeviction
save ""
# Plain commands, which any version of Redis or Valkey can read back.
aof-use-rdb-preamble no
"""


def find_program() -> str | None:
    return next(filter(None, map(shutil.which, PROGRAMS)), None)


def _earlier_address(file: Path) -> tuple[int, str] | None:
    """The port and password of a daemon that was killed, unless another program has taken the port."""
    with suppress(FileNotFoundError, ValueError):
        url = urlsplit(file.read_text())
        if url.port and url.password and free_port(url.port) == url.port:
            return url.port, url.password
    return None


def _ask_docker(*arguments: str) -> str:
    return subprocess.run(["docker", *arguments], capture_output=True, text=True).stdout.strip()


def owner_options(security_options: str, folder: Path) -> list[str]:
    """Options for `docker run` that let the container use a folder which only this user may read."""
    # Under a rootless engine, the container's root is this user.
    user = "0:0" if "name=rootless" in security_options else f"{os.getuid()}:{os.getgid()}"
    # SELinux keeps a container from a folder until `Z` has labelled it.
    label = ":Z" if "name=selinux" in security_options else ""
    unmapped = ["--userns=host"] if "name=userns" in security_options else []
    return [f"--user={user}", f"--volume={folder}:/data{label}", *unmapped]


class PrivateRedis:
    def __init__(self, folder: Path, log: Path, image: str) -> None:
        self._data = folder / "redis"
        self._log = log
        self._image = image
        self._port, self._password = _earlier_address(folder / "url") or (free_port(), os.urandom(24).hex())
        self.url = f"redis://:{self._password}@127.0.0.1:{self._port}/0"
        self._docker_options: list[str] = []
        self._data.mkdir(mode=0o700, exist_ok=True)

    def start(self, data_lock: IO[bytes]) -> ChildProgram:
        program = find_program()
        # The password goes in a file, because any user can read a command line.
        configuration = self._data / "redis.conf"
        interface = "127.0.0.1" if program else "0.0.0.0"
        with open_private(configuration, "wb") as file:
            text = _CONFIGURATION.format(interface=interface, port=self._port, password=self._password)
            file.write(text.encode())
        command = [program, str(configuration), "--dir", str(self._data)] if program else self._in_docker()
        return ChildProgram(command, self._log, [data_lock])

    def answers(self) -> bool:
        return self._ask("PING") == b"+PONG"

    def purge_log(self, *, is_last_chance: bool = False) -> None:
        """Rewrite the log if something has been deleted. An embedded stack may have no role to do it."""
        if self._ask("EXISTS toolcell:last_deletion") != b":1":
            return
        from toolcell_proto.errors import ToolcellError
        from toolcell_runtime.ledger.connection import BlockingConnection, run_now
        from toolcell_runtime.ledger.deletion import rewrite_log, tend_log

        connection = BlockingConnection(self.url, patience_seconds=0)
        with suppress(ToolcellError):  # The note stays, so this is tried again.
            (rewrite_log if is_last_chance else tend_log)(connection)
        run_now(connection.close())

    def _ask(self, command: str) -> bytes | None:
        try:
            with socket.create_connection(("127.0.0.1", self._port), timeout=5) as connection:
                connection.sendall(f"AUTH {self._password}\r\n{command}\r\n".encode())
                with connection.makefile("rb") as replies:
                    return replies.readline().strip() if replies.readline() == b"+OK\r\n" else None
        except OSError:
            return None

    def do_without_logins(self, failure: str) -> bool:
        """Whether to try again. `docker` pulls not even a public image if its credential helper fails."""
        if self._docker_options or "error getting credentials" not in failure:
            return False
        host = _ask_docker("context", "inspect", "--format={{.Endpoints.docker.Host}}")
        self._docker_options = [f"--config={self._data / 'no-logins'}", f"--host={host}"]
        return True

    def _in_docker(self) -> list[str]:
        name = f"toolcell-redis-{zlib.crc32(bytes(self._data)):08x}"
        # If only the `docker` command was killed, its container still has our data open.
        subprocess.run(["docker", "rm", "--force", name], capture_output=True)
        security = _ask_docker("info", "--format={{.SecurityOptions}}")
        docker, *run = docker_run({self._port: self._port})
        return [
            *(docker, *self._docker_options, *run),
            *(f"--name={name}", *owner_options(security, self._data)),
            *("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
            *("--entrypoint=redis-server", self._image, "/data/redis.conf", "--dir", "/data"),
        ]


def run_daemon(folder: Path, log: Path, image: str, starting_fd: int, running_fd: int) -> None:
    if not find_program() and not shutil.which("docker"):
        raise OSError("Neither redis-server, valkey-server nor docker is on the path.")
    # Redis inherits this lock, so a second one cannot start on the data while the first is still ending.
    data_lock = lock_file(folder / "data.lock", fcntl.LOCK_EX)
    # The thread gets this lock when the last client has gone. New clients then wait until this process ends.
    acquired: list[IO[bytes]] = []
    in_use = threading.Thread(
        target=lambda: acquired.append(lock_file(folder / "users.lock", fcntl.LOCK_EX)), daemon=True
    )
    in_use.start()

    redis = PrivateRedis(folder, log, image)
    server = redis.start(data_lock)
    try:
        deadline = time.monotonic() + MAX_START_SECONDS
        while not redis.answers():
            has_ended = server.process.poll() is not None
            if has_ended and redis.do_without_logins(server.log_tail()):
                server.stop()
                server = redis.start(data_lock)
            elif has_ended or not in_use.is_alive() or time.monotonic() > deadline:
                raise OSError(server.log_tail())
            time.sleep(0.002)
        with open_private(folder / "url.new", "wb") as file:
            file.write(redis.url.encode())
        (folder / "url.new").replace(folder / "url")
        os.close(starting_fd)
        tell_parent(READY)
        purge_at = time.monotonic() + _PURGE_SECONDS
        while in_use.is_alive():
            if server.process.poll() is not None:
                server.stop()
                server = redis.start(data_lock)
            if time.monotonic() > purge_at:
                redis.purge_log()
                purge_at = time.monotonic() + _PURGE_SECONDS
            in_use.join(_RESTART_SECONDS)
        (folder / "url").unlink(missing_ok=True)
        redis.purge_log(is_last_chance=True)
    finally:
        server.stop()
        os.close(running_fd)


if __name__ == "__main__":
    try:
        run_daemon(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
    except OSError as error:
        tell_parent(str(error))
