"""What is refused before a person is asked, beside what the tool's sandbox would do with it."""

import datetime
import json
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    SkipValidation,
    model_validator,
)

from tests.unit.loop.test_machine import TOOLSET, Play, calling
from toolcell.loop.replies import review_reply
from toolcell.loop.turn import Turn
from toolcell_proto.permissions import Permissions
from toolcell_proto.precheck import find_obvious_mistake
from toolcell_proto.tools import ToolSpec
from toolcell_runner.authoring import Tool, ToolContext
from toolcell_runner.authoring.arguments import Arguments, InvalidArguments


def refund(
    order: int,
    amount: Decimal = Decimal(0),
    rate: float | None = None,
    note: str = "",
    urgent: bool = False,
    day: datetime.date | None = None,
    items: list[int] | None = None,
    tags: dict[str, str] | None = None,
    way: Literal["card", "cash"] = "card",
): ...


ARGUMENTS = Arguments(refund, None)
SCHEMA = ARGUMENTS.json_schema({})
values = st.sampled_from(
    [None, True, 0, 3, 0.5, "3", " 1_0 ", "1e3", "yes", "card", "2030-01-02", [], [1], {}]
)
anything = st.recursive(
    values | st.sampled_from(["integer", "null"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "anyOf", "order", "properties", "required"]), inner)
    ),
    max_leaves=8,
)


def review(tool, arguments):
    job = Play([]).job
    agent = job.agent.model_copy(update={"toolsets": (TOOLSET.model_copy(update={"tools": (tool,)}),)})
    reply = calling(tool.name, arguments=json.dumps(arguments))
    return review_reply(job.model_copy(update={"agent": agent}), Turn(), reply)


def tool_taking(hint):
    def refund(order): ...

    refund.__annotations__["order"] = hint
    return Tool(refund, {"permissions": Permissions(destructive=True)})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "`order` is missing"),
        ({"order": "seven"}, "`order` must be of type integer"),
        ({"order": 7, "rate": [1]}, "`rate` must be of type number or null"),
        ({"order": 7, "items": 1}, "`items` must be of type array or null"),
        ({"order": 7, "note": {}}, "`note` must be of type string"),
        ({"oder": 7}, "no argument `oder`. The tool takes: order, amount"),
    ],
)
def test_nobody_is_asked_to_approve_an_obvious_mistake(arguments, words):
    tool = ToolSpec(name="refund", parameters=SCHEMA, permissions=Permissions(destructive=True))

    record = review(tool, arguments)

    assert [event.type for event in record.events] == ["step_finished", "tool_call", "tool_result"]
    error = record.events[-1].result.error
    assert error.kind == "invalid_arguments" and words in error.message and not record.calls


class ByName(BaseModel, validate_by_name=True):
    order_id: int = Field(alias="orderId")


class Renamed(BaseModel, extra="forbid"):
    order: int

    @model_validator(mode="before")
    @classmethod
    def rename(cls, given):
        return {"order": given["id"]}


@pytest.mark.parametrize(
    ("hint", "arguments"),
    [
        (Annotated[int, BeforeValidator(lambda text: text.strip("#"))], {"order": "#7"}),
        (Annotated[int, Field(validation_alias=AliasChoices("order", "id"))], {"id": 7}),
        (SkipValidation[int], {"order": "seven"}),
        (ByName, {"order_id": 7}),
        (Renamed, {"id": 7}),
    ],
)
def test_a_person_is_asked_about_what_a_tools_own_validator_accepts(hint, arguments):
    tool = tool_taking(hint)

    assert tool.invoke(json.dumps(arguments), ToolContext()).ok
    assert review(tool.spec, arguments).events[-1].type == "approval"


@pytest.mark.parametrize("hint", [int, Annotated[int, Field(gt=0)], Annotated[int, AfterValidator(abs)]])
def test_a_hint_that_only_narrows_its_type_is_still_checked(hint):
    assert review(tool_taking(hint).spec, {"order": "seven"}).events[-1].type == "tool_result"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([*SCHEMA["properties"], "other"]), values)
def test_only_what_the_sandbox_would_refuse_is_a_mistake(name, value):
    arguments = {"order": 7, name: value}
    if find_obvious_mistake(ToolSpec(name="refund", parameters=SCHEMA), arguments):
        with pytest.raises(InvalidArguments):
            ARGUMENTS.bind(json.dumps(arguments), None)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(anything, anything)
def test_a_malformed_schema_never_refuses_a_null(part, required):
    tool = ToolSpec(name="refund", parameters={"properties": {"order": part}, "required": required})

    assert "must be" not in (find_obvious_mistake(tool, {"order": None}) or "")
