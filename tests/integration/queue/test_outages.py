"""Workers that lose Docker, and callers that lose their last worker."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engine import EngineLine
from tests.support.stack import eventually
from toolcell import UnavailableError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def line(engine):
    with EngineLine(engine) as line:
        yield line


@pytest.fixture(scope="module")
def fleet(line, start_module_stack, effects):
    return start_module_stack(env={**effects.env, "TOOLCELL_LEASE_SECONDS": "2"}, workers=0, orchestrators=0)


def test_a_worker_without_docker_leaves_its_work_to_others_until_docker_is_back(
    fleet, line, client, effects, tmp_path
):
    ailing = fleet.start_role("worker", env={"DOCKER_HOST": line.host})
    line.cut = True
    with pytest.raises(UnavailableError, match="gave up waiting for Docker to answer the worker") as refusal:
        effects.load_tools(fleet.client("stranger"), tmp_path)
    assert socket.gethostname() not in str(refusal.value)
    line.cut = False
    eventually(lambda: client.status().roles[0].slots)
    tools = effects.load_tools(client, tmp_path)

    fleet.start_role("worker")
    line.cut = True
    result = tools.call("bounce", {"until": 1}, approved=True)  # It goes first to the warm worker.
    assert (result.ok, result.attempts > 1, effects.total) == (True, True, 1)
    eventually(lambda: [role.id for role in client.status().roles if not role.slots] == [ailing.id])
    line.cut = False
    ailing.terminate()
    ailing.wait(30)


def test_a_direct_call_does_not_hang_when_the_only_role_dies(fleet, tools, effects):
    with ThreadPoolExecutor() as threads:
        call = threads.submit(tools.call, "post", {"seconds": 20})
        eventually(lambda: effects.total)
        fleet.workers[0].kill()
        assert call.result(60).error.kind == "outcome_unknown"


def test_only_the_operators_tenant_is_told_which_place_failed(fleet, tmp_path):
    (tmp_path / "tools.py").write_text(
        "from toolcell import Permissions, tool\n"
        "@tool(permissions=Permissions(filesystem='read'))\ndef look(): pass"
    )
    worker = fleet.start_role("worker", env={"TOOLCELL_STORE": str(tmp_path / "private-place")})

    def failure(client):
        return client.load(tmp_path / "tools.py").call("look", workspace=client.workspace({"a": "a"})).error

    told, untold = failure(fleet.client()), failure(fleet.client("stranger"))
    worker.terminate()
    worker.wait(30)

    assert told.kind == untold.kind == "unavailable"
    assert ("private-place" in told.message, "private-place" in untold.model_dump_json()) == (True, False)
    assert worker.log.read_text().count("private-place") == 2
