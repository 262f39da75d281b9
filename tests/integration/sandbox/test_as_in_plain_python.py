"""A tool file is imported, logs and ends as it would in plain Python, although its process is a fork."""

import gzip
import textwrap
import zipfile

import pytest

from tests.integration.sandbox.cell import SECRET, Cell, modes
from tests.support.wheels import Index

LIBRARY = {
    "sensitive.py": """
import io, logging, os, pathlib, sys
MODE, IMPORTED_IN = os.getenv("MODE"), os.getpid()
CACHE = pathlib.Path.home() / ".cache" / "sensitive"
CACHE.mkdir(parents=True)
(CACHE / "index").write_text("built")
CAN_WRITE = os.access(CACHE, os.W_OK)
sys.stdout = io.TextIOWrapper(open(1, "wb", closefd=False))
print("A banner")

def chatter():
    logging.getLogger("sensitive").info("library info")
    logging.getLogger("sensitive").warning("library warning")
""",
    "keyed/__init__.py": "import os, keyed.part\nKEY = os.getenv('TOKEN')",
    "keyed/part.py": "NAME = 'part'",
}
HEAD = """
# /// script
# dependencies = ["sensitive"]
# ///
import logging, os, sys
from toolcell import Permissions, tool
"""


@pytest.fixture(scope="module")
def load(start_module_stack, tmp_path_factory):
    """Loads a file that may import the LIBRARY."""
    index = Index(tmp_path_factory.mktemp("index"))
    index.add_wheel("sensitive", LIBRARY)
    stack = start_module_stack(env=index.env | {"TOOLCELL_SECRET_TOKEN": SECRET})
    cell = Cell(stack, tmp_path_factory.mktemp("tools"))
    return lambda source, **options: cell.load(HEAD + textwrap.dedent(source), **options)


@pytest.mark.slow
def test_a_library_finds_its_cache_afresh_in_every_call_and_prints_nothing_again(load):
    tools = load("""
        import sensitive

        @tool
        def use():
            index = sensitive.CACHE / "index"
            found = index.read_text()
            index.write_text("changed")
            return sensitive.CAN_WRITE, found
    """)

    results = [tools.call("use") for _ in range(2)]

    assert [(each.output, each.stdout, each.stderr) for each in results] == [([True, "built"], "", "")] * 2


@pytest.mark.parametrize(
    ("above", "inside", "is_ahead"),
    [
        ("os.environ['MODE'] = 'set'; import sensitive", "pass", True),
        ("os.environ.update(MODE='set'); import sensitive", "pass", False),
        ("pass", "os.environ['MODE'] = 'set'", False),
    ],
)
@pytest.mark.slow
def test_a_library_sees_a_variable_that_is_set_before_its_import(load, above, inside, is_ahead):
    tools = load(f"""
        BEFORE = os.getenv("MODE")
        {above}

        @tool
        def mode():
            {inside}
            import sensitive
            return BEFORE, sensitive.MODE, sensitive.IMPORTED_IN != os.getpid()
    """)

    assert tools.call("mode").output == [None, "set", is_ahead]


def test_a_new_interpreter_has_the_toolsets_packages_and_a_virtual_environment_does_not(load):
    tools = load("""
        import subprocess, venv

        @tool
        def find():
            venv.create("env")
            program = "from importlib.util import find_spec; print(bool(find_spec('sensitive')), end='')"
            pythons = ("python3", "env/bin/python")
            return [subprocess.check_output([python, "-c", program], text=True) for python in pythons]
    """)

    assert tools.call("find").output == ["True", "False"]


def test_a_library_that_reads_a_secret_at_import_has_it(load):
    source = """
        import keyed

        @tool(permissions=Permissions(secrets=["TOKEN"]))
        def key():
            return keyed.KEY[::-1], keyed.part.NAME
    """

    assert load(source, allow=["secret:TOKEN"]).call("key").output == [SECRET[::-1], "part"]


def test_a_tools_info_is_in_stderr_until_it_configures_logging_itself(load):
    tools = load("""
        import sensitive
        log = logging.getLogger("shop")

        @tool
        def speak(config: dict | None = None, root: bool = False):
            if config is not None:
                logging.basicConfig(format="> %(message)s", **config)
            (logging if root else log).info("%d sold", 3)
            log.debug("detail")
            sensitive.chatter()
    """)

    def lines(**arguments):
        return tools.call("speak", arguments).stderr.splitlines()

    assert lines() == ["3 sold", "library warning"]
    assert lines(root=True) == ["INFO:root:3 sold", "WARNING:sensitive:library warning"]
    assert lines(config={}) == lines(config={"level": "WARNING"}) == ["> library warning"]
    assert lines(config={"level": "DEBUG"}) == ["> 3 sold", "> detail", "> library info", "> library warning"]


LEAVING_WORK = """
    import atexit, gzip, threading, time, zipfile
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path
    from toolcell import Permissions, tool

    KEPT, POOL = [], ThreadPoolExecutor()

    def write_late(name):
        time.sleep(0.1)
        Path(name).write_text("saved")

    @tool(permissions=Permissions(filesystem=True))
    def leave():
        KEPT.extend([open("open", "w"), gzip.open("packed", "wt"), zipfile.ZipFile("zipped", "w")])
        KEPT[0].write("saved"), KEPT[1].write("saved"), KEPT[2].writestr("inner", "saved")
        threading.Thread(target=write_late, args=["thread"]).start()
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        POOL.submit(write_late, "pool")
        atexit.register(write_late, "atexit")

    @tool(timeout=2)
    def endless():
        threading.Thread(target=time.sleep, args=[600]).start()
        return "returned"
"""


@modes()
def test_threads_exit_handlers_and_open_files_are_finished_when_a_tool_returns(cell, tmp_path):
    workspace = cell.client.workspace()

    result = cell.load(LEAVING_WORK, allow=["filesystem"]).call("leave", workspace=workspace)

    assert (result.error, result.stderr) == (None, "")
    workspace.download(tmp_path)
    assert [(tmp_path / name).read_text() for name in ("open", "thread", "pool", "atexit")] == ["saved"] * 4
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"saved"
    assert zipfile.Path(tmp_path / "zipped", "inner").read_text() == "saved"


def test_a_thread_that_never_ends_is_reported_and_costs_no_result(cell):
    result = cell.load(LEAVING_WORK).call("endless")

    assert result.output == "returned"
    assert "left running did not finish" in result.stderr
