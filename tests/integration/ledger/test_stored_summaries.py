"""A step reads back to the last summary. A result has every message, and no summary."""

from contextlib import closing

import pytest
from pydantic_core import to_json

from tests.support.ledger import HandLedger, commit_answer
from toolcell import ScriptedModel
from toolcell.client.history_import import import_history
from toolcell.loop.step import run_step
from toolcell_proto.events import StepFinished, Summarised
from toolcell_proto.jobs import AgentSpec, JobSpec
from toolcell_proto.spans import TraceContext
from toolcell_runtime.settings import Settings
from toolcell_runtime.telemetry import Telemetry

EVENT = Summarised(step=1, text="Notes.", messages=1)


@pytest.fixture
def ledger(redis_server, tmp_path):
    with closing(HandLedger(redis_server, store=str(tmp_path / "store"))) as ledger:
        yield ledger


@pytest.mark.parametrize("padding", [0, 100_000], ids=["in Redis", "archived"])
@pytest.mark.parametrize("since", [1, 200], ids=["one page", "two pages"])
def test_a_later_job_reads_only_the_last_summary_and_what_follows_it(ledger, padding, since):
    orchestrator, job = ledger.orchestrator(), ledger.submit_job()
    for number, count in ((1, 1), (2, since)):
        [step] = orchestrator.take()
        step.save_summary(EVENT, b'"progress"', to_json([number, "x" * padding]))
        step.commit(
            [StepFinished(step=number)], [to_json({"step": number, "a": "x" * (padding // 100)})] * count
        )
    commit_answer(*orchestrator.take())
    ledger.submit_job(after=job)

    record = orchestrator.take()[0].read()

    messages = b",".join(record.messages)
    assert (record.summary, record.progress) == (to_json([2, "x" * padding]), None)
    assert (messages.count(b'"step":1'), messages.count(b'"step":2')) == (0, since)
    assert len(ledger.client().read_result(job).messages) == since + 2


def test_a_save_counts_once_and_outlasts_its_attempt(ledger):
    orchestrator, job = ledger.orchestrator(), ledger.submit_job()
    [step] = orchestrator.take()
    assert step.save_summary(EVENT, b'"half"') and step.save_summary(EVENT, b'"half"')
    step.postpone(0, "a fault")

    assert not step.save_summary(EVENT, b'"late"')
    orchestrator.beat()
    assert orchestrator.take()[0].read().progress == b'"half"'
    assert [event.type for event in ledger.events(job)].count("summary") == 1


def test_a_conversation_that_no_model_refuses_is_summarised_at_the_limit(ledger, monkeypatch):
    monkeypatch.setattr("toolcell.loop.step.MAX_HISTORY_BYTES", 10_000)
    orchestrator, trace = ledger.orchestrator(), TraceContext.new()
    agent = AgentSpec(model=ScriptedModel("Said.").spec)
    spec = JobSpec(id="a" * 20, tenant="default", agent=agent, prompt="Go.", conversation_id="a", trace=trace)
    history = import_history([{"role": "user", "content": "x" * 1000}] * 12, None)
    ledger.client().submit_job(spec, None, history.text)

    with closing(Telemetry("orchestrator")) as telemetry:
        run_step(*orchestrator.take(), Settings(), telemetry)

    result = ledger.client().read_result(spec.id)
    assert result.ok and len(result.messages) == 14
    assert "summary" in [event.type for event in ledger.events(spec.id)]
