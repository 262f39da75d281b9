"""An agent as another's tool."""

import json

import pytest
from pydantic import BaseModel

from tests.support.providers import Say
from tests.support.stack import eventually
from toolcell import Agent, KeyClashError, ScriptedModel, ToolContext, UsageError, caller_tool, code_tools
from toolcell.loop.checks import MAX_AGENT_DEPTH
from toolcell_runtime.ledger.script import key

GEMINI = "google:gemini-3.8-flash"
ASK = caller_tool(name="ask")


def using(name, arguments, tools, **options):
    return Agent(ScriptedModel((name, arguments), "{{result}}"), tools=tools, **options)


def above(agent, name="helper", tools=(), **options):
    return using(name, {"prompt": "{{prompt}}"}, [agent.as_tool(name=name), *tools], **options)


def children_of(client, job):
    return [client.job(event.job_id) for event in job.history() if event.type == "agent_started"]


def test_a_sub_agent_has_its_own_history_and_shares_its_parents_files_usage_and_trace(client, tools):
    writer = using("append", {"line": "{{prompt}}"}, [tools])
    batch = [("append", {"line": "first"}), ("writer", {"prompt": "second"}), ("read_log", {})]
    lead = Agent(ScriptedModel(batch, "{{result}}"), tools=[writer.as_tool(name="writer"), tools])
    job = client.submit(lead, "A secret.")
    result = job.result(timeout=60)
    [child] = children_of(client, job)

    assert (result.text, result.usage.requests, child.result().usage.requests) == ("first\nsecond\n", 4, 2)
    assert "secret" not in json.dumps(child.result().messages)
    assert (child.summary.parent_id, child.files.list()) == (job.id, ["log.txt"])
    spans = {span.name: span for span in job.spans()}
    assert spans["invoke_agent writer"].parent_id == spans["execute_tool writer"].id
    with pytest.raises(UsageError, match=f"Continue {job.id} instead"):
        client.submit(lead, "More.", after=child)


def test_its_structured_output_or_its_failure_is_the_calls_result(client):
    class Found(BaseModel):
        count: int

    counter = Agent(ScriptedModel(("final_result", {"count": 3})), output_type=Found)
    stuck = Agent(ScriptedModel(("nothing", {})), max_steps=1)
    answers = [client.submit(above(each), "Go.").result(timeout=60) for each in (counter, stuck)]

    assert json.loads(answers[0].text) == {"count": 3}
    error = json.loads(answers[1].text)["error"]
    assert (error["code"], error["may_have_run"]) == ("max_steps", True)


def test_the_requests_of_a_sub_agent_reach_the_callbacks_of_the_agent_at_the_top(client):
    def whose(label):
        def name(text: str, context: ToolContext):
            return f"{label} {context.context['user']} {len(text)}"

        return caller_tool(name)

    asked = []
    reader = using("name", {"text": "x" * 50_000}, [whose("inner")], approval={"name": "ask"})
    lead = above(above(reader, "reader"), tools=[whose("outer")], on_approval=lambda r: not asked.append(r))
    job = client.submit(lead, "Go.", context={"user": "ada"})

    assert list(job.events(timeout=60))[-1].result.text == "inner ada 50000"
    assert [request.full_name for request in asked] == ["helper/reader/name"]


def test_a_sub_agents_own_on_approval_decides_if_the_job_has_none(client):
    wary = using("ask", {}, [ASK], approval={"ask": "ask"}, on_approval=lambda _: "Not now.")

    assert "Not now." in client.submit(above(wary), "Go.").result(timeout=60).text


def test_a_request_is_answered_through_any_ancestor_and_cancelling_cascades(client):
    asker = Agent(ScriptedModel(("ask", {})), tools=[ASK])
    job = client.submit(above(above(asker, "asker")), "Go.")
    [first] = eventually(lambda: job.requests)
    [child] = children_of(client, job)
    [grandchild] = children_of(client, child)
    assert (job.status, str(job.waiting)) == (
        "waiting",
        "waiting for the caller's answer to helper/asker/ask",
    )

    child.answer(first.call_id, "Once more.")
    eventually(lambda: job.requests)
    job.cancel()
    assert [each.status for each in (job, child, grandchild)] == ["cancelled"] * 3
    assert (job.requests, job.result().usage.requests) == ([], 4)


def test_a_retried_job_starts_new_sub_agents_whose_functions_run_again(client):
    ran = []
    note = caller_tool(lambda: ran.append(True), name="note")
    script = ScriptedModel(("ask", {}), ("helper", {"prompt": "Go."}), "Done.")
    job = client.submit(Agent(script, tools=[ASK, using("note", {}, [note]).as_tool("helper")]), "Go.")
    eventually(lambda: job.requests)
    job.cancel()
    job.result(timeout=60)
    job.retry()

    assert eventually(lambda: ran) == [True]
    assert job.result(timeout=60).text == "Done."


def test_cancelling_a_sub_agent_alone_lets_its_parent_go_on(client):
    job = client.submit(above(using("ask", {}, [ASK])), "Go.")
    eventually(lambda: job.requests)
    children_of(client, job)[0].cancel()

    assert json.loads(job.result(timeout=60).text)["error"]["kind"] == "cancelled"


@pytest.mark.parametrize("budget", ["max_tokens", "max_cost"])
def test_parallel_sub_agents_stop_at_their_parents_budget(client, provider, budget):
    def reply(request):
        is_lead = "helper" in request.text
        return Say(calls=[("helper", {"prompt": "Go on."})] * 3 if is_lead else [("nothing", {})])

    provider.expect(Say("Hi."), *[reply] * 60)
    one = client.submit(Agent(GEMINI), "Go.").result(timeout=60).usage
    limit = {"max_tokens": one.total_tokens, "max_cost": one.cost}[budget] * 7
    job = client.submit(Agent(GEMINI, tools=[Agent(GEMINI).as_tool("helper")], **{budget: limit}), "Go.")
    result = job.result(timeout=60)

    assert [each.result().finish_reason for each in (job, *children_of(client, job))] == [budget] * 4
    assert result.usage.requests == len(provider.requests) - 1 <= 7 + 3


def test_a_key_knows_a_job_with_sub_agents_again(client, tools_path):
    def lead(instructions):
        return above(Agent(ScriptedModel("Hi."), instructions=instructions, tools=[client.load(tools_path)]))

    assert len({client.submit(lead("Greet."), "Go.", key="delegated").id for _ in range(2)}) == 1
    with pytest.raises(KeyClashError, match="sub-agents"):
        client.submit(lead("Shout."), "Go.", key="delegated")


def test_depth_is_limited(client):
    agent = Agent(ScriptedModel("{{prompt}}"))
    for _ in range(MAX_AGENT_DEPTH):
        agent = above(agent)
    assert client.submit(agent, "Echo.").result(timeout=60).text == "Echo."
    with pytest.raises(UsageError, match="limited to 4 levels"):
        client.submit(above(agent), "Echo.")


@pytest.mark.slow
def test_a_sub_agents_code_has_its_own_variables_and_its_parents_files(client):
    code = "print('x' in dir()); open('b', 'a').write(open('a').read())"
    coder = using("run_python", {"code": code}, [code_tools()])
    script = ScriptedModel(
        ("run_python", {"code": "x = 1; open('a', 'w').write('A')"}),
        [("coder", {"prompt": "Go."})] * 2,
        ("run_python", {"code": "print(x, open('b').read())"}),
        "{{results[1].stdout}}{{result.stdout}}",
    )
    job = client.submit(Agent(script, tools=[code_tools(), coder.as_tool("coder")]), "Go.")

    assert job.result(timeout=180).text.startswith("False\n")
    assert "1 AA\n" in job.result().text


def test_the_code_of_a_sub_agent_that_has_not_begun_is_pinned(client, agent_stack, tools):
    def pins():
        return int(
            agent_stack.redis.connection.hget(key("pins"), f"default/{tools.inner.spec.source.bundle}") or 0
        )

    before = pins()
    job = client.submit(using("ask", {}, [ASK, Agent(GEMINI, tools=[tools]).as_tool("helper")]), "Go.")
    assert pins() == before + 1
    job.cancel()
