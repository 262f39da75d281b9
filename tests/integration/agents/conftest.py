"""One stack whose orchestrator reaches every provider at the loopback server."""

from pathlib import Path

import pytest

from tests.support.providers import ProviderServer
from tests.support.providers.ended import Ended
from toolcell import Agent


@pytest.fixture(scope="session")
def provider_server():
    with ProviderServer() as server:
        yield server


@pytest.fixture
def provider(provider_server):
    provider_server.expect()
    yield provider_server
    assert not provider_server.rejections


@pytest.fixture(scope="session")
def agent_stack(start_lasting_stack, provider_server):
    env = {
        "TOOLCELL_RATE_LIMITS": '{"*:limited": 300}',
        "TOOLCELL_PRICES": '{"*:priced": {"input": 1, "output": 2}}',
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY",
    }
    return start_lasting_stack(env=provider_server.env | env)


@pytest.fixture(scope="session")
def client(agent_stack):
    return agent_stack.client()


@pytest.fixture(scope="session")
def tools_path():
    return Path(__file__).with_name("tools.py")


@pytest.fixture(scope="session")
def tools(client, tools_path):
    return client.load(tools_path)


@pytest.fixture
def run(client, tools):
    def run(model, prompt="Go.", after=None, files=(), **options):
        return Ended(client.submit(Agent(model, tools=[tools], **options), prompt, after=after, files=files))

    return run
