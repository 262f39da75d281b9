import pytest

from tests.support.effects import Effects


@pytest.fixture(scope="module")
def effects():
    with Effects() as server:
        yield server


@pytest.fixture(scope="module")
def fleet(start_module_stack, effects):
    """A stack with a short lease, whose roles a test may kill."""
    return start_module_stack(env={**effects.env, "TOOLCELL_LEASE_SECONDS": "3"})


@pytest.fixture(scope="module")
def client(fleet):
    return fleet.client()


@pytest.fixture(scope="module")
def loaded(client, effects, tmp_path_factory):
    return effects.load_tools(client, tmp_path_factory.mktemp("tools"))


@pytest.fixture
def tools(fleet, loaded, effects):
    if not fleet.workers:
        fleet.start_role("worker")
    effects.counts.clear()
    return loaded
