"""What holds between an agent and its sub-agents."""

import datetime
import json
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, PastDate, PositiveInt

from tests.unit.loop.test_machine import TOOLSET, Play, calling
from toolcell import Agent, ScriptedModel, UsageError
from toolcell.loop.replies import review_reply
from toolcell.loop.turn import Turn
from toolcell_proto.jobs import AgentSpec, ModelSpec, SubAgent
from toolcell_proto.tools import ToolSpec

MODEL = ModelSpec(name="google:any")


def test_a_wrong_format_gets_a_second_try():
    replies = [calling("final_result", arguments=f'{{"result": "{day}"}}') for day in ("soon", "2030-01-02")]
    assert Play(replies, output_schema={"type": "string", "format": "date"}).result.output == "2030-01-02"


@pytest.mark.parametrize(
    "kind", [Annotated[int, AfterValidator(abs)], PastDate, Annotated[Decimal, Field(ge=0)]]
)
def test_an_output_that_only_python_can_check_is_refused(kind):
    class Plain(BaseModel):
        type: PositiveInt
        day: datetime.date

    class Checked(Plain):
        default: list[kind]

    Agent(ScriptedModel("Hi."), output_type=Plain).as_tool()
    with pytest.raises(UsageError, match="on `default`, which only Python can check"):
        Agent(ScriptedModel("Hi."), output_type=Checked).as_tool()


def test_a_sub_agents_decimal_is_checked_by_its_schema():
    tool = Agent(ScriptedModel("Hi."), output_type=Decimal).as_tool()
    schema = tool.as_spec(AgentSpec(model=MODEL)).agent.output_schema
    replies = [calling("final_result", arguments=f'{{"result": "{sum}"}}') for sum in ("about 3", "-3.10")]

    assert Play(replies, output_schema=schema).result.output == "-3.10"


@pytest.mark.parametrize(
    ("given", "taken"),
    [
        ({"count": "3", "name": "3"}, {"count": 3, "name": "3"}),
        ({"rates": ["0.5", 2], "urgent": "true"}, {"rates": [0.5, 2], "urgent": True}),
        ({"count": "3.5"}, None),
        ({"count": "three"}, None),
        ({"rates": ["1e999"]}, None),
    ],
)
def test_a_callers_tool_takes_a_quoted_number_or_boolean(given, taken):
    class Order(BaseModel):
        count: int = 1
        name: str = ""
        rates: list[float] | None = None
        urgent: bool = False

    order = ToolSpec(name="order", parameters=Order.model_json_schema())
    play = Play([calling("order", arguments=json.dumps(given))], caller_tools=(order,))

    assert [request.arguments for request in play.of("tool_request")] == ([taken] if taken else [])
    assert [error.kind for error in play.errors()] == ([] if taken else ["invalid_arguments"])


def job_beneath_a_denial(toolset):
    """That of an agent which allows `send`, two levels beneath one that denies it."""
    agent = AgentSpec(model=MODEL, toolsets=(toolset,), approval={"send": "allow"})
    for rules in ({}, {"se*": "deny"}):
        agent = AgentSpec(
            model=MODEL, approval=rules, agents=(SubAgent(name="a", description="", agent=agent),)
        )
    job = Play([]).job.model_copy(update={"agent": agent})
    for _ in range(2):
        job = review_reply(job, Turn(), calling("a", arguments='{"prompt": "Go."}')).calls[0].job
    return job


def test_a_denial_holds_at_any_depth():
    job = job_beneath_a_denial(TOOLSET)
    assert [call.tool.name for call in review_reply(job, Turn(), calling("send", "plain")).calls] == ["plain"]


def test_a_denial_holds_for_a_sub_agents_calls_from_code():
    code = TOOLSET.model_copy(update={"tools": (ToolSpec(name="run_python"),), "calls": (TOOLSET,)})
    [cell] = review_reply(job_beneath_a_denial(code), Turn(), calling("run_python")).calls

    assert [cell.callees.tools[name].rule for name in ("send", "plain")] == ["deny", "allow"]


def test_a_parents_model_is_not_told_to_raise_a_limit():
    result = Play([calling("plain")], max_steps=1).result
    assert "Raise" in result.error and "Raise" not in result.as_call_result(is_structured=False).for_model()


def test_a_tool_for_code_that_is_called_directly_is_pointed_to_code():
    code = TOOLSET.model_copy(update={"tools": (), "calls": (TOOLSET,)})
    job = Play([]).job.model_copy(update={"agent": AgentSpec(model=MODEL, toolsets=(code,))})
    assert "inside run_python" in review_reply(job, Turn(), calling("plain")).events[-1].result.error.message
