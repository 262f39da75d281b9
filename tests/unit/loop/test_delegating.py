"""What holds between an agent and its sub-agents."""

import datetime
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, PastDate, PositiveInt

from tests.unit.loop.test_machine import TOOLSET, Play, calling
from toolcell import Agent, ScriptedModel, UsageError
from toolcell.loop.replies import review_reply
from toolcell.loop.turn import Turn
from toolcell_proto.jobs import AgentSpec, ModelSpec, SubAgent

MODEL = ModelSpec(name="google:any")


def test_a_wrong_format_gets_a_second_try():
    replies = [calling("final_result", arguments=f'{{"result": "{day}"}}') for day in ("soon", "2030-01-02")]
    assert Play(replies, output_schema={"type": "string", "format": "date"}).result.output == "2030-01-02"


@pytest.mark.parametrize("kind", [Annotated[int, AfterValidator(abs)], PastDate])
def test_an_output_that_only_python_can_check_is_refused(kind):
    class Plain(BaseModel):
        type: PositiveInt
        day: datetime.date

    class Checked(Plain):
        default: list[kind]

    Agent(ScriptedModel("Hi."), output_type=Plain).as_tool()
    with pytest.raises(UsageError, match="on `default`, which only Python can check"):
        Agent(ScriptedModel("Hi."), output_type=Checked).as_tool()


def test_a_denial_holds_at_any_depth():
    agent = AgentSpec(model=MODEL, toolsets=(TOOLSET,), approval={"send": "allow"})
    for rules in ({}, {"se*": "deny"}):
        agent = AgentSpec(
            model=MODEL, approval=rules, agents=(SubAgent(name="a", description="", agent=agent),)
        )
    job = Play([]).job.model_copy(update={"agent": agent})
    for _ in range(2):
        job = review_reply(job, Turn(), calling("a", arguments='{"prompt": "Go."}')).calls[0].job

    assert [call.tool.name for call in review_reply(job, Turn(), calling("send", "plain")).calls] == ["plain"]


def test_a_parents_model_is_not_told_to_raise_a_limit():
    result = Play([calling("plain")], max_steps=1).result
    assert "Raise" in result.error and "Raise" not in result.as_call_result(is_structured=False).for_model()


def test_a_tool_for_code_that_is_called_directly_is_pointed_to_code():
    code = TOOLSET.model_copy(update={"tools": (), "calls": (TOOLSET,)})
    job = Play([]).job.model_copy(update={"agent": AgentSpec(model=MODEL, toolsets=(code,))})
    assert "inside run_python" in review_reply(job, Turn(), calling("plain")).events[-1].result.error.message
