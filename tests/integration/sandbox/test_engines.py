"""Engines that are not at hand, played by the real one behind a proxy that changes what it says of itself."""

import json
import re

import pytest

from tests.integration.sandbox.test_containers import proxy, start_worker  # noqa: F401
from tests.support.images import base_image
from tests.support.stack import run_cli
from toolcell_proto.errors import UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.tools import ToolSpec
from toolcell_workers.engine import checks, containers

pytestmark = pytest.mark.usefixtures("proxy")
SOME_SWAP = b"MemTotal:        8000000 kB\nSwapTotal:       2097148 kB\nSwapFree:              0 kB\n"


@pytest.fixture
def pose(engine, request):
    return lambda **facts: setattr(request.getfixturevalue("proxy"), "info", engine.info() | facts)


@pytest.fixture
def start(request):
    return request.getfixturevalue("start_worker")


def examine():
    findings = json.loads(run_cli("doctor", "--json").stdout)["findings"]
    return {each["subject"]: (each["verdict"], each["detail"]) for each in findings}


def test_a_worker_refuses_podman_at_its_start_in_the_words_of_doctor(pose, start):
    pose(BuildahVersion="1.43.0")
    with pytest.raises(UnavailableError, match="is Podman") as refusal:
        start()
    assert examine()["docker"] == ("failed", str(refusal.value))


@pytest.mark.slow
def test_doctor_does_not_call_an_engine_ok_that_starts_no_sandbox(request):
    request.getfixturevalue("proxy").faults["create"] = ["refuse"] * 100
    findings = examine()
    assert findings["docker"][0] == "warning"
    assert findings["sandbox"] == ("failed", "Docker could not start a sandbox: no room")


def test_an_engine_that_cannot_limit_swap_runs_tools_until_there_is_swap(engine, pose, start, monkeypatch):
    meminfo = checks._read_meminfo(engine, base_image(engine))
    if not re.search(rb"SwapTotal: +0 kB", meminfo):
        pytest.skip("Docker's machine has swap.")
    pose(SwapLimit=False, CgroupVersion="1")
    monkeypatch.setattr(containers, "_SWAP_CHECK_SECONDS", 0)
    worker = start()
    assert worker.call().ok

    monkeypatch.setattr(checks, "_read_meminfo", lambda *_: SOME_SWAP)
    assert "swapaccount=1" in worker.call(tool=ToolSpec(name="where", memory_bytes=200 * MB)).error.message
    assert worker.outcome.is_lasting


def test_a_worker_refuses_swap_that_it_cannot_limit_and_names_the_root_cgroup(pose, start, monkeypatch):
    pose(SwapLimit=False, CgroupVersion="2")
    monkeypatch.setattr(checks, "_read_meminfo", lambda *_: SOME_SWAP)
    with pytest.raises(UsageError, match=r"has swap.*root cgroup.*swapoff"):
        start()
