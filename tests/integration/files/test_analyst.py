import os
import subprocess
import sys

import pytest

from examples import analyst
from tests.support.components import PROJECT
from toolcell import Agent, ScriptedModel

pytestmark = pytest.mark.slow

SALES = """date,region,amount
2026-01-05, north ,10
2026-01-05,North,10
2026-02-07,SOUTH,20.5
2026-02-08,South,unknown
2026-03-01,North,30
"""
CLEANED = "date,region,amount\n2026-01-05,North,10.0\n2026-02-07,South,20.5\n2026-03-01,North,30.0\n"


@pytest.fixture(scope="module")
def own_stack(start_module_stack):
    return start_module_stack(env={"TOOLCELL_LEASE_SECONDS": "3"})


@pytest.fixture
def sales(tmp_path):
    (tmp_path / "sales.csv").write_text(SALES)
    return tmp_path / "sales.csv"


def test_the_analysts_job_finishes_on_another_worker_with_its_files_intact(own_stack, file_tools_path, sales):
    client, (clean, *rest) = own_stack.client(), analyst.STEPS
    model = ScriptedModel(clean, ("spoil_and_stall", {"path": "cleaned.csv"}), *rest)
    agent = Agent(model, tools=[analyst.TOOLS, client.load(file_tools_path).only("spoil_and_stall")])
    job = client.submit(agent, analyst.PROMPT, files=[sales])

    next(event for event in job.events() if event.type == "tool_output" and "stalled" in event.text)
    own_stack.workers[0].kill()
    own_stack.start_role("worker")

    assert job.result().text.startswith("Kept 3 of 5 rows.")
    results = {event.name: event.result for event in job.history() if event.type == "tool_result"}
    assert results["spoil_and_stall"].attempts > 1
    assert job.files.list() == ["chart.png", "cleaned.csv", "sales.csv"]
    assert (job.files.read("sales.csv").decode(), job.files.read("cleaned.csv").decode()) == (SALES, CLEANED)
    assert results["read_file"].images[0].data == job.files.read("chart.png")


def test_the_example_runs_as_it_is(own_stack, sales, tmp_path):
    command = [sys.executable, PROJECT / "examples/analyst.py", sales, tmp_path / "out"]
    assert "Kept 3 of 5 rows." in subprocess.check_output(command, env=os.environ | own_stack.env, text=True)
    assert (tmp_path / "out/cleaned.csv").read_text() == CLEANED
    assert (tmp_path / "out/chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_session_has_its_packages_imported_ahead_and_after_its_env_is_set(own_stack):
    with own_stack.client().session(analyst.TOOLS.packages, env={"MPLCONFIGDIR": "/tmp/charts"}) as session:
        code = "import sys\n'pandas' in sys.modules, sys.modules['matplotlib'].get_configdir()"
        assert session.run_python(code).output["stdout"] == "(True, '/tmp/charts')\n"


def test_the_packages_are_imported_before_a_script_starts(own_stack):
    tools = own_stack.client().load_bundle(*analyst.TOOLS.pack())
    code = "import sys\n{'pandas', 'matplotlib.pyplot'} <= sys.modules.keys()"
    assert tools.call("run_python", {"code": code}).output["stdout"] == "True\n"
