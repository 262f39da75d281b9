import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.components import missing
from tests.support.stack import eventually


class Home:
    """An embedded stack's folder, with the processes that log into it."""

    def __init__(self, path):
        self.path = path

    def processes(self, word=""):
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                command = (process / "cmdline").read_text().replace("\0", " ")
                if word in command and (process / "fd/2").readlink().is_relative_to(self.path):
                    found[int(process.name)] = command
        return found

    def process(self, word):
        (pid,) = self.processes(word)
        return pid

    def wait_until_empty(self):
        eventually(lambda: not self.processes(), every=0.05)


@pytest.fixture
def home(tmp_path, monkeypatch):
    if not Path("/proc/self/fd").exists() or not shutil.which("redis-server"):
        missing("The embedded stack's tests need Linux's /proc, and redis-server on the path.")
    home = Home(tmp_path / "my hôme")
    monkeypatch.setenv("TOOLCELL_HOME", str(home.path))
    yield home
    for pid in home.processes():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
