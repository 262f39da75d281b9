"""How a build waits, and what its failure says. No sandbox is started."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UnavailableError
from toolcell_runner import builds
from toolcell_runner.authoring import ToolFailure
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.images.images import _COMPILING
from toolcell_workers.sandbox.builder import Builder


def build(builder, seconds):
    with builder.run("image", "wheel", ["demo"], seconds, None) as output:
        return Path(f"/proc/self/fd/{output.contents.fileno()}").readlink()


@pytest.fixture
def builder(tmp_path):
    builder = Builder(Settings(home=tmp_path), Mock(), Mock())
    builder._call = Mock(return_value=CallResult(output=[]))
    return builder


def test_a_builds_files_wait_in_the_workers_home_since_tmp_may_be_memory(builder, tmp_path):
    assert build(builder, 60).is_relative_to(tmp_path)


def test_a_build_waits_behind_others_no_longer_than_its_own_time(builder):
    begun, may_end = threading.Semaphore(0), threading.Event()

    def hold(*_):
        begun.release()
        may_end.wait()
        return CallResult(output=[])

    builder._call = hold
    with ThreadPoolExecutor(3) as threads:
        try:
            for _ in range(2):
                threads.submit(build, builder, 60)
                begun.acquire()
            with pytest.raises(UnavailableError, match="busy with other builds"):
                threads.submit(build, builder, 0.01).result(10)
        finally:
            may_end.set()


@pytest.mark.parametrize(
    ("log", "wants_compiler"),
    [
        ("error: command 'x86_64-linux-gnu-gcc' failed: No such file or directory", True),
        ("/bin/sh: 1: make: not found", True),
        ("No such file or directory: 'make'", True),
        ("Please make sure that libfoo is installed", False),
        ("Could not make a request to github.com", False),
    ],
)
def test_only_a_log_that_speaks_of_compiling_costs_a_second_build(log, wants_compiler):
    assert bool(_COMPILING.search(log)) == wants_compiler


def test_a_long_traceback_does_not_push_the_cause_out_of_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "_OUTPUT", tmp_path / "output")
    monkeypatch.setattr(builds, "_LOG", tmp_path / "log")
    (script := tmp_path / "setup.py").write_text("""
print("no acceptable C compiler" + "\\n    at step (/which.js:54:21)" * 50, flush=True)
def one(depth): return other(depth - 1) if depth else 1 / 0
def other(depth): return one(depth)
one(30)
""")
    with pytest.raises(ToolFailure, match=r"(?s)no acceptable C compiler.*line 3, in one.*ZeroDivisionError"):
        builds._build([sys.executable, str(script)], 60)
