"""What the page says while Redis or the workers are away."""

import re

import pytest
from playwright.sync_api import expect

from tests.integration.server.page.helpers import press, states


@pytest.mark.slow
def test_a_notice_lasts_while_redis_is_away_and_the_page_then_recovers(page, visit, submit, office):
    job = submit(("pay", {}), "Done.")
    visit("")
    expect(states(page)).to_have_text("needs approval")
    office.stack.redis.kill()
    try:
        opened_meanwhile = visit(job, page.context.new_page())
        for tab in (page, opened_meanwhile):
            expect(tab.locator("#outage")).to_contain_text("Redis")
    finally:
        office.stack.redis.start()
    press(opened_meanwhile, "Approve")
    expect(states(page)).to_have_text("done")
    for tab in (page, opened_meanwhile):
        expect(tab.locator("#outage")).to_be_hidden()


@pytest.mark.slow
def test_the_page_says_why_work_waits_when_no_worker_takes_it(page, visit, submit, office):
    [worker] = office.stack.workers
    worker.terminate()
    worker.wait()
    try:
        job = submit(("add", {"a": 1, "b": 2}), "Done.", prompt="Add them.")
        visit("")
        expect(page.locator(".callout")).to_contain_text(
            "No worker is taking work. Waiting: 1 in the queue 'plain'."
        )
        office.stack.start_role("worker", "--queues", "network")
        expect(page.locator(".callout")).to_contain_text("toolcell worker --queues plain")
        page.get_by_role("link", name="Jobs").click()
        row = page.get_by_role("link", name="Add them.")
        expect(row).to_contain_text(re.compile("stalled.*no worker serves the queue 'plain'"))
        row.click()
        expect(states(page)).to_have_text("stalled")
        assert (
            "execute_tool add (stalled)" in office.stack.cli("trace", job.id, env={"COLUMNS": "120"}).stdout
        )
    finally:
        office.stack.start_role("worker")
    expect(states(page)).to_have_text("done")
