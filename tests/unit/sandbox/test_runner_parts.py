import random

import pytest

from toolcell_proto.errors import UnavailableError
from toolcell_runner.supervisor.memory import MemoryGauge
from toolcell_runner.template.dependencies import find_imports
from toolcell_runner.template.randomness import find_reseeders
from toolcell_workers.sandbox.options import check_engine

ABLE_ENGINE = {
    **dict.fromkeys(["MemoryLimit", "SwapLimit", "CpuCfsQuota", "PidsLimit"], True),
    "SecurityOptions": ["name=seccomp,profile=builtin"],
}


@pytest.mark.parametrize("lacking", ABLE_ENGINE)
def test_an_engine_that_lacks_a_protection_is_refused(lacking):
    check_engine(ABLE_ENGINE, None)

    with pytest.raises(UnavailableError, match="This Docker engine cannot"):
        check_engine(ABLE_ENGINE | {lacking: None}, None)


@pytest.mark.parametrize(
    "files",
    [
        {
            "sys/fs/cgroup/memory.stat": "anon 3072\nfile 9999\nkernel 77\nshmem 1024\n",
            "sys/fs/cgroup/memory.events": "low 0\nhigh 0\nmax 5\noom 1\noom_kill {}\noom_group_kill 0\n",
        },
        {
            "sys/fs/cgroup/memory/memory.stat": "cache 9999\nrss 3072\nrss_huge 0\nshmem 1024\n",
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
@pytest.mark.parametrize("kills", [0, 1])
def test_memory_is_gauged_on_either_version_of_cgroups(tmp_path, files, kills):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(kills))

    gauge = MemoryGauge([], tmp_path)

    assert (gauge.used_bytes(), gauge.kernel_has_killed()) == (4096, bool(kills))


def test_imports_are_found_wherever_a_call_could_reach_them():
    source = b"""\xef\xbb\xbf
import a.b, c
from . import sibling
try:
    from d import e
except ImportError:
    import f
if TYPE_CHECKING:
    import never
async def tool():
    with x:
        import g
if __name__ == "__main__":
    import nor_this
"""
    assert find_imports(source) == [("a.b", []), ("c", []), ("d", ["e"]), ("f", []), ("g", [])]
    assert find_imports(b"import (") == find_imports(b"\0") == []


def test_a_generator_that_a_library_keeps_is_reseeded():
    kept, first_draw = random.Random(1), random.Random(1).random()

    (reseed,) = [each for each in find_reseeders() if getattr(each, "__self__", None) is kept]
    reseed()

    assert kept.random() != first_draw
