from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.integration.server.page.helpers import HOLDERS, TOOLS, token_of, write_tokens
from tests.support.browser import chromium, sign_in, watched_context
from tests.support.providers import ProviderServer
from tests.support.server import Server
from toolcell import Agent, ScriptedModel


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session, since Playwright keeps an event loop running in this thread."""
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_context(browser) as context:
        yield context.new_page()


@pytest.fixture(scope="module")
def office_env():
    return {}


@pytest.fixture(scope="module")
def running_office(start_module_stack, tmp_path_factory, office_env):
    """A stack and a server of the module's own, which its tests may stop."""
    config = tmp_path_factory.mktemp("office") / "toolcell.toml"
    write_tokens(config, HOLDERS)
    with ProviderServer() as provider:
        env = provider.env | office_env | {"TOOLCELL_CONFIG": str(config)}
        stack = start_module_stack(env, redis_options=("--appendfsync", "everysec"))
        with Server(stack, {}) as server:
            client = stack.client()
            yield SimpleNamespace(
                stack=stack,
                url=server.url,
                client=client,
                provider=provider,
                config=config,
                tools=client.load(TOOLS),
            )


@pytest.fixture
def office(running_office):
    yield running_office
    for status in ("queued", "running", "waiting"):
        for job in running_office.client.jobs(status=status):
            job.cancel()


@pytest.fixture
def submit(office):
    def submit(*steps, prompt="Go.", tools=(), key=None, **options):
        agent = Agent(ScriptedModel(*steps), tools=[office.tools, *tools], **options)
        return office.client.submit(agent, prompt, key=key)

    return submit


@pytest.fixture
def visit(page, office):
    def visit(place, tab=page, name="ada"):
        path = place if isinstance(place, str) else f"jobs/{place.id}"
        sign_in(tab, f"{office.url}/#/{path}", token_of(name))
        return tab

    return visit
