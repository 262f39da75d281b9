"""Tools whose results come from the caller: from a function in its process, or from `job.answer`."""

import asyncio
import contextvars
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import pytest

from tests.support.components import PROJECT
from tests.support.stack import eventually
from toolcell import (
    Agent,
    AsyncClient,
    Client,
    Image,
    Permissions,
    ScriptedModel,
    ToolContext,
    ToolFailure,
    UsageError,
    caller_tool,
    tool,
)
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.script import UnreachableError, key

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ASK = caller_tool(name="ask", description="Ask the user.", json_schema=CITY)


def agent_of(item, *calls, **options):
    """It makes the calls at once, and answers with the last result."""
    script = ScriptedModel([(item.spec.name, arguments) for arguments in calls or [{}]], "{{result}}")
    return Agent(script, tools=[item], **options)


def results_of(job):
    job.result(timeout=60)
    found = {event.call_id: event.result for event in job.history() if event.type == "tool_result"}
    return [found[id] for id in sorted(found)]


def test_a_function_gets_typed_arguments_and_the_context_of_its_job_and_of_its_submitter(client):
    user = contextvars.ContextVar("user")

    @caller_tool(name="book")
    def book_a_room(day: date, context: ToolContext, nights: int = 1):
        return [day.weekday(), nights, context.context["hotel"], user.get(), os.getpid()]

    user.set("ada")
    job = client.submit(agent_of(book_a_room, {"day": "2027-01-04"}), "Go.", context={"hotel": "Ritz"})

    assert json.loads(job.result(timeout=60).text) == [0, 1, "Ritz", "ada", os.getpid()]


def test_a_method_is_bound_to_its_instance(client):
    class Shop:
        count = 5

        @caller_tool
        async def stock(self):
            return self.count

    assert client.submit(agent_of(Shop().stock), "Go.").result(timeout=60).text == "5"


def test_bad_arguments_are_explained_to_the_model_and_nobody_is_asked(client):
    job = client.submit(agent_of(ASK, {"city": 7}, {}, "[", approval={"ask": "ask"}), "Go.")

    errors = [result.error for result in results_of(job)]
    assert {error.kind for error in errors} == {"invalid_arguments"}
    assert "$.city: 7 is not of type 'string'" in errors[0].message
    assert "'city' is a required property" in errors[1].message
    assert not {"approval", "tool_request"} & {event.type for event in job.history()}


def test_whatever_a_function_raises_or_returns_is_the_calls_result(client):
    def act(how: str):
        errors = {"bug": KeyError("x"), "exit": SystemExit(3), "no": ToolFailure("closed", "It is Sunday.")}
        if how in errors:
            raise errors[how]
        return object() if how == "odd" else "x" * 17 * 2**20

    calls = [{"how": how} for how in ("bug", "exit", "no", "odd", "huge")]
    errors = [result.error for result in results_of(client.submit(agent_of(caller_tool(act), *calls), "Go."))]

    assert [error.message for error in errors[:3]] == ["KeyError: 'x'", "SystemExit: 3", "It is Sunday."]
    assert [error.kind for error in errors[2:]] == ["failed", "exception", "output_too_large"]


def test_a_request_waits_and_is_answered_once_from_another_client(client, agent_stack):
    job = client.submit(agent_of(ASK, *({"city": city} for city in "ABC")), "Go.")
    first, second, third = eventually(lambda: job.requests)
    assert (job.status, job.pending, first.arguments) == ("waiting", [], {"city": "A"})
    assert str(job.waiting) == "waiting for the caller's answer to ask, ask, ask"

    other = agent_stack.client().job(job.id)
    picture = Image(data=(PROJECT / "tests/unit/models/images/plain.png").read_bytes())
    with pytest.raises(UsageError, match="cannot be sent as JSON: it holds an object of type object"):
        other.answer(first.call_id, object())
    other.answer(first.call_id, ["x" * 50_000, picture])
    with pytest.raises(UsageError, match="not waiting for an answer"):
        other.answer(first.call_id, "again")
    other.answer(second.call_id, error="Nobody is in.")
    other.answer(third.call_id, {"sunny": True})

    large, failed, _ = results_of(job)
    assert (len(large.output[0]), large.images, failed.error.message) == (50_000, (picture,), "Nobody is in.")
    assert job.result().text == '{"sunny": true}'


def test_a_function_that_needs_approval_does_not_run_unless_it_is_given(client):
    ran = []

    @caller_tool
    @tool(permissions=Permissions(destructive=True))
    def erase(name: str):
        ran.append(name)

    agent = agent_of(
        erase, {"name": "old"}, {"name": "new"}, on_approval=lambda r: r.arguments["name"] == "old"
    )

    assert [result.ok for result in results_of(client.submit(agent, "Go."))] == [True, False]
    assert ran == ["old"]


def test_a_function_runs_once_however_many_follow_its_job_and_replay_its_events(agent_stack, client):
    ran = []
    note = caller_tool(lambda n: ran.append(n), name="note")
    job = client.submit(agent_of(note, *({"n": n} for n in range(20)), approval={"note": "ask"}), "Go.")
    followers = [agent_stack.client().job(job.id, tools=[note]) for _ in range(2)] + [job]
    with ThreadPoolExecutor() as threads:
        followed = [threads.submit(list, each.events(timeout=60)) for each in followers * 2]
        for request in eventually(lambda: job.pending):
            job.approve(request.call_id)

    assert [each.result() for each in followed] == [list(followers[0].events())] * 6
    assert sorted(ran) == list(range(20))


def test_the_functions_of_all_jobs_run_while_the_caller_waits_for_the_first(client):
    together = threading.Barrier(10)
    agent = agent_of(caller_tool(lambda: together.wait(60) >= 0, name="meet"))
    jobs = [client.submit(agent, "Go.") for _ in range(10)]

    assert [job.result(timeout=60).text for job in jobs] == ["true"] * 10


def test_an_async_function_runs_on_its_clients_loop_and_is_cancelled_with_its_job(agent_stack):
    async def main():
        began, ended = asyncio.Event(), asyncio.Event()

        @caller_tool
        async def hang():
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        async with AsyncClient(settings=agent_stack.settings()) as client, asyncio.timeout(60):
            job = await client.submit(agent_of(hang), "Go.")
            await began.wait()
            await job.cancel()
            await ended.wait()
            return (await job.history())[-2].result.error

    error = asyncio.run(main())
    assert (error.kind, error.may_have_run) == ("cancelled", True)


def test_a_closing_client_lets_a_running_function_answer(agent_stack, client):
    began, may_end = threading.Event(), threading.Event()
    with Client(settings=agent_stack.settings()) as own:
        job = own.submit(agent_of(caller_tool(lambda: began.set() or may_end.wait(60), name="slow")), "Go.")
        assert began.wait(60)
        threading.Timer(0.1, may_end.set).start()

    assert client.job(job.id).result(timeout=60).text == "true"


def test_a_function_whose_process_died_is_not_run_again_and_can_be_answered_by_hand(agent_stack, client):
    job = client.submit(agent_of(ASK, {"city": "A"}), "Go.")
    program = f"""
import os, toolcell
ask = toolcell.caller_tool(lambda city: os._exit(9), name="ask")
toolcell.Client().job("{job.id}", tools=[ask]).result()
"""
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | agent_stack.env).returncode == 9

    ran = []
    with Client(settings=agent_stack.settings()) as later:
        again = later.job(job.id, tools=[caller_tool(lambda city: ran.append(city), name="ask")])
        with pytest.raises(TimeoutError, match="the caller's answer to ask"):
            again.result(timeout=0.3)
        again.answer(again.requests[0].call_id, "It did happen.")
    assert (job.result(timeout=60).text, ran) == ("It did happen.", [])


@pytest.mark.slow
def test_a_running_function_keeps_its_claim(agent_stack):
    def lapse(context: ToolContext):
        redis = agent_stack.redis.connection
        first = redis.zscore(key("wanted"), context.call_id)
        redis.zadd(key("wanted"), {context.call_id: first - 30_000})
        return eventually(lambda: redis.zscore(key("wanted"), context.call_id) >= first)

    job = agent_stack.client().submit(agent_of(caller_tool(lapse)), "Go.")

    assert job.result(timeout=90).text == "true"


def test_a_function_runs_and_answers_after_an_outage_that_outlasts_the_connections_patience(
    client, monkeypatch
):
    def give_up_once(name):
        real, outages = getattr(LedgerClient, name), [UnreachableError("Redis is away.")]

        async def give_up(*arguments):
            if outages:
                raise outages.pop()
            return await real(*arguments)

        monkeypatch.setattr(LedgerClient, name, give_up)

    monkeypatch.setattr("toolcell.client.answering._RETRY_SECONDS", 0)
    give_up_once("claim_work"), give_up_once("answer_work")
    ran = []
    job = client.submit(agent_of(caller_tool(lambda: ran.append(1) or "Done.", name="note")), "Go.")

    assert (job.result(timeout=20).text, ran) == ("Done.", [1])


def test_a_run_goes_on_if_a_request_is_closed_just_as_its_callback_decides(client, monkeypatch):
    decide = LedgerClient.decide

    async def come_second(ledger, decision):
        await decide(ledger, decision.model_copy(update={"approved": False, "reason": "Too late."}))
        await decide(ledger, decision)

    monkeypatch.setattr(LedgerClient, "decide", come_second)
    agent = agent_of(ASK, {"city": "A"}, approval={"ask": "ask"}, on_approval=lambda _: True)

    assert "Too late." in client.submit(agent, "Go.").result(timeout=60).text


def test_a_run_that_times_out_is_cancelled_and_says_what_it_waited_for(client, tools):
    chat = Agent(ScriptedModel(("ask", {"city": "A"})), tools=[ASK, tools]).conversation()
    run = chat.stream("Go.", timeout=0.5)
    eventually(lambda: run.job.requests)

    with pytest.raises(
        TimeoutError, match=r"timeout of 0\.5 s\. It was waiting for the caller's answer to ask"
    ):
        run.result()
    assert chat.job.status == "cancelled"


def test_a_run_is_cancelled_at_its_timeout_while_on_approval_blocks(client):
    def approve_too_late(request):
        eventually(lambda: run.job.status == "cancelled", seconds=10)
        return True

    agent = agent_of(ASK, {"city": "A"}, approval={"ask": "ask"}, on_approval=approve_too_late, client=client)
    run = agent.stream("Go.", timeout=1)
    eventually(lambda: run.job.pending)

    with pytest.raises(TimeoutError, match="It was waiting for approval"):
        run.result()
    assert not {"decision", "tool_request"} & {event.type for event in run.job.history()}


def test_an_agent_with_no_toolset_runs_on_the_client_that_it_is_given(client):
    result = Agent(ScriptedModel("Hi."), client=client).run("Go.")

    assert client.job(result.job_id).status == "succeeded"


def test_mistakes_with_a_callers_tool_name_the_remedy(client):
    job = client.submit(agent_of(ASK, {"city": "A"}), "Go.")
    loose = caller_tool(name="x", json_schema={"type": "object", "patternProperties": {}})
    mistakes = {
        "@tool to run it in a sandbox, or with @caller_tool": lambda: client.submit(
            Agent(ScriptedModel("Hi."), tools=[Path.cwd]), "Go."
        ),
        "needs a function, or else name=": lambda: Agent("google:any", tools=[caller_tool(description="A")]),
        "nothing could hold it to `network`": lambda: caller_tool(len, permissions=Permissions(network=True)),
        "no option `timeout`": lambda: caller_tool(len, timeout=3),
        '"type": "object"': lambda: caller_tool(name="x", json_schema={"type": "string"}),
        "The schema of x cannot use patternProperties": lambda: client.submit(agent_of(loose), "Go."),
        "Did you mean 'ask'": lambda: client.job(job.id, tools=[caller_tool(lambda: 1, name="asks")]),
        "takes a Client": lambda: Agent("google:any", client=client.inner),
        "seconds above 0": lambda: agent_of(ASK).run("Go.", timeout=-1),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(UsageError, match=words):
            mistake()
    job.cancel()


@pytest.mark.slow
def test_a_request_is_listed_and_answered_at_a_terminal(client, agent_stack):
    job = client.submit(agent_of(ASK, {"city": "A"}), "Go.")
    [request] = eventually(lambda: job.requests)

    assert f"toolcell answer {request.call_id} OUTPUT" in agent_stack.cli("status", job.id).stderr
    assert agent_stack.cli("answer", request.call_id, "-", input="Tromsø").returncode == 0
    assert job.result(timeout=60).text == "Tromsø"


def test_a_file_may_hold_both_sandboxed_tools_and_the_callers(client, tmp_path):
    (tmp_path / "both.py").write_text(
        "from toolcell import caller_tool, tool\n"
        "@caller_tool(name='here')\ndef local(): ...\n"
        "@tool\ndef there(): ...\n"
    )

    assert [each.name for each in client.load(tmp_path / "both.py").tools] == ["there"]


@pytest.mark.slow
def test_at_a_tenants_limit_functions_make_room_and_a_timeout_covers_the_wait_for_it(start_stack, tools_path):
    client = start_stack(env={"TOOLCELL_CEILING__JOBS": "2"}).client()
    agent = agent_of(caller_tool(lambda: 1, name="one"))
    assert [job.result(timeout=60).text for job in [client.submit(agent, "Go.") for _ in range(8)]] == [
        "1"
    ] * 8

    for _ in range(2):
        client.submit(agent_of(ASK, {"city": "A"}), "Go.")
    with pytest.raises(TimeoutError, match=r"No job had been submitted .* waiting for room"):
        Agent(ScriptedModel("Hi."), tools=[client.load(tools_path)]).run("Go.", timeout=0.3)
