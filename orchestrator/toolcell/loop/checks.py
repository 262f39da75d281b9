"""Mistakes in an agent that can be found before any model is asked. It imports no SDK."""

from collections import Counter
from itertools import islice, product

from pydantic_core import to_json

from toolcell.loop.callees import tools_for_code
from toolcell.loop.output import OUTPUT_TOOL, check_output_schema
from toolcell.loop.outside import outside_tools, schema_subject
from toolcell.loop.rules import is_pattern
from toolcell.loop.validation import check_schema
from toolcell.models.specs import MAX_NAME_LENGTH, check_hosted_tools, check_settings, provider_of
from toolcell.schemas.names import suggest
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import AgentSpec
from toolcell_proto.limits import MB

MAX_RULES = 1000
MAX_AGENT_DEPTH = 4  # Levels of sub-agents beneath the agent that is submitted.
MAX_AGENTS = 200
MAX_SCHEMAS_BYTES = 2 * MB


def check_agent(agent: AgentSpec) -> None:
    """Raise UsageError for the first mistake in the agent or in any beneath it."""
    check_tree(agent)
    for _, each in agent.walk():
        _check_one(each)


def check_tree(agent: AgentSpec) -> None:
    """The limits on an agent and all beneath it, which keep the other checks quick."""
    agents = [each for _, each in islice(agent.walk(), MAX_AGENTS + 2)]
    check_agent_count(len(agents) - 1)
    if len(to_json([(each.caller_tools, each.output_schema) for each in agents])) > MAX_SCHEMAS_BYTES:
        raise UsageError(
            f"The caller's tools and output schemas of an agent and its sub-agents cannot be over "
            f"{MAX_SCHEMAS_BYTES // MB} MB together. Simplify them."
        )
    if _depth(agent) > MAX_AGENT_DEPTH:
        raise UsageError(
            f"The depth of sub-agents is limited to {MAX_AGENT_DEPTH} levels. "
            "Give the deepest agents' tools to one above them."
        )


def check_agent_count(sub_agents: int) -> None:
    if sub_agents > MAX_AGENTS:
        raise UsageError(f"An agent may have {MAX_AGENTS} sub-agents, counting theirs. Give it fewer.")


def _depth(agent: AgentSpec) -> int:
    return max((1 + _depth(each.agent) for each in agent.agents), default=0)


def _check_one(agent: AgentSpec) -> None:
    """Without its sub-agents."""
    for tool in agent.caller_tools:
        check_schema(tool.parameters, schema_subject(tool))
    provider_of(agent.model)
    check_settings(agent.settings)
    check_hosted_tools(agent.hosted_tools)
    _check_names(agent)
    if agent.output_schema is not None:
        check_output_schema(agent.output_schema)
    _check_tool_choice(agent)
    _check_rules(agent)


def _check_names(agent: AgentSpec) -> None:
    names = Counter(_offered_names(agent))
    for name, count in names.items():
        if count > 1:
            raise UsageError(
                f"The agent has {count} tools named {name!r}. Leave one out, with without({name!r}), "
                "or rename it."
            )
    if agent.output_schema is not None and OUTPUT_TOOL in names:
        raise UsageError(f"output_type needs the tool name {OUTPUT_TOOL!r} for itself. Rename your tool.")
    # A client finds a request's function and its approver by a path such as `reader/lookup`.
    for tool, sub in product(outside_tools(agent), agent.agents):
        if tool.name.startswith(f"{sub.name}/"):
            raise UsageError(
                f"{tool.name!r} would be taken for a tool of the sub-agent {sub.name!r}. Rename it."
            )


def _check_tool_choice(agent: AgentSpec) -> None:
    names = _offered_names(agent)
    if agent.tool_choice == "required" and not names:
        raise UsageError('tool_choice="required" needs a tool that is not hosted, and the agent has none.')
    if agent.tool_choice not in (choices := ["auto", "required", "none", *names]):
        raise UsageError(
            f"tool_choice cannot be {agent.tool_choice!r}. {suggest(agent.tool_choice, choices)}"
        )


def _check_rules(agent: AgentSpec) -> None:
    """A misspelt rule would leave the tool that it was meant for unguarded."""
    if len(agent.approval) > MAX_RULES or any(len(pattern) > MAX_NAME_LENGTH for pattern in agent.approval):
        raise UsageError(
            f"An agent may have {MAX_RULES} approval rules, of up to {MAX_NAME_LENGTH} characters each."
        )
    own = _callable_names(agent)
    beneath = {name for sub in agent.agents for _, each in sub.agent.walk() for name in _callable_names(each)}
    for pattern, rule in agent.approval.items():
        if pattern in own or is_pattern(pattern):
            continue
        if pattern in agent.hosted_tools:
            raise UsageError(
                f"The provider runs {pattern!r}, so no rule can hold it back. Remove the rule or the tool."
            )
        if pattern not in beneath:
            hint = suggest(pattern, sorted(own | beneath))
            raise UsageError(f"The approval rule for {pattern!r} names no tool. {hint}")
        if rule == "ask":
            raise UsageError(
                f"{pattern!r} is a sub-agent's tool, and a parent's rule can only deny it. "
                "To ask first, put the rule on the sub-agent."
            )


def _offered_names(agent: AgentSpec) -> list[str]:
    """Of the tools that the model is offered, with any repeats."""
    loaded = [tool for toolset in agent.toolsets for tool in toolset.tools]
    return [tool.name for tool in (*loaded, *outside_tools(agent))]


def _callable_names(agent: AgentSpec) -> set[str]:
    """Of the tools that the model or its code can call."""
    return {*_offered_names(agent), *(tool.name for tool in tools_for_code(agent))}
