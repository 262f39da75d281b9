"""Deciding on calls that wait for a person, and who may."""

import re

import pytest
from playwright.sync_api import expect

from tests.integration.server.page.helpers import HOLDERS, press, states, token_of, write_tokens
from tests.support.browser import sign_in
from tests.support.stack import eventually


@pytest.mark.slow
def test_each_call_of_a_batch_shows_its_own_state(page, visit, submit):
    visit(submit([("pay", {"note": "one"}), ("pay", {"seconds": 50}), ("pay", {"note": "three"})], "Done."))
    expect(states(page)).to_have_text(["needs approval"] * 3)
    calls = page.locator(".call")
    press(calls.nth(0), "Deny")
    press(calls.nth(2), "Approve")
    expect(states(page)).to_have_text(["denied", "needs approval", "held"])
    denied_time = page.locator(".row.of-call").first.inner_text()

    press(calls.nth(1), "Approve")
    expect(states(page)).to_have_text(["denied", "running", "held"])
    assert page.locator(".row.of-call").first.inner_text() == denied_time
    expect(calls.nth(1)).to_contain_text("paying")

    press(page, "Cancel job")
    expect(states(page)).to_have_text(["denied", "cancelled, may have run", "cancelled, never started"])
    expect(calls.nth(1)).to_contain_text("It may have run.")
    expect(calls.nth(2)).not_to_contain_text("may have run")


def test_a_double_click_approves_one_call(page, visit, submit):
    job = submit(
        *[("add", {"a": 1, "b": 2})] * 8, ("pay", {"note": "first"}), ("pay", {"note": "second"}), "Done."
    )
    visit(job)
    approve = page.get_by_role("button", name="Approve")
    approve.dblclick(delay=100)
    second = page.locator(".call", has_text="second").get_by_role("button", name="Approve")
    second.wait_for()
    # The second half of a double click, and a single click that was already on its way.
    expect(second).to_be_enabled()
    second.dispatch_event("click", {"detail": 2})
    page.reload()
    page.evaluate(
        """new Promise(resolve => new MutationObserver((_, observer) => {
            const button = document.querySelector(".request .primary");
            if (button) setTimeout(() => resolve(button.click())), observer.disconnect();
        }).observe(document.body, {childList: true, subtree: true}))"""
    )
    expect(second).to_be_enabled()
    assert [request.arguments for request in job.pending] == [{"note": "second"}]
    assert sum(event.type == "decision" for event in job.history()) == 1


@pytest.mark.slow
def test_a_decision_that_came_second_is_told_so(page, visit, submit):
    job = submit([("pay", {}), ("pay", {}), ("pay", {})], "Done.")
    late = visit(job, page.context.new_page(), "bob")
    deny = late.get_by_role("button", name="Deny").first
    expect(deny).to_be_enabled()
    late.route(re.compile(r"/timeline\?"), lambda route: None)  # So that it has not yet heard.
    visit(job)
    press(page.locator(".call").nth(0), "Approve")
    press(page.locator(".call").nth(1), "Deny")
    expect(page.locator(".verdict")).to_have_count(2)

    deny.click()
    expect(late.locator(".verdict")).to_have_text("Already approved by ada. Your denial did not count.")
    press(page, "Cancel job")
    verdicts = page.locator(".verdict strong")
    expect(verdicts).to_have_text(["Approved by ada.", "Denied by ada.", "Cancelled before anyone decided."])
    assert len(set(verdicts.evaluate_all("all => all.map(each => getComputedStyle(each).color)"))) == 3


@pytest.mark.slow
def test_a_late_answer_does_not_reopen_a_call_that_has_ended(page, visit, submit):
    job, late = submit([("pay", {}), ("pay", {})], "Done."), []
    page.route(re.compile(r"/timeline/"), lambda route: late.append((route, route.fetch())))
    visit(job)
    press(page.locator(".call").first, "Approve")
    expect(states(page)).to_have_text(["held", "needs approval"])
    while not late:
        page.wait_for_timeout(20)
    job.cancel()
    expect(page.locator(".facts .pill")).to_have_text("cancelled")
    [(route, held)] = late
    assert held.json()["is_open"]
    route.fulfill(response=held)
    with page.expect_response(re.compile(r"/timeline\?")):
        pass
    assert states(page).all_inner_texts() == ["cancelled, never started"] * 2


def test_a_card_is_not_kept_for_another_job_with_the_same_key(page, visit, submit):
    job, held = submit(("pay", {"note": "little"}), key="again"), []
    visit("")
    card = page.locator(".call", has=page.get_by_role("button", name="Approve"))
    expect(card).to_contain_text("little")
    page.route("**/v1/inbox", lambda route: held.append(route))  # As in a tab that is hidden.
    while not held:
        page.wait_for_timeout(20)
    job.cancel()
    job.delete()
    other = submit(("pay", {"note": "much"}), key="again")
    assert eventually(lambda: other.pending) and other.id == job.id
    held[0].continue_()
    page.unroute("**/v1/inbox")
    expect(card).to_contain_text("much")


@pytest.mark.slow
def test_a_request_has_its_arguments_however_much_has_ended_since(page, visit, submit):
    job = submit([("pay", {"note": "first"}), *[("pay", {"note": "x " * 110_000})] * 6])
    for request in eventually(lambda: job.pending)[1:]:
        job.deny(request.call_id)
    visit(job)
    expect(page.locator(".call", has=page.locator(".asking"))).to_contain_text("first")


def test_arguments_read_as_what_will_run(page, visit, submit):
    notes = ["pay 100\u200f200", "\u061c-12", "ad\u2060min", "ad\u00admin\u00a0", "\u05d0 100 200"]
    visit(submit([("pay", {"note": note}) for note in notes]))
    shown = page.locator(".argument pre")
    expect(shown).to_have_text(
        ["pay 100U+200F200", "U+061C-12", "adU+2060min", "adU+00ADminU+00A0", notes[4]]
    )
    left_edges = shown.last.evaluate(
        """box => ["100", "200"].map(number => {
            const [range, text] = [new Range(), box.lastChild];
            range.setStart(text, text.data.indexOf(number));
            range.setEnd(text, text.data.indexOf(number) + 3);
            return range.getBoundingClientRect().left;
        })"""
    )
    assert left_edges == sorted(left_edges)


@pytest.mark.slow
def test_every_waiting_call_stays_usable_however_many_more_arrive(page, visit, submit):
    oldest = submit(("pay", {"note": "oldest"}), "Done.")
    visit("")
    card = page.locator(".call", has_text="oldest")
    card.get_by_label("Reason").fill("Too late.")
    for _ in range(52):
        submit(("pay", {}), "Done.")
    expect(page.get_by_text("Waiting: 53 jobs.")).to_be_visible()
    press(card, "Deny")
    expect(card.locator(".verdict")).to_have_text("Denied by ada. Too late.")
    assert oldest.result(60).ok


@pytest.mark.slow
def test_buttons_work_with_many_unfinished_jobs_open_in_tabs(page, visit, submit):
    jobs = [submit(("pay", {}), "Done.") for _ in range(7)]
    tabs = [visit(job, page.context.new_page()) for job in jobs]
    for tab in tabs:
        expect(states(tab)).to_have_text("needs approval")
    press(tabs[-1], "Cancel job")
    tabs[0].close()  # It had the stream.
    press(tabs[1], "Approve")
    expect(tabs[-1].locator(".facts .pill")).to_have_text("cancelled")
    expect(tabs[1].locator(".facts .pill")).to_have_text("succeeded")


def test_a_token_that_cannot_work_gets_a_sentence(page, visit, submit, office):
    job = submit(("pay", {}))
    sign_in(page, f"{office.url}/#/jobs/{job.id}", f"\u201c{token_of('leaver')}\u201d")
    expect(page.locator("#refusal")).to_contain_text("such as a curly quote")
    visit(job, name="leaver")
    expect(page.get_by_text("Your token may not approve or deny.")).to_be_visible()
    expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)
    write_tokens(office.config, HOLDERS.keys() - {"leaver"})
    expect(page.locator("#refusal")).to_have_text(
        "Your token is no longer accepted. It may have been revoked."
    )


def test_the_badge_counts_the_calls_that_wait(page, visit, submit):
    visit(submit([("pay", {"note": "one"}), ("pay", {"note": "two"})], "Done."))
    expect(page.locator("#waiting")).to_have_text("2")

    for _ in range(10):
        submit(("pay", {}), "Done.")
    expect(page).to_have_title("(11+) toolcell")
