"""What a cell may call, and under which rules. The cell's worker trusts nothing else."""

from collections.abc import Callable, Sequence

from toolcell.loop.rules import Rules, Ruling, rule_on
from toolcell_proto.calls import Callee, Callees
from toolcell_proto.jobs import AgentSpec
from toolcell_proto.tools import ToolsetSpec, ToolSpec

_NOBODY_TO_ASK = (
    "This tool needs a person's approval, and there is no way to ask for it here. "
    "That takes a job, on_approval=, or an MCP client that has elicitation."
)


def tools_for_code(agent: AgentSpec) -> list[ToolSpec]:
    return [tool for code in agent.toolsets for toolset in code.calls for tool in toolset.tools]


def callees_of(
    toolset: ToolsetSpec,
    rules: Rules,
    session_of: Callable[[ToolsetSpec], str | None] = lambda each: each.session_id,
    *,
    can_ask: bool = True,
    agent_path: str | None = None,
    rules_above: Sequence[Rules] = (),
) -> Callees | None:
    if not toolset.calls:
        return None

    def describe(tool: ToolSpec, place: int) -> Callee:
        ruling = rule_on(tool, rules, rules_above)
        rule, reason = Ruling("deny", _NOBODY_TO_ASK) if ruling.rule == "ask" and not can_ask else ruling
        if rule != "ask" and tool.parameters:  # Only a call that needs approval is checked by the worker.
            tool = tool.model_copy(update={"parameters": {}})
        return Callee(tool=tool, toolset=place, rule=rule, reason=reason)

    return Callees(
        tools={
            tool.name: describe(tool, place)
            for place, each in enumerate(toolset.calls)
            for tool in each.tools
        },
        toolsets=tuple(
            each.model_copy(update={"tools": (), "origin": None, "session_id": session_of(each)})
            for each in toolset.calls
        ),
        approval_seconds=toolset.approval_seconds,
        agent_path=agent_path,
    )
