"""How a job's steps, prints, failures and files are shown."""

import re

import pytest
from playwright.sync_api import expect

from tests.integration.server.page.helpers import MODEL, press, states
from tests.support.browser import watched_context
from tests.support.providers import Say, http_error
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, code_tools


@pytest.mark.slow
def test_failures_show_their_code_details_prints_and_whether_they_may_have_run(page, visit, submit):
    visit(submit([("wire", {}), ("flaky", {})], "Done.", approval={"wire": "allow"}))
    expect(states(page)).to_have_text(["timed out, may have run", "failed"])
    flaky = page.locator(".call").last
    expect(flaky.locator(".prints pre")).to_have_text(["words of attempt 1", "words of attempt 2"])
    expect(flaky.locator(".error pre")).to_have_text(["busy: The bank is busy.", '{"branch": 7}'] * 2)
    expect(page.locator(".row.of-call").last.locator("i.backoff")).to_have_count(1)


@pytest.mark.slow
def test_a_rate_limit_is_drawn_as_a_failed_request_a_backoff_and_a_reply(page, visit, office):
    office.provider.expect(http_error(429, "Slow down.", {"retry-after": "2"}), Say("At last."))
    job = office.client.submit(Agent(MODEL), "Go.")
    visit(job)
    expect(page.locator(".step .text")).to_contain_text("At last.")
    expect(page.locator(".facts .pill")).to_have_text("succeeded")
    expect(page.locator(".step .error")).to_contain_text("Slow down")
    bars = page.locator(".track i").evaluate_all(
        """bars => bars.map(bar => [
            bar.className, ...["--from", "--to"].map(end => Number(bar.style.getPropertyValue(end)))
        ])"""
    )
    assert [kind for kind, *_ in bars if kind != "queued"] == ["failed", "backoff", "model"]
    assert [end for *_, end in bars[:-1]] == [start for _, start, _ in bars[1:]]
    assert next(end - start for kind, start, end in bars if kind == "backoff") >= 1900
    expect(page.locator("main .facts")).to_contain_text("$")


@pytest.mark.slow
def test_files_are_shown_in_place_and_none_runs(browser, visit, submit):
    with watched_context(browser, bypass_csp=True) as context:
        page = visit(submit(("write_files", {"count": 600}), "Done."), context.new_page())
        expect(page.get_by_alt_text("chart.png")).to_have_js_property("naturalWidth", 1)
        expect(page.get_by_alt_text("drawing.svg")).to_have_js_property("naturalWidth", 7)
        assert page.get_by_alt_text("drawing.svg").get_attribute("src").startswith("data:")
        files = page.locator(".files details")
        for _ in range(2):
            press(page, "Show more of the 604 files")
        expect(files).to_have_count(604)
        for name, text in {
            "index.html": "<script>top.",
            "model.bin": "not UTF-8 text",
            "599": "café\nnumber 599",
        }.items():
            page.get_by_label("Filter files").fill(name)
            files.locator("summary").click()
            expect(files.locator(".preview")).to_contain_text(text)
        assert "ran" not in page.title()


@pytest.mark.slow
def test_a_failed_job_has_its_cause_at_the_top_and_a_script_reads_as_code(page, visit, submit):
    code = "".join(f'name_{number} = "a \\\\ b"\n' for number in range(3000)) + "1 / 0\n"
    visit(submit(("run_python", {"code": code}), tools=[code_tools()], max_steps=1))
    cause = page.get_by_text("There was no answer by step 1.")
    expect(cause).to_be_in_viewport()
    expect(states(page)).to_have_text("exit code 1")
    expect(page.get_by_text("ZeroDivisionError")).to_have_count(1)
    assert page.locator(".call").bounding_box()["height"] < 900
    page.get_by_role("button", name="characters left out").click()
    expect(page.locator(".argument pre")).to_have_js_property("textContent", code)


def test_live_prints_are_followed(page, visit, submit):
    visit(submit(("chatter", {"lines": 3000})))
    box = page.locator(".prints pre")
    expect(box).to_contain_text("line 3000")
    assert box.evaluate("box => box.scrollTop > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 2")
    expect(states(page)).to_have_text("running")


@pytest.mark.slow
def test_a_long_job_is_drawn_from_its_end_and_only_news_is_sent(page, visit, submit):
    job = submit(*[[("missing", {})] * 250] * 5, ("pay", {}), "Done.")
    eventually(lambda: job.pending)
    visit(job)
    press(page, "Go to it")
    expect(page.get_by_role("button", name="Approve")).to_be_in_viewport()
    drawn = page.locator(".call").count()
    assert drawn <= 200
    with page.expect_response(re.compile(r"/timeline\?")) as answer:
        pass
    assert [entry["parts"] for entry in answer.value.json()["entries"]] == [None]
    page.get_by_role("button", name="Show earlier").click()
    assert page.locator(".call").count() > drawn


def test_a_jobs_metadata_is_shown_exactly_and_as_text(page, visit, office):
    metadata = {"row": 2**63 + 1, "note": "<b>é</b>"}
    visit(office.client.submit(Agent(ScriptedModel("Done.")), "Go.", metadata=metadata))

    expect(page.locator(".metadata")).to_have_text('{ "row": 9223372036854775809, "note": "<b>é</b>" }')
