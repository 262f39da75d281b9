"""Mistakes in an agent that can be found before any model is asked. It imports no SDK."""

from collections import Counter

from toolcell.loop.output import OUTPUT_TOOL, check_output_schema
from toolcell.loop.rules import is_pattern
from toolcell.models.specs import MAX_NAME_LENGTH, check_hosted_tools, check_settings, provider_of
from toolcell.schemas.names import suggest
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import AgentSpec

MAX_RULES = 1000


def check_agent(agent: AgentSpec) -> None:
    provider_of(agent.model)
    check_settings(agent.settings)
    check_hosted_tools(agent.hosted_tools)
    names = Counter(tool.name for toolset in agent.toolsets for tool in toolset.tools)
    for name, count in names.items():
        if count > 1:
            raise UsageError(
                f"The agent has {count} tools named {name!r}. Leave one out, with without({name!r})."
            )
    if agent.output_schema is not None:
        check_output_schema(agent.output_schema)
        if OUTPUT_TOOL in names:
            raise UsageError(f"output_type needs the tool name {OUTPUT_TOOL!r} for itself. Rename your tool.")
    if agent.tool_choice == "required" and not names:
        raise UsageError(
            'tool_choice="required" needs a tool that runs in a sandbox, and the agent has none.'
        )
    if agent.tool_choice not in (choices := ["auto", "required", "none", *names]):
        raise UsageError(
            f"tool_choice cannot be {agent.tool_choice!r}. {suggest(agent.tool_choice, choices)}"
        )
    if len(agent.approval) > MAX_RULES or any(len(pattern) > MAX_NAME_LENGTH for pattern in agent.approval):
        raise UsageError(
            f"An agent may have {MAX_RULES} approval rules, of up to {MAX_NAME_LENGTH} characters each."
        )
    names.update(tool.name for code in agent.toolsets for toolset in code.calls for tool in toolset.tools)
    for pattern in agent.approval:
        # A misspelt rule would leave the tool that it was meant for unguarded.
        if pattern in agent.hosted_tools and pattern not in names:
            raise UsageError(
                f"The provider runs {pattern!r}, so no rule can hold it back. Remove the rule or the tool."
            )
        if pattern not in names and not is_pattern(pattern):
            raise UsageError(f"The approval rule for {pattern!r} names no tool. {suggest(pattern, names)}")
