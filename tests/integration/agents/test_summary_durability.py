"""A summary outlives its orchestrator."""

import pytest

from tests.integration.agents.test_summaries import REFUSAL, facts, turns
from tests.support.providers import Say
from tests.support.providers.ended import Ended
from tests.support.providers.window import CLAUDE, Window
from tests.support.stack import eventually
from toolcell import Agent


@pytest.mark.slow
def test_an_orchestrator_killed_during_a_summary_repeats_only_its_last_piece(
    start_module_stack, provider_server, provider
):
    stack = start_module_stack(env=provider_server.env | {"TOOLCELL_LEASE_SECONDS": "3"})
    client = stack.client()
    notes = iter([Say("First notes."), Say("Never finished.", hold_before="finished")])
    model = Window(6000, REFUSAL, notes=lambda _: next(notes, Say("Later notes.")))
    provider.expect(*model.replies)
    job = client.submit(Agent(CLAUDE), "And now?", history=turns(20))
    eventually(lambda: client.jobs()[0].summary.usage.requests == 2)

    stack.orchestrators[0].kill()
    stack.start_role("orchestrator", wait=False)

    ended = Ended(job)
    _, killed, repeated, *later = model.summaries
    assert ended.result.text == "Noted." and len(ended.result.messages) == 42
    assert killed.body == repeated.body and "First notes." in repeated.text
    assert 0 not in facts([repeated, *later]) and facts(model.summaries + model.answered) == set(range(20))
    assert len(ended.of("summary")) == len(model.summaries) - 1
    assert ended.result.usage.requests == len(model.summaries) + 1
