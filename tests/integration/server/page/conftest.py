import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, watched_context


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
