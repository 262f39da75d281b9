"""Submitting, finding, retrying and deleting jobs, groups and sessions."""

import re

import pytest
from playwright.sync_api import expect

from tests.integration.server.page.helpers import MODEL, TOOLS, press
from tests.support.browser import watched_context
from tests.support.providers import Say, http_error
from toolcell import Agent, ScriptedModel


@pytest.mark.slow
def test_a_job_is_retried_read_whole_and_deleted(page, visit, office):
    office.provider.expect(http_error(400, "Not today."), Say(text := "Today. " * 4000))
    job = office.client.submit(Agent(MODEL), "Go.")
    visit(job)
    press(page, "Retry")
    expect(page.locator(".facts .pill")).to_have_text("succeeded")
    page.get_by_role("button", name="characters left out").click()
    expect(page.locator(".step .text pre")).to_have_text(text)
    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Delete job")
    assert job.status == "succeeded"
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete job")
    expect(page.locator("main h1")).to_have_text("Jobs")
    assert job.id not in [each.id for each in office.client.jobs()]


@pytest.mark.slow
def test_a_groups_failures_are_found_among_a_thousand_jobs(page, visit, office):
    name, agents = "nightly/é & co", [Agent(ScriptedModel("Fine.")), Agent(ScriptedModel(" "))]
    jobs = [office.client.submit(agents[n % 21 == 0], f"Invoice {n:04}", group=name) for n in range(1000)]
    office.client.submit(agents[1], "Not of the group").result()
    visit("groups")
    expect(page.get_by_text("1,000 of 1,000 jobs finished")).to_be_visible()
    page.get_by_role("link", name="48 failed").click()
    page.reload()
    rows = page.locator("a.item")
    expect(rows.locator(".title")).to_have_text([f"Invoice {n:04}" for n in range(987, -1, -21)])
    expect(rows.first).to_contain_text("The model's reply was empty.")

    page.get_by_role("link", name="all 1,000").click()
    expect(rows.first).to_contain_text("Invoice 0999")
    page.get_by_role("link", name="Older").click()
    expect(rows.first).to_contain_text("Invoice 0949")
    expect(rows.first).to_be_in_viewport()

    page.keyboard.press("/")
    page.keyboard.type("0007 INVOICE\n")
    expect(rows).to_have_count(1)
    expect(page.get_by_text("Searched 1,000 jobs, to the oldest.")).to_be_visible()
    rows.click()
    expect(page.locator(".facts code")).to_have_text(jobs[7].id)


@pytest.mark.slow
def test_a_job_is_submitted_and_approved_from_the_keyboard_on_a_phone(browser, visit, office):
    office.provider.expect(Say(calls=[("pay", {"note": "x" * 300})]), Say("Paid."), Say("Again."))

    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return
        raise AssertionError(f"Tab never reaches {name}.")

    def fits():
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    with watched_context(browser, viewport={"width": 360, "height": 740}, color_scheme="dark") as context:
        page = visit("new", context.new_page())
        expect(page.get_by_label("Prompt")).to_be_focused()
        page.keyboard.type("Pay the café.")
        page.keyboard.press("Control+Enter")
        expect(page.locator("form .error")).to_contain_text("Name a model")
        page.get_by_label("Model", exact=True).fill(MODEL)
        page.get_by_label("Files", exact=True).set_input_files(
            {"name": "é b.csv", "mimeType": "text/csv", "buffer": b"a"}
        )
        tab_to("Tools, instructions and limits")
        page.keyboard.press("Enter")
        page.get_by_label(re.compile("^Tool files")).set_input_files(TOOLS)
        assert fits()
        tab_to("Submit job")
        page.keyboard.press("Enter")

        expect(page.get_by_role("button", name="Approve")).to_be_enabled()
        assert fits()
        tab_to("Approve")
        page.keyboard.press("Enter")
        expect(page.locator(".files")).to_contain_text("é b.csv")
        page.get_by_role("link", name="Continue").click()
        expect(page.get_by_label("Model", exact=True)).to_have_value(MODEL)
        page.keyboard.type("Once more.")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".step .text")).to_contain_text("Again.")
        assert "Paid." in office.provider.requests[-1].text
        for name, loaded in {"Overview": "table", "Jobs": ".item", "Groups": ".list > *"}.items():
            page.locator("nav").get_by_role("link", name=name).click()
            page.locator(loaded).first.wait_for()
            assert fits()


@pytest.mark.slow
def test_a_groups_failures_are_retried_and_the_group_is_given_a_budget_and_deleted(page, visit, office):
    office.provider.expect(http_error(400, "Not today."), Say("Today."))
    job = office.client.submit(Agent(MODEL), "Go.", group="second try")
    job.result()
    page.on("dialog", lambda dialog: dialog.accept("2.5"))
    visit("jobs?group=second+try")
    press(page, "Set budget")
    expect(page.get_by_text("budget $2.50")).to_be_visible()
    press(page, "Retry failures")
    page.locator("a.item", has_text="succeeded").click()
    expect(page.locator(".retry")).to_contain_text("Not today")
    expect(page.locator(".step .text")).to_contain_text("Today.")
    page.get_by_role("link", name="group second try").click()
    page.get_by_text("1 of 1 job finished").wait_for()
    press(page, "Delete group")
    expect(page.locator("main h1")).to_have_text("Groups")
    assert not office.client.jobs(group="second try")


@pytest.mark.slow
def test_a_session_is_listed_with_its_files_and_closed(page, visit, office):
    session = office.client.session(files={"plan.txt": "Step one."})
    session.run_python("1")
    visit("sessions")
    page.get_by_role("link", name=session.id).click()
    page.get_by_text("plan.txt").click()
    expect(page.locator(".preview")).to_have_text("Step one.")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Close session")
    expect(page.get_by_text("No session is open.")).to_be_visible()
