"""Real workers on an engine that is told it has 2 GB, so that no test comes near the machine's own memory."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.integration.sandbox.cell import Cell, modes
from tests.support.components import missing
from tests.support.sessions import is_awake, printed
from tests.support.stack import eventually
from toolcell import code_tools
from toolcell_proto.calls import ErrorKind
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.memory import Footprint
from toolcell_workers.engine.options import WORKER_LABEL

pytestmark = pytest.mark.slow

BUDGET = 1536 * MB
SMALL = {"TOOLCELL_ENGINE_MEMORY": "2GB", "TOOLCELL_POOL_MEMORY": ""}
HEAVY = """
from toolcell import tool

KEPT = b"x" * {megabytes} * 2**20

@tool{options}
def size():
    return len(KEPT) // 2**20
"""
SIZED = """
import time
from toolcell import Permissions, tool

@tool(memory="1100MB")
def large():
    return "ran"

@tool(memory="1800MB")
def larger():
    return "ran"

@tool(permissions=Permissions(filesystem=True))
def write_and_fail():
    with open("/workspace/file", "wb") as file:
        for _ in range(300):
            file.write(b"x" * 2**20)
    raise ValueError
"""


@pytest.fixture(scope="module")
def small(start_module_stack, tmp_path_factory):
    return Cell(start_module_stack(env=SMALL, orchestrators=0), tmp_path_factory.mktemp("small"))


def idle_bytes(cell):
    return sum(role.memory.idle_bytes for role in cell.client.status().roles if role.memory)


def hard_limits(engine, worker):
    found = engine.containers.list(filters={"label": f"{WORKER_LABEL}={worker.id}"}, ignore_removed=True)
    return [each.attrs["HostConfig"]["Memory"] for each in found]


def most_at_once(spans):
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_eight_code_calls_on_two_workers_of_a_small_engine_run_two_at_a_time(small, engine):
    second = small.stack.start_role("worker")
    tools = small.client.load(code_tools())
    code = "import time; print(time.time()); time.sleep(0.5); print(time.time())"

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: tools.call("run_python", {"code": code}), range(8)))

    assert most_at_once([tuple(map(float, printed(each).split())) for each in results]) == 2
    limits = [limit for worker in small.stack.workers for limit in hard_limits(engine, worker)]
    assert 2 * max(limits) <= BUDGET
    assert "/1.5 GB" in small.stack.cli("status").stdout
    second.terminate()
    second.wait()


def test_a_call_that_no_worker_could_hold_is_refused_until_a_larger_one_starts(small):
    tools = small.load(SIZED)

    error = tools.call("larger").error
    assert error.kind is ErrorKind.DENIED
    assert all(part in error.message for part in ("1,928 MB", "1,536 MB", "Lower `memory`", "engine_memory"))

    larger = small.stack.start_role("worker", env={"TOOLCELL_ENGINE_MEMORY": "4GB"})
    assert tools.call("larger").output == "ran"
    larger.terminate()
    larger.wait()


def test_what_a_tool_file_holds_is_measured_and_the_pool_keeps_to_its_share(small):
    toolsets = [small.load(HEAVY.format(megabytes=300, options="") + f"#{number}") for number in range(2)]
    assert [each.call("size").output for each in toolsets] == [300] * 2

    def warm():
        return [
            each for each in toolsets if each.inner.spec.source.id in small.client.status().roles[0].sandboxes
        ]

    eventually(lambda: len(warm()) == 1 and 300 * MB < idle_bytes(small) <= 544 * MB)


def test_a_large_call_that_will_be_denied_costs_no_session_its_processes(small):
    tools = small.load(SIZED.replace('"1100MB"', '"1400MB", timeout=4000'))
    with small.client.session() as session:
        assert session.run_shell("sleep 600 > /dev/null 2>&1 &").ok

        assert "`timeout` can be at most" in tools.call("large").error.message

        assert is_awake(small.stack, session.id)


def test_a_large_import_is_given_more_step_by_step_and_so_runs_beside_other_work(start_stack, tmp_path):
    cell = Cell(start_stack(env={"TOOLCELL_ENGINE_MEMORY": "4GB"}, orchestrators=0), tmp_path)
    with ThreadPoolExecutor(1) as threads, cell.client.session() as session:
        assert session.run_shell("true").ok
        long = threads.submit(session.run_shell, "sleep 45")

        cell.load(HEAVY.format(megabytes=600, options='(memory="700MB")'))

        assert not long.done()


def test_an_import_that_outgrows_the_engine_is_refused(small):
    with pytest.raises(UsageError, match="needs more than 1408 MB"):
        small.load(HEAVY.format(megabytes=1600, options=""))


def test_a_toolset_whose_import_needs_more_than_the_default_waits_for_more(small):
    tools = small.load(HEAVY.format(megabytes=600, options='(memory="700MB")'))

    assert tools.call("size").output == 600


def test_a_call_that_an_earlier_release_stored_gets_its_memory_from_a_worker(small, monkeypatch):
    tools = small.load(SIZED)
    monkeypatch.setattr(Footprint, "encode", lambda _: None)  # In this process, which is only the client.

    result = tools.call("large")

    assert (result.output, result.attempts) == ("ran", 1)
    assert tools.call("larger").error.kind is ErrorKind.DENIED


def test_an_idle_session_is_put_away_to_make_room_and_wakes_with_its_variables(small):
    large = small.load(SIZED)
    with small.client.session() as session:
        assert session.run_python("kept = b'x' * 150 * 2**20").ok
        assert idle_bytes(small) > 0 and is_awake(small.stack, session.id)

        assert large.call("large").output == "ran"

        assert not is_awake(small.stack, session.id)
        result = session.run_python("print(len(kept) // 2**20)")
        assert (printed(result), result.lost) == ("150\n", None)


def test_past_their_share_idle_sessions_give_way_and_those_with_processes_last(start_stack, tmp_path):
    cell = Cell(start_stack(env={"TOOLCELL_POOL_MEMORY": "1MB"}, orchestrators=0), tmp_path)
    with cell.client.session() as serving, cell.client.session() as plain, cell.client.session() as latest:
        assert serving.run_shell("sleep 600 > /dev/null 2>&1 &").ok
        assert plain.run_python("kept = 1").ok and latest.run_shell("sleep 600 > /dev/null 2>&1 &").ok

        eventually(lambda: not is_awake(cell.stack, plain.id))

        assert is_awake(cell.stack, serving.id) and is_awake(cell.stack, latest.id)
        assert printed(plain.run_python("print(kept)")) == "1\n"


def test_running_out_of_a_lowered_default_says_how_to_get_more(small):
    with small.client.session() as session:
        result = session.run_python("import time; x = b'x' * 600 * 2**20; time.sleep(9)")

    assert result.error.kind is ErrorKind.OUT_OF_MEMORY
    assert "processes and files have 690 MB together" in result.for_model()


def test_a_session_that_grows_while_idle_gives_way_to_running_work(small):
    grow = "import time; time.sleep(3); x = b'x' * 400 * 2**20; time.sleep(600)"
    slow = small.load(SIZED.replace('return "ran"', "time.sleep(15)").replace("1100MB", "1000MB"))
    with small.client.session(files={"grow.py": grow}) as session:
        assert session.run_shell("python3 grow.py > /dev/null 2>&1 &").ok
        assert slow.call("large").ok

        assert not is_awake(small.stack, session.id)
        assert session.run_python("1").lost.processes == ("python3 grow.py",)


@pytest.mark.parametrize("runtime", [None, pytest.param("runsc", marks=pytest.mark.slow)])
def test_the_files_of_a_failed_writer_are_measured(small, runtime, engine, start_stack, tmp_path):
    if runtime and runtime not in engine.info()["Runtimes"]:
        missing("gVisor is not registered with Docker as `runsc`.")
    cell = Cell(start_stack(env={**SMALL, "TOOLCELL_RUNTIME": runtime}), tmp_path) if runtime else small
    tools = cell.load(SIZED)
    assert tools.call("large").ok  # It leaves room for little that is idle.

    assert tools.call("write_and_fail", workspace=cell.client.workspace()).files_discarded

    eventually(lambda: idle_bytes(cell) > 300 * MB)


@modes(without=("gvisor",))
def test_a_sandbox_is_the_kernels_first_choice_and_its_tool_cannot_change_that(cell):
    def lower_the_score():
        score = Path("/proc/1/oom_score_adj")
        try:
            score.write_text("0")
        except PermissionError:
            return int(score.read_text()), int(Path("/proc/self/oom_score_adj").read_text())

    assert cell.run(lower_the_score) == [900, 1000]


@pytest.fixture
def tight_machine(engine, tmp_path):
    """The environment of a worker whose sandboxes are in a cgroup of 200 MB, as in a Kubernetes sidecar."""
    info, root, name = engine.info(), Path("/sys/fs/cgroup"), f"toolcell-test-{os.urandom(4).hex()}"
    if os.geteuid() or info["CgroupDriver"] != "cgroupfs" or not (root / "memory/docker").exists():
        missing("This needs root, on the machine of an engine that manages version 1 of cgroups itself.")
    (root / "memory" / name).mkdir()
    for limit in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
        (root / "memory" / name / limit).write_text(str(200 * MB))
    (tmp_path / "sitecustomize.py").write_text(
        "from toolcell_workers.engine import options\n"
        "isolation = options._isolation\n"
        f"options._isolation = lambda spec: dict(isolation(spec), CgroupParent='/{name}')\n"
    )
    yield {"PYTHONPATH": str(tmp_path)}
    for group in {each.resolve() for each in root.glob(f"*/{name}")}:
        group.rmdir()


def test_a_call_that_is_ended_for_the_machines_sake_runs_again(tight_machine, start_stack, tmp_path):
    def take_much_at_first():
        return len(b"x" * (300 if ctx.attempt == 1 else 1) * 2**20)  # noqa: F821

    stack = start_stack(env=tight_machine, orchestrators=0)

    result = Cell(stack, tmp_path).call(take_much_at_first)

    assert (result.output, result.attempts) == (2**20, 2)
    assert "machine ran out of memory" in stack.logs()
