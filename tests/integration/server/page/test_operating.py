"""The page as an operator meets it, on a stack that these tests may stop."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.browser import sign_in, watched_context
from tests.support.jaeger import running_jaeger
from tests.support.providers import ProviderServer, Say, http_error
from tests.support.server import Server
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, caller_tool, code_tools

MODEL = "anthropic:claude-sonnet-4-6"
HOLDERS = {"ada": "submit approve", "bob": "approve", "leaver": "read"}
TOOLS = Path(__file__).with_name("office.py")


def token_of(name):
    return f"token-of-{name}-for-tests"


def write_tokens(path, names):
    tables = (
        f"[named_tokens.{name}]\ntoken = '{token_of(name)}'\nscopes = {HOLDERS[name].split()}\n"
        for name in names
    )
    path.write_text("".join(tables))


@pytest.fixture(scope="module")
def office(start_module_stack, tmp_path_factory):
    config = tmp_path_factory.mktemp("office") / "toolcell.toml"
    write_tokens(config, HOLDERS)
    with ProviderServer() as provider, running_jaeger() as jaeger:
        env = provider.env | jaeger.env | {"TOOLCELL_CONFIG": str(config)}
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
def submit(office):
    def submit(*steps, prompt="Go.", tools=(), key=None, **options):
        agent = Agent(ScriptedModel(*steps), tools=[office.tools, *tools], **options)
        return office.client.submit(agent, prompt, key=key)

    return submit


@pytest.fixture(autouse=True)
def leave_no_job_unfinished(office):
    yield
    for status in ("queued", "running", "waiting"):
        for job in office.client.jobs(status=status):
            job.cancel()


@pytest.fixture
def visit(page, office):
    def visit(place, tab=page, name="ada"):
        path = place if isinstance(place, str) else f"jobs/{place.id}"
        sign_in(tab, f"{office.url}/#/{path}", token_of(name))
        return tab

    return visit


def states(page):
    return page.locator(".call > summary .pill")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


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
def test_a_sub_agents_call_is_followed_from_its_approval_to_its_answer(page, visit, submit):
    asker = Agent(ScriptedModel([("ask", {})] * 2), tools=[caller_tool(name="ask")], approval={"ask": "ask"})
    job = submit(("asker", {"prompt": "Ask."}), tools=[asker.as_tool(name="asker")])
    visit(job)
    first, second = (page.locator(".nested .call").nth(number) for number in range(2))
    with page.expect_response(re.compile(r"/timeline/")):
        press(first, "Approve")
    press(second, "Deny")
    press(first, "Send answer")
    expect(first.locator(".pill")).to_have_text("done")


@pytest.mark.slow
def test_the_terminal_shows_a_sub_agents_calls(submit, office):
    script = ScriptedModel(("add", {"a": 1, "b": 2}), ("pay", {}), "Paid.")
    clerk = Agent(script, tools=[office.tools]).as_tool(name="clerk")
    head = Agent(ScriptedModel(("clerk", {"prompt": "Pay."}), "Seen."), tools=[clerk]).as_tool(name="head")
    job = submit(("head", {"prompt": "Go."}), "Done.", tools=[head])
    [request] = eventually(lambda: job.pending)
    drawn = office.stack.cli("trace", job.id, env={"COLUMNS": "160"}).stdout
    assert "invoke_agent clerk" in drawn and "execute_tool pay (needs approval)" in drawn
    job.approve(request.call_id, by="ada")
    told = office.stack.cli("watch", job.id).stderr
    assert re.findall(r"^ *[<>] \w+|approved by ada", told, re.MULTILINE) == [
        *["> head", "    > clerk", "        > add", "        < add", "        > pay"],
        *["approved by ada", "        < pay", "    < clerk", "< head"],
    ]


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


def test_failures_show_their_code_details_prints_and_whether_they_may_have_run(page, visit, submit):
    visit(submit([("wire", {}), ("flaky", {})], "Done.", approval={"wire": "allow"}))
    expect(states(page)).to_have_text(["timed out, may have run", "failed"])
    flaky = page.locator(".call").last
    expect(flaky.locator(".prints pre")).to_have_text(["words of attempt 1", "words of attempt 2"])
    expect(flaky.locator(".error pre")).to_have_text(["busy: The bank is busy.", '{"branch": 7}'] * 2)
    expect(page.locator(".row.of-call").last.locator("i.backoff")).to_have_count(1)


@pytest.mark.slow
def test_every_waiting_call_stays_usable_however_many_more_arrive(page, visit, submit):
    oldest = submit(("pay", {"note": "oldest"}), "Done.")
    visit("")
    card = page.locator(".call", has_text="oldest")
    card.get_by_label("Reason").fill("Too late.")
    for _ in range(52):
        submit(("pay", {}), "Done.")
    expect(page.get_by_text("53 jobs wait.")).to_be_visible()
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
def test_the_trace_of_an_unfinished_job_opens_in_jaeger(page, visit, submit):
    visit(submit(("pay", {}), "Done."))
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open trace").click()
    expect(opened.value.get_by_text("chat script").first).to_be_visible()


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
def test_calls_from_code_sub_agents_and_a_callers_tool_are_shown_and_answered(page, visit, submit, office):
    clerk = Agent(ScriptedModel(("pay", {"note": "by the clerk"}), "Clerk: {{result}}"), tools=[office.tools])
    ask = caller_tool(name="ask", description="Ask.", json_schema={"type": "object"})
    tools = [code_tools(calls=[office.tools]), clerk.as_tool(name="clerk", description="Pays."), ask]
    cell = ("run_python", {"code": "add(1, 2)\npay('by code')"})
    job = submit(cell, ("clerk", {"prompt": "Pay up."}), ("ask", {}), "{{result}}", tools=tools)
    visit(job)
    nested = page.locator(".nested .call")
    expect(nested.locator(".pill")).to_have_text(["done", "needs approval"])
    expect(nested.last).to_contain_text("it is denied")
    press(page, "Approve")
    expect(nested.locator("summary strong")).to_have_text(["add", "pay", "clerk/pay"])

    page.get_by_role("link", name="Overview").click()
    press(page.locator(".call", has_text="by the clerk"), "Approve")
    page.get_by_label("Answer").fill(f"[{2**63 - 1}")
    page.get_by_label("JSON").check()
    press(page, "Send answer")
    expect(page.locator("#problem")).to_contain_text("The answer is not JSON.")
    page.get_by_label("Answer").fill(f"[{2**63 - 1}]")
    press(page, "Send answer")
    expect(page.locator(".verdict")).to_have_text(["Approved by ada.", "Answered."])
    assert job.result(60).text == f"[{2**63 - 1}]"

    page.locator(".inbox .title").first.click()
    page.get_by_role("link", name="Open the sub-agent's job").first.click()
    expect(page.locator("main h1")).to_have_text("Pay up.")
    expect(page.get_by_role("link", name="sub-agent of another job")).to_be_visible()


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
