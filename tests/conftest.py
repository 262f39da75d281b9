import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.components import missing

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# What a developer has set must not lead a test to their own stack, collector or provider.
_OWN_PREFIXES = (
    "TOOLCELL_",
    "OTEL_",
    "GOOGLE_",
    "GEMINI_",
    "OPENAI_",
    "ANTHROPIC_",
    "COMPLETION_",
    "OLLAMA_",
    "VLLM_",
    "LLAMACPP_",
)
_KEPT = ("TOOLCELL_BASE_IMAGE",)


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go over every library that any test imports.


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_OWN_PREFIXES) and name not in _KEPT:
                patch.delenv(name)
        patch.setenv("TOOLCELL_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("OTEL_TRACES_EXPORTER", "none")
        patch.setenv("OTEL_METRICS_EXPORTER", "none")
        yield


@pytest.fixture(scope="session")
def engine():
    """The Docker client."""
    from toolcell import UnavailableError
    from toolcell_workers.engine.connection import connect_docker

    try:
        return connect_docker()
    except UnavailableError as error:
        missing(str(error))


def _stacks(tmp_path_factory):
    from tests.support.stack import Stack

    started = []

    def start(env=None, **options):
        # Several stacks share the machine, and hundreds of idle containers would slow every test.
        env = {"TOOLCELL_POOL_MEMORY": "800MB", **(env or {})}
        started.append(Stack(tmp_path_factory.mktemp("stack"), env, **options))
        return started[-1]

    yield start
    for stack in started:
        stack.close()
        print(stack.logs())


@pytest.fixture
def start_stack(engine, tmp_path_factory):
    """Starts stacks of the test's own: `start_stack(env={...}, workers=1, orchestrators=1)`."""
    yield from _stacks(tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_stack(engine, tmp_path_factory):
    yield from _stacks(tmp_path_factory)


@pytest.fixture(scope="session")
def start_lasting_stack(engine, tmp_path_factory):
    yield from _stacks(tmp_path_factory)


@pytest.fixture(scope="session")
def stack(start_lasting_stack):
    """A stack that tests share, and so must not harm."""
    return start_lasting_stack()


@pytest.fixture(scope="session")
def client(stack):
    return stack.client()
