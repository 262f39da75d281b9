from functools import cache

import pytest

from tests.integration.sandbox.cell import SECRET, Cell
from tests.support.components import missing


@pytest.fixture
def mode():
    """For a test that `modes` does not mark."""
    return "process"


@pytest.fixture
def cell(mode, cells):
    return cells(mode)


@pytest.fixture(scope="session")
def cells(engine, start_lasting_stack, tmp_path_factory):
    @cache
    def stack_with(runtime):
        if runtime and runtime not in engine.info()["Runtimes"]:
            missing("gVisor is not registered with Docker as `runsc`.")
        env = {"TOOLCELL_SECRET_TOKEN": SECRET} | ({"TOOLCELL_RUNTIME": runtime} if runtime else {})
        return start_lasting_stack(env=env)

    @cache
    def cell_for(mode):
        stack = stack_with("runsc" if mode == "gvisor" else None)
        return Cell(stack, tmp_path_factory.mktemp(mode), "container" if mode == "container" else "process")

    return cell_for
