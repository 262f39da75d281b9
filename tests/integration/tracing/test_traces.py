import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.jaeger import running_jaeger
from tests.support.otlp import attributes, otlp_receiver
from tests.support.stack import eventually
from toolcell import Agent, ScriptedModel, caller_tool, code_tools

FLEET = Path(__file__).with_name("fleet.py")


def names(nodes):
    return [node.name for node in nodes]


@pytest.fixture
def jaeger():
    with running_jaeger() as jaeger:
        yield jaeger


@pytest.fixture
def receiver():
    with otlp_receiver() as receiver:
        yield receiver


@pytest.mark.slow
def test_a_job_with_a_retry_an_approval_and_a_killed_orchestrator_is_one_trace(jaeger, start_stack):
    host = jaeger.url.removeprefix("http://")  # Any server of the test's own will do for the tool to reach.
    stack = start_stack(env=jaeger.env | {"TOOLCELL_LEASE_SECONDS": "3", "TOOLCELL_PRIVATE_HOSTS": host})
    client = stack.client()
    script = ScriptedModel(("fetch", {"url": jaeger.url}), ("retire", {"ship": "Argo"}), "{{result}}")
    job = client.submit(
        Agent(script, tools=[client.load(FLEET, allow=["network", "filesystem"])]), "Secret plan."
    )
    (request,) = eventually(lambda: job.pending)

    # The job waits for a person, and all that has ended is there already.
    early = jaeger.trace(job.trace_id, until=lambda trace: len(trace.named("chat")) == 2)
    assert len(early.named("execute_tool fetch")[0].named("attempt")) == 2
    assert not early.roots
    eventually(lambda: stack.cli("trace", job.id).stdout.count("In Jaeger"))
    running = stack.cli("trace", job.id).stdout
    assert "attempt ✗ failed" in running
    assert "approval wait (running)" in running
    assert f"{jaeger.url}/trace/{job.trace_id}" in running

    # Frozen first, so that it is sure to die with the job's next step assigned to it.
    (first,) = stack.orchestrators
    first.send_signal(signal.SIGSTOP)
    job.approve(request.call_id)
    first.kill()
    stack.start_role("orchestrator")
    assert job.result().text == "retired Argo"

    drawn = json.loads(stack.cli("trace", job.id, "--json").stdout)["spans"]
    trace = jaeger.trace(job.trace_id, until=lambda trace: len(trace.spans) >= len(drawn))
    assert sorted(span.id for span in trace.spans) == sorted(span["id"] for span in drawn)
    assert names(trace.roots) == ["invoke_agent agent"]
    assert not trace.orphans

    fetch, retire = trace.root.named("execute_tool")
    failed, retried = fetch.named("attempt")
    assert (failed.tags["error.type"], failed.tags["error"]) == ("failed", "true")
    assert "error" not in retried.tags
    assert "cold start" in names(failed.children)
    assert {"workspace sync", "sandbox", "connect"} <= {
        name.partition(" 127")[0] for name in names(retried.children)
    }
    (own,) = retried.named("sandbox")[0].children
    assert (own.name, own.tags["toolcell.untrusted"]) == ("download", "true")
    assert names(retire.children) == ["approval wait", "queue wait", "attempt"]
    assert (trace.root.service, retried.service) == ("toolcell-orchestrator", "toolcell-worker")
    assert not any(word in str(span.tags) for span in trace.spans for word in ("Secret plan", "Argo"))


@pytest.mark.slow
def test_spans_come_once_as_they_end_although_every_role_is_killed(jaeger, start_stack):
    # A worker that exported its own spans would still hold them when it is killed.
    stack = start_stack(env=jaeger.env | {"TOOLCELL_LEASE_SECONDS": "3", "OTEL_BSP_SCHEDULE_DELAY": "600000"})
    client = stack.client()
    batch = [("chatter", {"count": 2}), ("drift", {}), ("retire", {"ship": "Argo"}), ("sink", {})]
    tools = client.load(FLEET, allow=["network", "filesystem"])
    job = client.submit(Agent(ScriptedModel(batch, "Done."), tools=[tools]), "Go.")
    (request,) = eventually(lambda: job.pending)
    job.deny(request.call_id)

    def ended(trace):
        return {span.name.split()[1]: span.tags.get("error.type") for span in trace.named("execute_tool")}

    early = jaeger.trace(job.trace_id, until=lambda trace: len(ended(trace)) == 3 and trace.named("chatter"))
    assert ended(early) == {"chatter": None, "retire": "denied", "sink": "unknown_tool"}
    eventually(lambda: any(event.type == "tool_output" for event in job.history()))
    eventually(lambda: not stack.redis.connection.zcard("toolcell:untraced:"))
    for role in (*stack.workers, *stack.orchestrators):
        role.kill()
    stack.start_role("orchestrator")
    jaeger.trace(job.trace_id, until=lambda trace: "worker_lost" in str([span.tags for span in trace.spans]))

    stack.orchestrators[0].kill()
    job.cancel()
    stack.start_role("orchestrator")
    drawn = json.loads(stack.cli("trace", job.id, "--json").stdout)["spans"]
    trace = jaeger.trace(job.trace_id, until=lambda trace: len(trace.spans) >= len(drawn))
    assert sorted(span.id for span in trace.spans) == sorted(span["id"] for span in drawn)
    assert (ended(trace)["drift"], trace.root.tags["error.type"]) == ("cancelled", "cancelled")
    assert len(trace.named("chatter")) == 2
    assert not trace.orphans


@pytest.mark.slow
def test_an_embedded_stack_exports_its_last_spans_before_it_ends(jaeger, tmp_path):
    program = (
        "from toolcell import Agent, Client, ScriptedModel\n"
        "with Client() as client:\n"
        "    print(client.submit(Agent(ScriptedModel('Hi.')), 'Go.').result().trace_id)"
    )
    env = os.environ | jaeger.env | {"TOOLCELL_HOME": str(tmp_path), "TOOLCELL_REDIS_URL": ""}
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert jaeger.trace(ran.stdout.strip()).root.named("chat")


@pytest.mark.slow
def test_nested_calls_sub_agents_and_callers_tools_are_beneath_their_calls(jaeger, start_stack):
    client = start_stack(env=jaeger.env).client()
    tools = client.load(FLEET).only("chatter")
    helper = Agent(ScriptedModel("Aye."), name="mate")
    batch = [("run_python", {"code": "chatter(count=1)"}), ("mate", {"prompt": "Help."}), ("ask", {})]
    offered = [code_tools(calls=[tools]), helper.as_tool(), caller_tool(name="ask")]
    changes = client.changes(timeout=120)
    next(changes)
    job = client.submit(Agent(ScriptedModel(batch, "Done."), tools=offered), "Go.")
    assert next(change for change in changes if change.type == "pending").job_id == job.id

    early = jaeger.trace(job.trace_id, until=lambda trace: trace.named("invoke_agent mate"), seconds=120)
    assert not early.named("execute_tool ask")
    job.answer(job.state().requests[0].call_id, "North.")
    assert job.result().ok

    trace = jaeger.trace(job.trace_id, until=lambda trace: trace.roots and trace.named("chatter"))
    assert not trace.orphans
    assert len({span.id for span in trace.spans}) == len(trace.spans)
    (cell,), (mate,), (ask,) = (trace.root.named(f"execute_tool {name}") for name, _ in batch)
    assert cell.named("execute_tool chatter")[0].named("attempt")
    assert mate.named("invoke_agent mate")[0].named("chat")
    assert names(ask.children) == ["answer wait"]


@pytest.mark.slow
def test_roles_export_spans_content_and_metrics_over_otlp(receiver, start_stack):
    stack = start_stack(
        env={
            "OTEL_TRACES_EXPORTER": "",
            "OTEL_METRICS_EXPORTER": "",
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_METRIC_EXPORT_INTERVAL": "200",
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY",
        }
    )
    client = stack.client()
    tools = client.load(FLEET).only("chatter")
    job = client.submit(Agent(ScriptedModel(("chatter", {"count": 1000}), "Done."), tools=[tools]), "Talk.")
    assert job.result().ok
    call = tools.call("chatter", {"count": "many"})

    def spans(trace_id, name):
        return [span for span in receiver.spans if (span.trace_id.hex(), span.name) == (trace_id, name)]

    (root,) = eventually(lambda: spans(job.trace_id, "invoke_agent agent"))
    (direct,) = eventually(lambda: spans(call.trace_id, "execute_tool chatter"))
    assert "Talk." in attributes(root)["gen_ai.input.messages"]
    assert attributes(direct)["gen_ai.tool.call.arguments"] == '{"count":"many"}'
    assert attributes(direct)["error.type"] == "invalid_arguments"
    assert len(eventually(lambda: spans(job.trace_id, "chatter"))) == 200
    # Neither heartbeats nor waiting for results made a trace: the third is the load's.
    assert len({span.trace_id for span in receiver.spans}) == 3

    eventually(lambda: receiver.points("toolcell.call.duration", toolcell__outcome="invalid_arguments"))
    eventually(lambda: receiver.points("toolcell.sandbox.uses", toolcell__warm=True))
    eventually(lambda: receiver.points("gen_ai.client.token.usage", gen_ai__token__type="output"))
    stack.workers[0].terminate()
    eventually(lambda: not stack.workers)
    client.submit(Agent(ScriptedModel(("chatter", {"count": 1})), tools=[tools]), "Nobody will run this.")
    eventually(
        lambda: any(p.as_int == 1 for p in receiver.points("toolcell.queue.depth", toolcell__queue="plain"))
    )
    eventually(
        lambda: any(p.as_double for p in receiver.points("toolcell.queue.age", toolcell__queue="plain"))
    )
