"""What a job does next, given its turn. Pure.

The ledger runs a step only when no call is running and no approval is pending. So a call with no result
has not been started, and is free to start unless it was denied.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from toolcell.loop.callees import callees_of
from toolcell.loop.output import OUTPUT_INSTRUCTION, output_tool
from toolcell.loop.outside import hand_over, outside_tools
from toolcell.loop.turn import Turn
from toolcell.models.exchange import ChatRequest, OfferedTool
from toolcell_proto.calls import Call, CallResult, ErrorKind
from toolcell_proto.events import Event, Finished, ToolCalled, ToolFinished
from toolcell_proto.jobs import AgentSpec, FinishReason, JobResult, JobSpec, OutsideCall
from toolcell_proto.sessions import job_session_id
from toolcell_proto.tools import ToolsetSpec, ToolSpec

# How many sub-agents a job runs at once. The levels multiply, and the ledger must cancel a whole tree in one
# operation, so a job that is itself a sub-agent gets fewer.
MAX_PARALLEL_AGENTS = 16
MAX_PARALLEL_INNER_AGENTS = 4


@dataclass(frozen=True)
class Record:
    """Write these events and start these calls, as one."""

    events: Sequence[Event] = ()
    calls: Sequence[Call | OutsideCall] = ()

    @property
    def finishes(self) -> bool:
        return bool(self.events) and isinstance(self.events[-1], Finished)


@dataclass(frozen=True)
class Ask:
    """Answer the last reply's calls, add `prompt` if there is one, and ask the model."""

    request: ChatRequest
    prompt: str | None


class LoadedTool(NamedTuple):
    spec: ToolSpec
    toolset: ToolsetSpec | None
    """None for a tool of the caller's, or a sub-agent."""


def tools_of(agent: AgentSpec) -> dict[str, LoadedTool]:
    tools = {tool.name: LoadedTool(tool, toolset) for toolset in agent.toolsets for tool in toolset.tools}
    return tools | {tool.name: LoadedTool(tool, None) for tool in outside_tools(agent)}


def next_action(job: JobSpec, turn: Turn) -> Record | Ask | Finished:
    agent, last = job.agent, turn.last
    if turn.open_calls:
        return start_ready_calls(job, turn)
    if last.step >= agent.max_steps:
        return finish(
            turn, FinishReason.MAX_STEPS, f"There was no answer by step {last.step}. Raise max_steps."
        )
    if finished := _finish_if_spent(job, turn):
        return finished
    return Ask(_request(agent, turn), job.prompt if last.step == 0 else last.correction)


def start_ready_calls(job: JobSpec, turn: Turn) -> Record:
    """Answer the calls that a person denied, and start those that wait for no earlier call."""
    denials, allowed = [], []
    for call in turn.open_calls:
        if (decision := turn.decisions.get(call.call_id)) and not decision.approved:
            denials.append(refuse(call, ErrorKind.DENIED, decision.denial))
        else:
            allowed.append(call)
    events: list[Event] = [*denials]
    calls: list[Call | OutsideCall] = []
    for call, (tool, toolset) in _unblocked(job, allowed):
        if toolset:
            calls.append(_sandbox_call(job, call, tool, toolset))
        else:
            event, outside = hand_over(job, call)
            events.append(event)
            calls.append(outside)
    return Record(events, calls)


def tool_choice(agent: AgentSpec, turn: Turn) -> str:
    """Forcing lasts until a reply is accepted: a model forced at every step could never answer."""
    none_accepted = turn.last.corrections == turn.last.step
    return agent.tool_choice if none_accepted or agent.tool_choice == "none" else "auto"


def refuse(call: ToolCalled, kind: ErrorKind, message: str) -> ToolFinished:
    return ToolFinished(call_id=call.call_id, name=call.name, result=CallResult.failure(kind, message))


def finish(turn: Turn, reason: FinishReason, error: str | None = None, output: object = None) -> Finished:
    last = turn.last
    return Finished(
        result=JobResult(finish_reason=reason, text=last.text, output=output, usage=last.usage, error=error)
    )


def _finish_if_spent(job: JobSpec, turn: Turn) -> Finished | None:
    """A job keeps to its own budget and to those of the jobs above it. A budget covers sub-agents too."""
    for height, (budget, used) in enumerate(zip(job.budgets, turn.totals or [turn.usage], strict=False)):
        whose = " of the job that delegated this" if height else ""
        if budget.max_tokens and used.total_tokens >= budget.max_tokens:
            error = f"There was no answer in {used.total_tokens} tokens. Raise max_tokens{whose}."
            return finish(turn, FinishReason.MAX_TOKENS, error)
        if budget.max_cost and used.cost and used.cost >= budget.max_cost:
            error = f"There was no answer for ${used.cost:.6g}. Raise max_cost{whose}."
            return finish(turn, FinishReason.MAX_COST, error)
    return None


def _unblocked(job: JobSpec, calls: Sequence[ToolCalled]) -> Iterator[tuple[ToolCalled, LoadedTool]]:
    """The calls that can start now.

    A call that uses the workspace waits for earlier ones that write to it. Destructive calls keep their
    order, and so do the calls of one session.

    A started reader has its own copy of the files, so a writer waits only for readers that have not started.
    The ledger orders started calls too, but cannot know of a call that is held back here.
    Sub-agents do not wait for each other, since the ledger has their calls take turns at the files.
    """
    tools, agents = tools_of(job.agent), {each.name for each in job.agent.agents}
    after_writer = after_agent = after_destructive = False
    busy_sessions: set[str] = set()
    room_for_agents = MAX_PARALLEL_INNER_AGENTS if job.parent_id else MAX_PARALLEL_AGENTS
    for call in calls:
        tool, toolset = tools[call.name]
        filesystem, destructive = tool.permissions.filesystem, tool.permissions.destructive
        is_agent = call.name in agents
        waits = (filesystem and after_writer) or (destructive and after_destructive)
        waits = waits or (not room_for_agents if is_agent else filesystem and after_agent)
        session_id = toolset and _session_of(job, toolset)
        if not waits and session_id not in busy_sessions:
            yield call, tools[call.name]
            room_for_agents -= is_agent
        if is_agent:
            after_agent |= bool(filesystem)
        else:
            after_writer |= filesystem is True or bool(filesystem and waits)
        after_destructive |= destructive
        if session_id:
            busy_sessions.add(session_id)


def _sandbox_call(job: JobSpec, call: ToolCalled, tool: ToolSpec, toolset: ToolsetSpec) -> Call:
    workspace_id = toolset.workspace_id or toolset.session_id or job.workspace_id or job.id
    return Call(
        id=call.call_id,
        tenant=job.tenant,
        job_id=job.id,
        toolset=toolset.source,
        tool=tool,
        # From the event, not the model's text, so that what runs is exactly what was approved.
        arguments=json.dumps(call.arguments, ensure_ascii=False, separators=(",", ":")),
        grants=toolset.grants,
        context=job.context,
        workspace_id=workspace_id if tool.permissions.filesystem else None,
        session_id=_session_of(job, toolset),
        callees=callees_of(
            toolset,
            job.agent.approval,
            partial(_session_of, job),
            agent_path=job.agent_path,
            rules_above=job.rules_above,
        ),
        trace=job.trace.child(call.call_id),
    )


def _session_of(job: JobSpec, toolset: ToolsetSpec) -> str | None:
    if toolset.session_id or toolset.source.lifetime == "call":
        return toolset.session_id
    return job_session_id(job.id) if toolset.source.has_kernel else f"{job.id}.{toolset.source.id}"


def _request(agent: AgentSpec, turn: Turn) -> ChatRequest:
    """Only `tool_choice` may vary from step to step. Some models refuse their past thinking if more does."""
    tools = [
        OfferedTool(tool.name, tool.description, tool.parameters) for tool, _ in tools_of(agent).values()
    ]
    instructions, choice = agent.instructions, tool_choice(agent, turn)
    if agent.output_schema is not None:
        if choice == "none":  # The output tool is then the only one to offer.
            tools, choice = [], "auto"
        tools.append(output_tool(agent.output_schema))
        instructions = "\n\n".join(filter(None, [instructions, OUTPUT_INSTRUCTION]))
    return ChatRequest(agent.model, instructions, tools, agent.hosted_tools, choice, agent.settings)
