import functools
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from playwright.sync_api import expect

from tests.support.browser import sign_in
from tests.support.cells import SHOW_PICTURE
from tests.support.components import free_port
from tests.support.server import TOKENS, Server

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
HOSTILE = MARKUP + "\x1b]0;t\x07\x1b[2J\u202e[b]x"
SPELT_OUT = MARKUP + r"\x1b]0;t\x07\x1b[2J\u{202e}[b]x"


def test_a_person_signs_in_watches_a_job_approves_a_call_and_sees_the_answer(page, server, bakery):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    order = 2**63 - 1
    job = bakery.submit(("refund", {"order": order}), "All done: {{result}}.", prompt="Refund my order.")

    sign_in(page, server.url, "not-a-token-of-anyone")
    expect(page.get_by_text("That token is not known here.")).to_be_visible()
    sign_in(page, server.url, TOKENS["bakery"])
    expect(page.get_by_role("cell", name="orchestrator")).to_be_visible()
    expect(page.get_by_role("cell", name="plain", exact=True)).to_be_visible()
    page.locator("nav").get_by_role("link", name="Jobs").click()
    listed = page.locator("a.item", has_text="Refund my order.")
    expect(listed).to_contain_text("waiting")
    listed.click()

    main = page.locator("main")
    expect(main.locator("h1")).to_have_text("Refund my order.")
    expect(main.locator(".argument pre")).to_have_text(str(order))
    expect(main.locator(".request li")).to_have_text(["destructive", "scope: payments"])
    main.get_by_role("button", name="Approve").click()

    expect(main.locator(".step .text pre")).to_have_text(f"All done: refunded {order}.")
    expect(main.locator(".prints")).to_contain_text("refunding")
    expect(main.locator(".facts .pill")).to_have_text("succeeded")
    expect(main.locator(".timeline .name")).to_have_text(["model", "refund", "model"])
    expect(main.get_by_role("button", name="Approve")).to_have_count(0)
    expect(main).to_contain_text(
        bakery.send("GET", f"/jobs/{job}")["trace_absent"]["detail"].replace("`", "")
    )
    expect(main.get_by_role("link", name="Open trace")).to_have_count(0)
    assert all(url.startswith(server.url) and TOKENS["bakery"] not in url for url in requested)


@pytest.mark.slow
def test_a_call_is_denied_from_the_list_of_approvals_and_a_job_is_cancelled(page, server, bakery):
    job = bakery.submit(("refund", {"order": 4141}), ("refund", {"order": 4242}), prompt="Refund two.")
    sign_in(page, server.url, TOKENS["bakery"])
    card = page.locator(".call", has=page.get_by_text("4141", exact=True))
    card.get_by_label("Reason").fill("Already refunded.")
    expect(card.get_by_role("button", name="Deny")).to_be_enabled()
    card.get_by_label("Reason").press("Enter")

    page.locator("article", has=page.get_by_text("4242", exact=True)).get_by_role("link").click()
    expect(page.locator(".verdict")).to_contain_text("Already refunded.")
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator(".facts .pill")).to_have_text("cancelled")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    assert bakery.send("GET", f"/jobs/{job}")["status"] == "cancelled"


@pytest.mark.slow
def test_the_page_shows_a_cells_picture_and_what_its_session_lost(page, server, bakery):
    cells = [SHOW_PICTURE + "\ntotal = (n for n in [1])", "import os; os._exit(1)", "1"]
    job = bakery.submit(*[("run_python", {"code": code}) for code in cells], "Done.", code_tools={})
    sign_in(page, f"{server.url}/#/jobs/{job}", TOKENS["bakery"])
    expect(page.locator(".step .text pre")).to_have_text("Done.")
    expect(page.locator(".call img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".part:has(dt:text-is('lost')) dd")).to_contain_text("total")


@pytest.fixture(scope="module")
def hostile_job(bakery):
    job = bakery.submit(("spread", {"text": HOSTILE}), (HOSTILE, {}), "{{results[0]}}", prompt=HOSTILE)
    assert bakery.wait_for(job, "result")["result"]["text"] == HOSTILE
    return job


def test_html_and_escapes_are_inert_in_the_page(browser, server, hostile_job):
    # With the content security policy off, so that the page's own care is what is tested.
    with browser.new_context(bypass_csp=True) as context:
        page = context.new_page()
        sign_in(page, f"{server.url}/#/jobs/{hostile_job}", TOKENS["bakery"])
        for place in ("main h1", ".prompt", ".error pre", ".step .text"):
            expect(page.locator(place).filter(has_text=SPELT_OUT).first).to_be_visible()
        for place in (".prints", ".argument", ".call strong"):
            expect(page.locator(place).filter(has_text=MARKUP).first).to_be_visible()
        page.locator(".files summary").click()
        expect(page.locator(".preview")).to_have_text(SPELT_OUT)
        with page.expect_download() as saving:
            page.get_by_role("button", name="Download").click()

        assert saving.value.path().read_text() == HOSTILE
        assert page.locator("main img, main script").count() == 0
        assert not {"\x1b", "\x07", "\u202e"} & set(page.locator("body").text_content())
        assert page.title().endswith("toolcell")
        assert context.pages == [page]


@pytest.mark.parametrize("command", ["watch", "trace"])
def test_html_and_escapes_are_inert_in_the_terminal(stack, hostile_job, command):
    ran = stack.cli(command, hostile_job, env={"TOOLCELL_TENANT": "bakery", "COLUMNS": "400"})
    shown = ran.stdout + ran.stderr
    assert "</script>\\x1b]0;t\\x07\\x1b[2J\\u202e[b]x" in shown
    assert not {"\x1b", "\x07", "\u202e"} & set(shown)


def test_the_policy_would_stop_markup_that_slipped_through(page, server):
    page.goto(server.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_another_site_cannot_press_the_buttons(page, server, bakery, tmp_path):
    job = bakery.submit(("refund", {"order": 9}), "Done.")
    (request,) = bakery.wait_for(job, "pending")["pending"]
    sign_in(page, f"{server.url}/#/jobs/{job}", TOKENS["bakery"])
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
    approve = f"{server.url}/v1/jobs/{job}/calls/{request['call_id']}/approve"
    (tmp_path / "index.html").write_text(
        f'<iframe src="{server.url}/#/jobs/{job}"></iframe><form method="post" action="{approve}"><button>'
    )

    with HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as site:
        threading.Thread(target=site.handle_request, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
    assert not page.frames[1].url.startswith(server.url)
    with page.expect_response(approve) as answer:
        page.get_by_role("button").click()

    assert answer.value.status == 401
    assert bakery.send("GET", f"/jobs/{job}")["pending"] == [request]


@pytest.mark.slow
def test_the_page_resumes_when_the_server_is_back(page, stack, bakery):
    job, port = bakery.submit(("refund", {"order": 5}), "Done."), free_port()
    with Server(stack, port=port) as server:
        sign_in(page, f"{server.url}/#/jobs/{job}", TOKENS["bakery"])
        expect(page.get_by_role("button", name="Approve")).to_be_visible()
    expect(page.get_by_text("The server does not answer.")).to_be_visible()
    bakery.send("POST", f"/jobs/{job}/calls/{job}.1.0/approve")
    with Server(stack, port=port):
        expect(page.locator(".step .text pre")).to_have_text("Done.")
    expect(page.locator(".call")).to_have_count(1)
