"""Jobs outlive their processes. These tests kill roles, so they have a stack of their own."""

import pytest

from tests.support.jaeger import running_jaeger
from tests.support.providers import MODELS, Say
from tests.support.providers.ended import Ended
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, caller_tool

GEMINI = MODELS[0]
SUM = ("sum_numbers", {"a": 15, "b": 27})


@pytest.fixture(scope="module")
def jaeger():
    with running_jaeger() as jaeger:
        yield jaeger


@pytest.fixture(scope="module")
def stack(start_module_stack, provider_server, jaeger):
    return start_module_stack(env=provider_server.env | jaeger.env | {"TOOLCELL_LEASE_SECONDS": "3"})


@pytest.fixture(scope="module")
def client(stack):
    return stack.client()


@pytest.fixture(scope="module")
def tools(client, tools_path):
    return client.load(tools_path)


def wait_for(job, kind, step=None):
    return next(
        event
        for event in job.events(timeout=120)
        if event.type == kind and getattr(event, "step", None) == step
    )


def test_the_main_job_is_one_trace_in_jaeger(stack, provider, jaeger, tools_path):
    calls = [SUM, ("text_shout", {"text": "private words"})]
    provider.expect(Say(calls=calls), lambda request: Say(" and ".join(request.results)))

    done = stack.cli("run", "What is 15 + 27?", "--tools", tools_path, "--model", GEMINI)

    assert (done.returncode, done.stdout) == (0, "42 and PRIVATE WORDS\n"), done.stderr
    trace = jaeger.trace(
        done.stderr.split("/")[-1].strip(), lambda it: it.roots and len(it.named("sandbox")) == 2
    )
    chats, tools = trace.root.named("chat"), trace.root.named("execute_tool")
    assert trace.root.name == "invoke_agent agent" and not trace.orphans
    assert [chat.name for chat in chats] == ["chat gemini-3.8-flash"] * 2
    assert [chat.tags["gen_ai.provider.name"] for chat in chats] == ["gcp.gemini"] * 2
    assert [chat.tags["gen_ai.usage.input_tokens"] for chat in chats] == ["10", "10"]
    assert sorted(tool.name for tool in tools) == ["execute_tool sum_numbers", "execute_tool text.shout"]
    for tool in tools:
        [attempt] = tool.named("attempt")
        assert tool.named("queue wait") and attempt.named("sandbox") and attempt.service != trace.root.service
        assert chats[0].start_us < attempt.start_us < chats[1].start_us
    assert not any("private" in str(span.tags).lower() or "15 + 27" in str(span.tags) for span in trace.spans)


def test_a_paused_mixed_batch_survives_the_kill_of_every_role(stack, client, tools, provider):
    batch = [
        ("append", {"line": "before"}),
        ("delete_file", {"path": "a.txt"}),
        SUM,
        ("append", {"line": "after"}),
    ]
    provider.expect(Say(calls=batch), Say("Done."))
    job = client.submit(Agent(GEMINI, tools=[tools]), "Tidy up.", files={"a.txt": b"old"})
    request = wait_for(job, "approval")
    eventually(lambda: not any(role.busy for role in client.status().roles))

    for role in [*stack.workers, *stack.orchestrators]:
        role.kill()
    stack.redis.restart()
    # Their leases must run out before the job moves, so it waits for longer than delete_file's timeout.
    for name in ("worker", "orchestrator"):
        stack.start_role(name, wait=False)
    eventually(
        lambda: [role.id for role in client.status().roles if role.id in {r.id for r in stack.roles}] == []
    )
    assert job.pending == [request] and job.history()[-1] == request
    assert stack.cli("approve", request.call_id).returncode == 0

    ended = Ended(job)
    assert ended.result.text == "Done."
    assert provider.requests[1].results == ["before", "deleted a.txt", "42", "after"]
    assert [event.result.attempts for event in ended.of("tool_result")] == [1] * 4
    assert job.files.read("log.txt") == b"before\nafter\n"


@pytest.mark.slow
def test_an_orchestrator_killed_at_each_step_loses_and_repeats_nothing(
    stack, client, tools, provider, jaeger
):
    calls = [("append", {"line": "once"}), ("chatter", {"seconds": 1})]
    provider.expect(
        Say("I will write.", calls, hold_before="write."),
        Say("I will write.", calls),
        Say("It is written.", hold_before="written."),
        Say("It is written."),
    )
    job = client.submit(Agent(GEMINI, tools=[tools]), "Write.")

    for moment in [("text", 1), ("tool_call", None), ("text", 2)]:
        wait_for(job, *moment)
        stack.orchestrators[0].kill()
        stack.start_role("orchestrator", wait=False)

    ended = Ended(job)
    assert [ended.text(1), ended.text(2)] == ["I will write.", "It is written."]
    assert sorted(event.call_id for event in ended.of("tool_result")) == [f"{job.id}.1.0", f"{job.id}.1.1"]
    assert provider.requests[-1].results == ["once", "done"]
    assert job.files.read("log.txt") == b"once\n"
    trace = jaeger.trace(job.trace_id)
    assert len(trace.roots) == 1 and not trace.orphans
    assert [chat.tags.get("error.type") for chat in trace.named("chat")] == ["interrupted", None] * 2


@pytest.mark.slow
def test_a_function_that_a_sub_agent_waits_for_outlasts_redis_and_the_orchestrators(stack, client):
    ran = []

    @caller_tool
    def disrupt():
        ran.append(True)
        for role in stack.orchestrators:
            role.kill()
        stack.redis.restart()
        stack.start_role("orchestrator")
        return "Still here."

    helper = Agent(ScriptedModel(("disrupt", {}), "{{result}}"), tools=[disrupt])
    lead = Agent(ScriptedModel(("helper", {"prompt": "Go."}), "{{result}}"), tools=[helper.as_tool("helper")])

    assert (client.submit(lead, "Go.").result(timeout=120).text, ran) == ("Still here.", [True])
