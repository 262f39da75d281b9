import subprocess
import sys
import threading
from itertools import chain, repeat
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span as WireSpan
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.support.components import free_port
from tests.support.otlp import attributes, clear_otel_variables, otlp_receiver
from tests.support.stack import eventually
from toolcell.loop.chat_span import chat_span
from toolcell.models.exchange import ChatRequest, Reply
from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.jobs import ModelSpec, Usage
from toolcell_proto.spans import Span, TraceContext, new_span_id
from toolcell_runtime.telemetry import Telemetry, caller_context, environment, recorder, tool_span
from toolcell_runtime.telemetry.conventions import JobSpans
from toolcell_runtime.telemetry.traces import SpanSender

CALL = SimpleNamespace(tenant="acme", tool=SimpleNamespace(name="add"))


@pytest.fixture
def receiver(monkeypatch):
    clear_otel_variables(monkeypatch)
    with otlp_receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        yield receiver


@pytest.fixture
def default_port(monkeypatch):
    """Moves the default port, in our code and in the exporter's, to one that is this test's."""
    clear_otel_variables(monkeypatch)
    port = free_port()
    monkeypatch.setitem(environment.DEFAULT_PORTS, "otlp_proto_http", port)
    monkeypatch.setattr(
        "opentelemetry.exporter.otlp.proto.http._common._DEFAULT_ENDPOINT", f"http://127.0.0.1:{port}"
    )
    return port


def span(name="attempt", **fields):
    return Span(**{"name": name, "id": new_span_id(), "parent_id": None, "start_ns": 1, "end_ns": 2} | fields)


def export(*traces, role="worker", spans=None):
    telemetry = Telemetry(role)
    for trace in traces or [TraceContext.new()]:
        telemetry.export(trace, spans or [span()])
    telemetry.close()


def test_a_span_keeps_its_ids_times_and_failure(receiver):
    trace = TraceContext.new()
    sent = span(
        "chat m", parent_id=trace.span_id, start_ns=10, end_ns=25, attributes={"n": 3}, error="timeout"
    )
    export(trace, spans=[sent], role="orchestrator")

    (got,) = receiver.spans
    assert (got.trace_id.hex(), got.span_id.hex()) == (trace.trace_id, sent.id)
    assert got.parent_span_id.hex() == trace.span_id
    assert (got.start_time_unix_nano, got.end_time_unix_nano) == (10, 25)
    assert (got.kind, got.status.code) == (WireSpan.SPAN_KIND_CLIENT, Status.STATUS_CODE_ERROR)
    assert attributes(got) == {"n": 3, "error.type": "timeout"}
    assert receiver.resources[got.span_id]["service.name"] == "toolcell-orchestrator"


def test_the_standard_variables_are_obeyed(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "billing")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=staging")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "3")
    export(spans=[span(attributes={"word": "abcdef"})])

    (resource,) = receiver.resources.values()
    assert (resource["service.name"], resource["toolcell.role"]) == ("billing", "worker")
    assert resource["deployment.environment.name"] == "staging"
    assert receiver.headers[0]["x-team"] == "blue"
    assert attributes(receiver.spans[0]) == {"word": "abc"}


@pytest.mark.parametrize("setting", ["OTEL_SDK_DISABLED=True", "OTEL_TRACES_EXPORTER=none"])
def test_tracing_can_be_switched_off(receiver, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    export()
    assert not receiver.spans


def test_a_missing_exporter_is_named_and_the_others_still_work(receiver, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "carrier_pigeon, otlp")
    export()
    assert "pip install opentelemetry-exporter-carrier-pigeon" in caplog.text
    assert len(receiver.spans) == 1


def test_the_protocol_chooses_the_exporter_and_its_default_port(monkeypatch):
    clear_otel_variables(monkeypatch)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    assert environment.destinations("traces") == [environment.Destination("traces", "otlp_proto_grpc", 4317)]
    assert environment.destinations("metrics") == [
        environment.Destination("metrics", "otlp_proto_http", 4318)
    ]


def test_every_role_samples_the_same_traces(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    traces = [TraceContext.new() for _ in range(100)]
    export(*traces, role="orchestrator", spans=[span("root")])
    export(*(trace.child("call") for trace in traces), role="worker", spans=[span("attempt")])

    roots, attempts = (
        {got.trace_id for got in receiver.spans if got.name == name} for name in ("root", "attempt")
    )
    assert roots == attempts
    assert 10 < len(roots) < 90


@pytest.mark.parametrize(("sampled", "count"), [(True, 1), (False, 0)])
def test_the_callers_sampling_decision_holds(receiver, monkeypatch, sampled, count):
    monkeypatch.setenv(
        "OTEL_TRACES_SAMPLER", "parentbased_always_off" if sampled else "parentbased_always_on"
    )
    export(TraceContext.new().model_copy(update={"sampled": sampled}))
    assert len(receiver.spans) == count


def test_a_call_joins_the_callers_trace(monkeypatch):
    clear_otel_variables(monkeypatch)
    assert caller_context().parent_id is None
    with TracerProvider().get_tracer("app").start_as_current_span("request") as current:
        place = caller_context()
    assert int(place.trace_id, 16) == current.context.trace_id
    assert int(place.parent_id, 16) == current.context.span_id
    assert place.sampled


def test_a_job_with_thousands_of_spans_loses_none(receiver):
    telemetry = Telemetry("orchestrator")
    assert telemetry.samples(trace := TraceContext.new())
    assert telemetry.deliver([JobSpans(trace, [span() for _ in range(5000)], [])]) == [True]
    telemetry.close()
    assert len({got.span_id for got in receiver.spans}) == 5000


def spans_with_content(count):
    return [
        span(f"span {n}", attributes={"arguments": "語" * 32_000, "parts": ["x"] * 9}) for n in range(count)
    ]


def test_spans_with_content_come_in_requests_that_a_collector_takes(receiver):
    receiver.accepts = lambda body: len(body) <= 4 * 1024 * 1024  # gRPC's default, the lowest in use.
    telemetry = Telemetry("orchestrator")
    assert telemetry.samples(trace := TraceContext.new())
    assert telemetry.deliver([JobSpans(trace, spans_with_content(512), [])]) == [True]
    telemetry.close()
    assert eventually(lambda: len(receiver.spans) == 512, seconds=20)


@pytest.mark.parametrize("fault", [SpanExportResult.FAILURE, OSError("The collector hung up.")])
def test_the_batches_after_one_that_fails_are_still_sent(monkeypatch, fault):
    exporter = Mock(**{"export.side_effect": chain([fault], repeat(SpanExportResult.SUCCESS))})
    monkeypatch.setattr(environment.Destination, "load", lambda _: exporter)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    sender = SpanSender("worker", environment.Destination("traces", "flaky", None))
    sender.send(TraceContext.new(), spans_with_content(100))
    sender.processor.shutdown()
    batches = [call.args[0] for call in exporter.export.call_args_list]
    assert len(batches) > 1
    assert [got.name for batch in batches for got in batch] == [f"span {n}" for n in range(100)]


def test_content_is_captured_only_on_request_and_is_bounded(receiver, monkeypatch):
    def made():
        telemetry = Telemetry("worker")
        telemetry.close()
        result = CallResult(output="x" * 10**6)
        return tool_span(
            TraceContext.new(), "t", "1", {"pin": 1234}, result, 1, 2, telemetry.captures_content
        )

    assert "pin" not in str(made().attributes)
    assert "xxx" not in str(made().attributes)
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    assert made().attributes["gen_ai.tool.call.arguments"] == '{"pin": 1234}'
    assert 30_000 < len(made().attributes["gen_ai.tool.call.result"]) < 40_000


def test_metrics_reach_the_collector(receiver):
    telemetry = Telemetry("worker")
    telemetry.observe_queues(lambda: [SimpleNamespace(name="plain", depth=7, oldest_seconds=1.5)])
    telemetry.record_call(CALL, CallResult(), 0.004, warm=True)
    telemetry.record_call(CALL, CallResult.failure(ErrorKind.TIMEOUT, "Too slow."), 2, warm=False)
    telemetry.close()

    assert receiver.points("toolcell.queue.depth", toolcell__queue="plain")[-1].as_int == 7
    assert receiver.points("toolcell.queue.age", toolcell__queue="plain")[-1].as_double == 1.5
    assert receiver.points("toolcell.call.duration", toolcell__outcome="ok")[-1].sum == 0.004
    assert receiver.points("toolcell.call.duration", toolcell__outcome="timeout")[-1].sum == 2
    assert receiver.points("toolcell.sandbox.uses", toolcell__warm=True)[-1].as_int == 1


def test_tokens_are_counted_by_the_conventions_and_only_if_the_provider_counts_them(receiver):
    telemetry, request = Telemetry("orchestrator"), ChatRequest(ModelSpec(name="google:gemini-3.8-flash"))
    for usage in (Usage(input_tokens=11, output_tokens=5), Usage()):
        reply = Reply(usage=usage, model="gemini-3.8-flash-001", id="one of many")
        telemetry.record_tokens(chat_span(TraceContext.new(), request, reply, 1, {}, repeated=False))
    telemetry.close()

    for kind, count in [("input", 11), ("output", 5)]:
        point = receiver.points("gen_ai.client.token.usage", gen_ai__token__type=kind)[-1]
        assert (point.count, point.sum) == (1, count)
        assert attributes(point) == {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "gcp.gemini",
            "gen_ai.request.model": "gemini-3.8-flash",
            "gen_ai.response.model": "gemini-3.8-flash-001",
            "gen_ai.token.type": kind,
        }


def test_cost_and_cached_and_thinking_tokens_have_counters(receiver):
    telemetry, request = Telemetry("orchestrator"), ChatRequest(ModelSpec(name="azure:gpt-5"))
    reply = Reply(usage=Usage(requests=1, cached_tokens=7, thinking_tokens=3, cost=0.25))
    for _ in range(2):
        telemetry.record_tokens(chat_span(TraceContext.new(), request, reply, 1, {}, repeated=False))
    telemetry.close()

    assert receiver.points("toolcell.model.cost")[-1].as_double == 0.5
    assert receiver.points("toolcell.model.tokens", gen_ai__token__type="cached")[-1].as_int == 14
    assert receiver.points("toolcell.model.tokens", gen_ai__token__type="thinking")[-1].as_int == 6


def test_with_no_collector_nothing_is_imported_or_said(default_port):
    program = f"""
import sys
from toolcell_runtime.telemetry import *
from toolcell_runtime.telemetry import environment

environment.DEFAULT_PORTS["otlp_proto_http"] = {default_port}
configure_logging("worker")
telemetry, place = Telemetry("worker"), caller_context()
telemetry.export(place, [tool_span(place, "t", "1", "{{}}", None, 1, 2, False)])
telemetry.record_tokens(None)
telemetry.close()
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("[]\n", "")


def test_a_collector_that_comes_up_later_is_used_quietly_even_if_it_takes_no_metrics(default_port, caplog):
    telemetry = Telemetry("worker")
    telemetry.export(TraceContext.new(), [span("before")])
    with otlp_receiver(default_port) as receiver:
        receiver.refusals["/v1/metrics"] = 404
        assert telemetry.has_collector
        assert telemetry.samples(TraceContext.new())  # This connects at once.
        telemetry.export(TraceContext.new(), [span("after")])
        telemetry.record_call(CALL, CallResult(), 0.004, warm=True)
        telemetry.close()
    assert [got.name for got in receiver.spans] == ["after"]
    assert len(receiver.headers) >= 2
    assert not caplog.records


def test_an_idle_role_finds_a_collector_and_is_quiet_when_it_goes(default_port, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "20")
    monkeypatch.setattr(recorder, "PROBE_SECONDS", 0.02)
    telemetry = Telemetry("worker")
    telemetry.observe_queues(lambda: [SimpleNamespace(name="plain", depth=7, oldest_seconds=1.5)])
    assert not telemetry.has_collector
    with otlp_receiver(default_port) as receiver:
        eventually(lambda: receiver.points("toolcell.queue.depth"))
    telemetry.export(TraceContext.new(), [span()])
    telemetry.close()
    assert not caplog.records


@pytest.fixture
def stalled(monkeypatch):
    """An exporter that does not return until it is released."""
    release, sent = threading.Event(), []

    def export(spans):
        sent.extend(spans)
        release.wait()
        return SpanExportResult.SUCCESS

    exporter = SimpleNamespace(export=export, shutdown=lambda: None, release=release.set, sent=sent)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "stalled")
    monkeypatch.setattr(environment.Destination, "load", lambda _: exporter)
    yield exporter
    release.set()


def test_a_stalled_collectors_backlog_is_bounded(stalled, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "3")
    telemetry = Telemetry("worker")
    telemetry.export(TraceContext.new(), [span("first")])
    eventually(lambda: stalled.sent)
    telemetry.export(TraceContext.new(), [span() for _ in range(10)])
    stalled.release()
    telemetry.close()
    assert len(stalled.sent) <= 4
    assert "Queue full, dropping" in caplog.text


def test_a_stalled_collector_does_not_keep_a_role_from_ending(stalled, monkeypatch):
    monkeypatch.setattr(recorder, "CLOSE_SECONDS", 0.1)
    export()
    assert eventually(lambda: stalled.sent)
