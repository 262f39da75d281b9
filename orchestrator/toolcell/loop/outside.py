"""The calls that take no sandbox: those of the caller's tools, and of sub-agents. Pure."""

from toolcell_proto.events import AgentStarted, ToolCalled, ToolRequested
from toolcell_proto.jobs import AgentSpec, JobSpec, OutsideCall, SubAgent
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import ToolSpec

_PROMPT = {
    "type": "string",
    "minLength": 1,
    "description": "The task, with all that it needs. The agent sees nothing else of this conversation.",
}
_PARAMETERS = {
    "type": "object",
    "properties": {"prompt": _PROMPT},
    "required": ["prompt"],
    "additionalProperties": False,
}


def outside_tools(agent: AgentSpec) -> list[ToolSpec]:
    return [*agent.caller_tools, *map(_as_tool, agent.agents)]


def schema_subject(tool: ToolSpec) -> str:
    return f"The schema of {tool.name}"


def hand_over(job: JobSpec, call: ToolCalled) -> tuple[ToolRequested | AgentStarted, OutsideCall]:
    id, name = call.call_id, call.name
    agent = next((each.agent for each in job.agent.agents if each.name == name), None)
    if agent is None:
        request = ToolRequested(call_id=id, name=name, arguments=call.arguments, agent=job.agent_path)
        return request, OutsideCall(id=id, name=name)
    child = _sub_job(job, call, agent)
    return AgentStarted(call_id=id, name=name, job_id=child.id), OutsideCall(id=id, name=name, job=child)


def _as_tool(sub: SubAgent) -> ToolSpec:
    """It has the widest access to the workspace that any of its tools has, so a batch orders it as one."""
    uses = {tool.permissions.filesystem for toolset in sub.agent.all_toolsets for tool in toolset.tools}
    permissions = Permissions(filesystem=True if True in uses else "read" if "read" in uses else False)
    return ToolSpec(
        name=sub.name, description=sub.description, parameters=_PARAMETERS, permissions=permissions
    )


def _sub_job(parent: JobSpec, call: ToolCalled, agent: AgentSpec) -> JobSpec:
    trace = parent.trace.child(call.call_id).child("agent")
    # From the trace, so that a repeated step gives the same id. The parent's id would not do: a later job
    # with the same key has it too.
    id = trace.span_id + trace.trace_id[-4:]
    return JobSpec(
        id=id,
        tenant=parent.tenant,
        agent=agent,
        prompt=call.arguments["prompt"],
        context=parent.context,
        group=parent.group,
        conversation_id=id,
        parent_id=parent.id,
        agent_path=f"{parent.agent_path}/{call.name}" if parent.agent_path else call.name,
        workspace_id=parent.workspace_id or parent.id,
        budgets_above=parent.budgets,
        rules_above=(parent.agent.approval, *parent.rules_above),
        trace=trace,
    )
