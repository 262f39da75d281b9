"""The calls that sub-agents and code make, on the page and in the terminal."""

import re

import pytest
from playwright.sync_api import expect

from tests.integration.server.page.helpers import press
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, caller_tool, code_tools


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
