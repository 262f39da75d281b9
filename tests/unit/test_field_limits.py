import pytest

from toolcell import Agent, code_tools
from toolcell_proto.errors import UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.jobs import AgentSpec, ModelSpec
from toolcell_proto.limits import MAX_FIELD_BYTES, MB
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import McpServer, ToolsetSource, ToolSpec

MESSAGES = [AgentSpec, ModelSpec, ToolsetSource, McpServer, ToolSpec, Permissions]
HUGE = "x" * (max(MAX_FIELD_BYTES.values()) + 1)


def nested(levels, kind=list):
    value = kind()
    for _ in range(levels):
        value = kind([value])
    return value


@pytest.mark.parametrize("message", MESSAGES)
def test_every_field_has_a_limit_and_its_refusal_is_short(message):
    for name in message.model_fields:
        with pytest.raises(UsageError, match=rf"^The thing's {name} cannot be over \d+ [kM]B\. .{{,60}}$"):
            check_fields("thing", message.model_construct(**{name: HUGE}))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"instructions": "é" * (8 * MB + 1)}, "agent's instructions cannot be over 16 MB"),
        ({"settings": {"stop_sequences": ["x" * 1000] * 1100}}, "settings cannot be over 1 MB"),
        ({"max_steps": 10**4200}, "max_steps cannot be over 4 kB"),
        ({"model": ModelSpec(name="a:b", options={"x": nested(150)})}, "model's options cannot be nested"),
        ({"settings": {"stop_sequences": nested(150, tuple)}}, "settings cannot be nested more than 100"),
        ({"settings": {"stop_sequences": nested(5000)}}, "settings must be something that JSON can hold"),
        ({"settings": {"stop_sequences": ["\udcff"]}}, "settings must be something that JSON can hold"),
        ({"output_schema": {"default": object()}}, "output_schema must be something that JSON can hold"),
    ],
)
def test_what_the_ledger_could_not_hold_or_read_back_is_refused(fields, words):
    with pytest.raises(UsageError, match=words):
        check_fields("agent", AgentSpec(**{"model": ModelSpec(name="a:b")} | fields))


def test_a_field_at_its_limit_passes_and_a_stored_one_past_it_still_opens():
    agent = AgentSpec(model=ModelSpec(name="a:b"), instructions="\n" * 16 * MB, name="n" * 4096)
    check_fields("agent", agent)
    stored = agent.model_copy(update={"name": "n" * 5000}).model_dump_json()
    assert len(AgentSpec.model_validate_json(stored).name) == 5000


def test_a_field_is_refused_where_it_is_given_and_is_not_quoted_whole():
    makers = [
        lambda: Agent("google:any", tool_choice=HUGE),
        lambda: Agent("google:any", max_steps=HUGE),
        lambda: code_tools([HUGE]),
        lambda: code_tools(memory=HUGE),
    ]
    for make in makers:
        with pytest.raises(UsageError) as raised:
            make()
        assert len(str(raised.value)) < 400
