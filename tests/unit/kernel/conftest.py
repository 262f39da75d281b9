import hashlib
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from multiprocessing.connection import Client
from pathlib import Path

import pytest


class Kernel:
    """A real kernel in a process of its own. This object is its worker, and keeps its chunks."""

    def __init__(self, address, home):
        self.address, self.home = address, home
        self.workspace = home / "workspace"
        self.workspace.mkdir()
        self.site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": home / ".local"}))
        self.chunks, self.by_digest, self.sent_bytes = [], {}, 0
        self.start()

    def start(self):
        self.connection = Client(self.address)
        self.connection.send(str(self.home))
        self.pid = self.connection.recv()

    def stop(self):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self.connection.close()

    def call(self, name, *arguments):
        self.connection.send((name, arguments))
        while (message := self.connection.recv())[0] == "ask":
            self.connection.send(getattr(self, message[1][0])(message[1][1]))
        prints = {}
        for stream in ("stdout", "stderr"):
            prints[stream] = (self.home / stream).read_text()
            (self.home / stream).write_text("")
        return message[1] | prints

    def put_chunk(self, data):
        assert 0 < len(data) <= 4 * 1024 * 1024
        self.chunks.append(data)
        self.by_digest[hashlib.sha256(data).hexdigest().encode()] = data
        self.sent_bytes += len(data)
        return b""

    def keep_chunk(self, digest):
        if digest not in self.by_digest:
            return b""
        self.chunks.append(self.by_digest[digest])
        return b"1"

    def read_chunk(self, index):
        return self.chunks[int(index)]

    def run(self, code):
        return self.call("run_python", code)

    def print(self, code):
        """What a cell prints. It must succeed."""
        result = self.run(code)
        assert (result["exit_code"], result["stderr"]) == (0, "")
        return result["stdout"].rstrip("\n")

    def save(self):
        self.chunks, self.sent_bytes = [], 0
        return self.call("save_variables")

    def wake(self):
        """Restore the last save in a new process, and return what was lost."""
        self.stop()
        self.start()
        result = self.call("restore_variables")
        assert result["stderr"] == ""
        return result["lost"]

    def sleep_and_wake(self):
        saved = self.save()
        assert saved["stderr"] == ""
        return sorted(saved["unsaved"] + self.wake())


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    address = str(tmp_path_factory.mktemp("kernel") / "socket")
    command = [sys.executable, "-I", "-B", "-u", Path(__file__).with_name("template.py"), address]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"ready"
        yield address
        process.kill()


@pytest.fixture
def kernel(template, tmp_path):
    kernel = Kernel(template, tmp_path)
    yield kernel
    kernel.stop()
