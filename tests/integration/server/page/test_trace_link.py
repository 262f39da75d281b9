"""The link from a job to its trace."""

import pytest
from playwright.sync_api import expect

from tests.support.jaeger import running_jaeger


@pytest.fixture(scope="module")
def office_env():
    with running_jaeger() as jaeger:
        yield jaeger.env


@pytest.mark.slow
def test_the_trace_of_an_unfinished_job_opens_in_jaeger(page, visit, submit):
    visit(submit(("pay", {}), "Done."))
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open trace").click()
    expect(opened.value.get_by_text("chat script").first).to_be_visible()
