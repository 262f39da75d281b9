"""The system's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.components import missing

# It can reach the servers that the test has started, and nothing else.
_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]


@contextmanager
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None) or missing("Chromium is not on the path.")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        yield browser


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("API token").fill(token)
    page.get_by_role("button", name="Sign in").click()


@contextmanager
def watched_context(browser, **options):
    """A browser's context whose pages must throw no error."""
    faults = []
    with browser.new_context(**options) as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        yield context
    assert not faults
