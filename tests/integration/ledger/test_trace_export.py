"""The cursor over a job's events, with exporters that the test moves by hand."""

from contextlib import ExitStack, closing

import pytest

from tests.support.ledger import commit_answer, commit_calls
from tests.support.otlp import clear_otel_variables, otlp_receiver
from toolcell.trace.exporter import TraceExporter
from toolcell.trace.link import trace_link
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UnavailableError
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import run_now
from toolcell_runtime.ledger.script import key
from toolcell_runtime.ledger.traces import Exports
from toolcell_runtime.telemetry import Telemetry


@pytest.fixture
def receiver(monkeypatch):
    clear_otel_variables(monkeypatch)
    with otlp_receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
        yield receiver


@pytest.fixture
def start(ledger, receiver):
    """Gives an orchestrator that has said that it has a collector."""
    with ExitStack() as held:

        def start(stack_id="", slots=1):
            role = ledger.orchestrator(slots, stack_id)
            role.exports = Exports(ledger.connection, role.values, role.id, stack_id)
            telemetry = held.enter_context(closing(Telemetry("orchestrator")))
            role.export = TraceExporter(role.exports, telemetry).export_due
            role.export()
            return role

        yield start


def link(ledger, job, jaeger="http://jaeger.test/"):
    url, absent = run_now(trace_link(LedgerClient(ledger.connection, "default"), jaeger, job, "t"))
    return url or absent.reason


def roots(receiver):
    return [span for span in receiver.spans if span.name.startswith("invoke_agent")]


def test_with_no_collector_nothing_is_queued_and_the_link_says_why(ledger):
    orchestrator, job = ledger.orchestrator(), ledger.submit_job()
    commit_answer(orchestrator.take()[0])
    assert not ledger.redis.keys(key("*trac*"))
    assert link(ledger, job) == "no_collector"


def test_a_link_comes_with_the_first_span_and_a_sibling_holds_back_none(ledger, start, receiver):
    orchestrator, worker, job = start(), ledger.worker(), ledger.submit_job()
    orchestrator.export()
    assert (link(ledger, job), link(ledger, job, None)) == ("not_exported", "no_jaeger")
    commit_calls(orchestrator.take()[0], 1, 2)
    worker.take()[0].finish(CallResult())
    for _ in range(2):
        orchestrator.export(is_last=True)
    assert [span.name for span in receiver.spans].count("execute_tool work") == 1
    assert (link(ledger, job), link(ledger, job, None)) == ("http://jaeger.test/trace/t", "no_jaeger")


def test_a_job_that_is_not_sampled_says_so_and_is_not_queued_again(ledger, start, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    orchestrator, job = start(), ledger.submit_job()
    orchestrator.export()
    commit_answer(orchestrator.take()[0])
    assert link(ledger, job) == "not_sampled"
    assert not ledger.redis.exists(key("untraced", ""))
    assert not receiver.spans


def test_spans_that_a_collector_refuses_are_kept_for_it(ledger, start, receiver):
    orchestrator, job = start(), ledger.submit_job()
    commit_answer(orchestrator.take()[0])
    receiver.refusals["/v1/traces"] = 403
    assert not orchestrator.export()
    assert link(ledger, job) == "no_collector"
    receiver.refusals.clear()
    assert orchestrator.export(is_last=True)
    assert len(roots(receiver)) == 1
    assert not ledger.redis.exists(key("untraced", ""))


def test_a_claim_holds_while_its_role_lives_and_a_repeat_is_identical(ledger, start, receiver):
    first, second = start(), start(slots=0)
    ledger.submit_job()
    commit_answer(first.take()[0])
    first.exports.end = lambda claims: None  # It dies after sending, before it has moved the cursor.
    first.export()
    (sent,), resources = roots(receiver), dict(receiver.resources)
    assert not second.export(is_last=True)

    ledger.make_due("roles", first.id)
    assert second.export(is_last=True)
    assert roots(receiver) == [sent, sent]
    assert receiver.resources == resources
    assert "service.instance.id" not in resources[sent.span_id]  # It differs between processes.


def test_what_an_embedded_stack_left_is_exported_by_another_only_once_it_has_ended(ledger, start, receiver):
    ended, heir = start("ended"), start("heir")
    ledger.submit_job(stack_id="ended")
    commit_answer(ended.take()[0])
    ledger.make_due("tracing", "ended")
    assert not heir.export()
    ledger.make_due("roles", ended.id)
    assert heir.export()
    assert len(roots(receiver)) == 1
    heir.export()
    assert ledger.redis.zrange(key("tracing"), 0, -1) == [b"heir"]


def test_a_job_that_another_stack_has_taken_over_is_exported_once(ledger, start, receiver):
    ended, heir = start("ended", slots=0), start("heir")
    job = ledger.submit_job(stack_id="ended")
    ledger.make_due("tracing", "ended")
    ledger.make_due("roles", ended.id)
    assert ledger.client(stack_id="heir").adopt_job(job)
    commit_answer(heir.take()[0])

    for _ in range(2):
        heir.export(is_last=True)

    assert len(roots(receiver)) == 1


def test_spans_are_not_sent_again_because_redis_was_away_as_they_were_taken(ledger, start, receiver):
    def fail(claims):
        del orchestrator.exports.end
        raise UnavailableError("Redis does not answer.")

    orchestrator = start()
    ledger.submit_job()
    commit_answer(orchestrator.take()[0])
    orchestrator.exports.end = fail
    with pytest.raises(UnavailableError):
        orchestrator.export()

    orchestrator.export(is_last=True)

    assert len(roots(receiver)) == 1 and not ledger.redis.exists(key("untraced", ""))
