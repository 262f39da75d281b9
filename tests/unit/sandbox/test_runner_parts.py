import ast
import random

import pytest

from toolcell_runner.supervisor.memory import MemoryGauge
from toolcell_runner.template.dependencies import find_files, find_imports, parse_files
from toolcell_runner.template.paths import noting_missed_paths
from toolcell_runner.template.randomness import find_reseeders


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
            "sys/fs/cgroup/memory/memory.max_usage_in_bytes": "99999000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "99999999\n",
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

    assert (gauge.used_bytes(), gauge.count_kills()) == (4096, kills or 0)


def plan(files):
    return find_imports({name: ast.parse(source) for name, source in files.items()}, ["tools.py"])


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
    assert plan({"tools.py": source}) == [("a.b", []), ("c", []), ("d", ["e"]), ("f", []), ("g", [])]


def test_a_file_that_does_not_parse_is_passed_over(tmp_path):
    (tmp_path / "a.py").write_text("import (")
    (tmp_path / "b.py").write_text("\0")

    assert parse_files(find_files(tmp_path), []) == {}


@pytest.mark.parametrize(
    "lines",
    [
        "os.environ['A'] = value",
        "if windows: os.environ['A'] = 'b'",
        "from os import environ as e; old = e.setdefault('A', 'b')",
        "env = os.environ; old = env.pop('A')",
        "os.environ |= {'A': 'b'}",
        "getattr(os, 'environ')['A'] = 'b'",
        "os.putenv('A', 'b')",
        "from dotenv import load_dotenv as load; found = load()",
        "sys.path.insert(0, 'vendor')",
        "import sys as s; s.path += ['vendor']",
        "os.chdir('data')",
        "early.configure()",
        "def set_up(): os.environ.update(A='b')\ndef outer(): set_up()\nDONE = outer()",
        "import config",
        "from . import config",
        "from inner.deep import NAME",
    ],
)
@pytest.mark.parametrize("later", ["import late", "import user", "import late\ndef f():\n import other"])
def test_a_library_that_the_file_prepares_for_is_not_imported_ahead(lines, later):
    files = {
        "tools.py": f"import os, early\n{lines}\n{later}\nimport json",
        "config.py": "os.environ.update(A='b')",
        "inner/__init__.py": "",
        "inner/deep.py": "from .. import config",
        "user.py": "import late",
    }

    assert {step[0] for step in plan(files)} - {"dotenv", "sys"} == {"os", "early", "json"}


@pytest.mark.parametrize(("other_file", "is_ahead"), [("tests/test_plot.py", False), ("ahead.py", True)])
def test_a_file_that_nothing_imports_does_not_bring_a_library_ahead_of_its_settings(other_file, is_ahead):
    files = {"tools.py": "def f():\n os.environ['A'] = 'b'\n import late", other_file: "import late"}

    assert (("late", []) in plan(files)) == is_ahead


def test_an_ordinary_file_has_every_library_imported_ahead():
    files = {
        "tools.py": "import helpers, a\nKEY = os.environ.get('KEY')\nos.environ['A'] = 'b'\nimport b\n"
        "app.register()\ndef f():\n run(env=os.environ)\n import c\n"
        "if __name__ == '__main__':\n load_dotenv()",
        "helpers.py": "log = getLogger()\nwarnings.simplefilter('ignore')\nimport d",
    }

    assert plan(files) == [("d", []), ("a", []), ("A", "b", True), ("b", []), ("c", [])]


def test_a_generator_that_a_library_keeps_is_reseeded():
    kept, first_draw = random.Random(1), random.Random(1).random()

    (reseed,) = [each for each in find_reseeders() if getattr(each, "__self__", None) is kept]
    reseed()

    assert kept.random() != first_draw


def test_open_does_not_become_a_method_of_a_class_that_module_level_code_defines(tmp_path):
    (path := tmp_path / "notes").write_text("tea")
    with noting_missed_paths([]):

        class Reader:
            opener = open

    with Reader().opener(path) as file:
        assert file.read() == "tea"
