import pytest

from tests.support.ledger import make_call
from toolcell.coding.toolset.choices import DISK_BYTES, MEMORY_BYTES
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.memory import Allotment, Footprint
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.containers import held_bytes
from toolcell_workers.memory import plan_memory

CODE = {"toolset": "code", "memory_bytes": MEMORY_BYTES, "disk_bytes": DISK_BYTES}


def allot(engine_gb, toolset="tools", settings=Settings(), **limits):  # noqa: B008
    """The tool with its limits as fitted, its total in MB, and how many such fit at once."""
    call = make_call("id", toolset=toolset, filesystem=toolset == "code")
    call = call.model_copy(update={"tool": call.tool.model_copy(update=limits)})
    plan, (fixed, processes, files, *_) = plan_memory("", engine_gb * 1024 * MB, settings), Footprint.of(call)
    total = fixed + min(processes, plan.process_share_bytes) + min(files, plan.file_share_bytes)
    return Allotment(total_bytes=total).fit(call.tool), total // MB, plan.budget_bytes // total


@pytest.mark.parametrize(
    ("engine_gb", "plain", "code"),
    [
        (2, (690, 2), (690, 2)),
        (4, (998, 3), (1612, 2)),
        (8, (1216, 6), (2913, 2)),
        (16, (1216, 12), (3650, 4)),
        (24, (1216, 18), (4387, 5)),
        (64, (1216, 48), (6336, 9)),
    ],
)
def test_default_limits_follow_the_engines_size_as_the_docs_say(engine_gb, plain, code):
    assert (allot(engine_gb)[1:], allot(engine_gb, **CODE)[1:]) == (plain, code)


def test_a_limit_that_was_chosen_is_never_lowered():
    tool, total, _ = allot(2, memory_bytes=1000 * MB, disk_bytes=300 * MB)

    assert (tool.memory_bytes, tool.disk_bytes, total) == (1000 * MB, 300 * MB, 1000 + 300 + 64 + 128)


def test_a_low_ceiling_lets_more_calls_run():
    settings = Settings(ceiling={"memory": "128MB", "disk": "16MB"})

    assert allot(4, settings=settings)[1:] == (352, 10)


@pytest.mark.parametrize(
    "counters",
    [
        {"active_file": 1, "inactive_file": 1, "total_active_file": 30 * MB, "total_inactive_file": 20 * MB},
        {"active_file": 30 * MB, "inactive_file": 20 * MB, "file": 90 * MB, "shmem": 40 * MB},
    ],
    ids=["cgroup v1", "cgroup v2"],
)
def test_a_measurement_has_the_files_in_tmpfs_and_not_the_cache_of_the_disk(counters):
    assert held_bytes({"usage": 150 * MB, "stats": counters}) == 108 * MB
    assert held_bytes({}) is None
