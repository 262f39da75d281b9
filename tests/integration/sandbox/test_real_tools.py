"""What people's tools do, which a forked and locked-down process could break."""

import json

import pytest

from tests.integration.sandbox.cell import SECRET, modes
from toolcell import Agent, ScriptedModel

pytestmark = pytest.mark.slow

CONCURRENT = """
    import asyncio, multiprocessing, subprocess, sys
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from toolcell import tool

    THREADS = ThreadPoolExecutor(2)
    AT_IMPORT = THREADS.submit(pow, 2, 3).result()

    def square(number):
        return number * number

    @tool
    def threads():
        return THREADS.submit(square, AT_IMPORT).result()

    @tool
    def processes(method: str):
        with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
            return sum(pool.map(square, [0, 8]))

    @tool
    def shell():
        subprocess.run("echo to-out >/dev/stdout; echo to-err >/dev/stderr", shell=True, check=True)
        return int(subprocess.check_output([sys.executable, "-c", "import pydantic; print(64)"]))

    @tool
    async def event_loop():
        process = await asyncio.create_subprocess_exec("echo", "8", stdout=subprocess.PIPE)
        return await asyncio.to_thread(square, int((await process.communicate())[0]))
"""

DATA = """
    # /// script
    # dependencies = ["numpy", "opentelemetry-sdk", "pandas", "polars"]
    # ///
    import io, sys
    LOADED_BEFOREHAND = sorted({"numpy", "pandas", "polars"} & set(sys.modules))

    import numpy as np
    import polars as pl
    from opentelemetry import trace
    from toolcell import Permissions, ToolContext, tool

    TABLE = pl.read_csv(io.StringIO("group,value\\na,1\\na,2\\nb,4"))
    GENERATOR = np.random.default_rng()
    tracer = trace.get_tracer("tools")

    @tool
    def analyse():
        import pandas as pd

        return {
            "loaded": LOADED_BEFOREHAND,
            "polars": TABLE.group_by("group").sum().sort("group")["value"].to_list(),
            "pandas": pd.DataFrame(TABLE.to_dict(as_series=False)).groupby("group").sum()["value"].tolist(),
            "numpy": float(np.linalg.det(2 * np.eye(3)).round()),
            "random": [np.random.rand(), GENERATOR.random()],
        }

    @tool(permissions=Permissions(secrets=["TOKEN"]))
    def traced(ctx: ToolContext):
        with tracer.start_as_current_span("outer", attributes={"token": ctx.secrets["TOKEN"], "rows": 3}):
            with tracer.start_as_current_span("inner"):
                pass
        for _ in range(500):
            tracer.start_span("flood").end()
"""


@modes()
def test_threads_processes_subprocesses_and_asyncio_work(cell):
    tools = cell.load(CONCURRENT)

    results = [
        tools.call("threads"),
        *(tools.call("processes", {"method": method}) for method in ("fork", "spawn", "forkserver")),
        tools.call("event_loop"),
        tools.call("shell"),
    ]

    assert [result.error or result.output for result in results] == [64] * 6
    assert (results[-1].stdout, results[-1].stderr) == ("to-out\n", "to-err\n")


@modes()
def test_numpy_pandas_and_polars_are_imported_once_and_work_in_every_call(cell):
    tools = cell.load(DATA)

    results = [tools.call("analyse") for _ in range(3)]

    assert [result.error for result in results] == [None] * 3
    assert len({number for result in results for number in result.output.pop("random")}) == 6
    expected = {"loaded": ["numpy", "pandas", "polars"], "polars": [3, 4], "pandas": [3, 4], "numpy": 8}
    assert [result.output for result in results] == [expected] * 3


def test_a_tools_own_spans_appear_under_its_call_bounded_and_redacted(cell):
    tools = cell.load(DATA, allow=["secret:TOKEN"])
    job = cell.client.submit(Agent(ScriptedModel(("traced", {}), "Done."), tools=[tools]), "Go.")

    spans = next(event.spans for event in job.events() if event.type == "tool_result")

    named = {span.name: span for span in spans}
    assert named["inner"].parent_id == named["outer"].id
    assert named["outer"].parent_id == named["sandbox"].id
    assert named["outer"].attributes == {"token": "[redacted]", "rows": 3, "toolcell.untrusted": True}
    assert sum(span.name == "flood" for span in spans) == 198
    assert SECRET not in json.dumps([span.model_dump() for span in spans])


@modes(without=["container"])
@pytest.mark.parametrize(("preload", "imports"), [(False, 3), (True, 1)])
def test_preload_executes_the_file_once_and_still_keeps_no_state(cell, preload, imports):
    source = """
        import os, subprocess
        from toolcell import tool

        MODEL, CALLS = os.urandom(8).hex(), []
        subprocess.Popen(["sleep", "600"])

        @tool
        def predict():
            CALLS.append(1)
            return MODEL, len(CALLS)
    """
    tools = cell.load(source, preload=preload)

    models, counts = zip(*(tools.call("predict").output for _ in range(3)), strict=True)

    assert (len(set(models)), counts) == (imports, (1, 1, 1))


def test_a_toolset_that_needs_more_than_the_default_memory_to_import_loads(cell):
    tools = cell.load("""
        import time
        from toolcell import tool

        MODEL = b"x" * 600_000_000
        time.sleep(0.2)

        @tool(memory="1GB")
        def size():
            return len(MODEL)
    """)

    assert tools.call("size").output == 600_000_000


@modes()
def test_a_folders_data_and_programs_are_there_to_read_and_run_but_not_to_change(cell, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "café.txt").write_text("read")
    (tmp_path / "run.sh").write_text("#!/bin/sh\necho ran")
    (tmp_path / "run.sh").chmod(0o755)
    (tmp_path / "tools.py").write_text(
        "import os, subprocess\nfrom pathlib import Path\nfrom toolcell import tool\n"
        "HERE, TEXT = Path(__file__).parent, Path('data/café.txt').read_text()\n"
        "@tool\ndef use():\n"
        "    ran = subprocess.check_output([HERE / 'run.sh'], text=True)\n"
        "    return TEXT, ran, [path.name for path in HERE.rglob('*') if os.access(path, os.W_OK)]\n",
        encoding="utf-8",
    )

    assert cell.client.load(tmp_path).call("use").output == ["read", "ran\n", []]


def test_a_quick_calls_prints_come_with_its_result_and_cost_no_event(cell):
    tools = cell.load("""
        import os
        from toolcell import tool

        @tool
        def speak():
            os.write(1, "é ".encode() + b"\\xff\\0")
    """)
    tools.call("speak")
    job = cell.client.submit(Agent(ScriptedModel(("speak", {}), "Done."), tools=[tools]), "Go.")

    events = list(job.events())

    finished = next(event for event in events if event.type == "tool_result")
    assert finished.result.stdout == "é \ufffd\0"
    sandbox = next(span for span in finished.spans if span.name == "sandbox")
    was_slow = sandbox.end_ns - sandbox.start_ns > 0.2e9  # As on a very busy machine.
    assert was_slow or "tool_output" not in {event.type for event in events}
