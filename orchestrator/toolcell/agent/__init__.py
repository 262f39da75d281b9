"""An agent: a model, its tools and its limits. It holds no state of any run, so it can be reused."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from toolcell.agent.deadline import Deadline
from toolcell.agent.output_checks import python_only_check, schema_for_sub_agent
from toolcell.agent.run import Run
from toolcell.agent.toolsets import gather_toolsets
from toolcell.client.blocking import Client, Job, Toolset
from toolcell.client.caller_tools import Callbacks, CallerTool
from toolcell.client.checks import Prompt
from toolcell.client.client import AsyncClient
from toolcell.client.job import OnApproval
from toolcell.client.services import Archive
from toolcell.client.toolset import AsyncToolset
from toolcell.coding import CodeTools
from toolcell.loop.checks import check_agent, check_tree
from toolcell.loop.rules import check_model_allowed
from toolcell.models.specs import HasSpec, check_hosted_tools, to_model_spec
from toolcell_proto.errors import UsageError
from toolcell_proto.fields import check_fields
from toolcell_proto.grants import describe_missing, parse_grants
from toolcell_proto.jobs import AgentSpec, ApprovalRule, JobResult, ModelSpec, SubAgent
from toolcell_proto.tools import ToolSpec

DEFAULT_NAME = "agent"


@dataclass(frozen=True)
class HostedTool:
    name: str


def hosted_tool(name: str) -> HostedTool:
    """A tool that the model's provider runs on its own side, such as `web_search`."""
    check_hosted_tools([name])
    return HostedTool(name)


@dataclass(frozen=True)
class AgentTool:
    """What `agent.as_tool` makes."""

    agent: "Agent"
    name: str
    description: str
    output_schema: dict[str, Any] | None = field(default=None, compare=False)
    """If it is set, it replaces the agent's own."""

    @property
    def callbacks(self) -> Callbacks:
        return self.agent.callbacks.beneath(self.name, self.agent.on_approval)

    def as_spec(self, agent: AgentSpec) -> SubAgent:
        update: dict[str, Any] = {"name": self.name} if agent.name == DEFAULT_NAME else {}
        if self.output_schema is not None:
            update["output_schema"] = self.output_schema
        return SubAgent(name=self.name, description=self.description, agent=agent.model_copy(update=update))


class Agent:
    """`tools` are toolsets, `@tool` functions, sub-agents, `code_tools`, `hosted_tool` and `caller_tool`.

    `allow` grants permissions to the functions among them; a toolset has the grants that it was loaded with.
    The code tools have an `allow` of their own, and take only `packages` from this one.
    `output_type` is a type, or a JSON Schema, that the final answer must fit.
    `client` is where `run` submits. Without it, that is the client that loaded the agent's toolsets,
    or else one that the agent starts for itself.
    """

    def __init__(
        self,
        model: str | ModelSpec | HasSpec,
        *,
        instructions: str | None = None,
        tools: Iterable[Any] | None = None,
        allow: Iterable[str] = (),
        max_steps: int = 20,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        tool_choice: str = "auto",
        approval: Mapping[str, ApprovalRule] | None = None,
        on_approval: OnApproval | None = None,
        output_type: Any = None,
        settings: Mapping[str, Any] | None = None,
        name: str = DEFAULT_NAME,
        client: Client | None = None,
    ) -> None:
        tools = () if tools is None else tools
        tools = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]
        # What `load_mcp_config` returns stands for one toolset for each server.
        tools = [each for item in tools for each in (item if hasattr(item, "write_back") else [item])]
        self._tools = [item for item in tools if not isinstance(item, HostedTool | CallerTool | AgentTool)]
        self._given_tools = tools
        self._agents = [item for item in tools if isinstance(item, AgentTool)]
        self._allow = parse_grants(allow)
        if self._allow and all(isinstance(item, Toolset | AsyncToolset) for item in self._tools):
            raise UsageError(
                "The agent's allow= is for its functions, and it has none. "
                "Grant a toolset its permissions as you load it: client.load(path, allow=[...])."
            )
        if on_approval is not None and not callable(on_approval):
            raise UsageError(
                "on_approval is a function. To approve every call, pass approval={'*': 'allow'}."
            )
        if client is not None and not isinstance(client, Client):
            raise UsageError(
                "client= takes a Client. With an AsyncClient, use `await client.submit(agent, ...)`."
            )
        self._given_client = client
        self._own_client: Client | None = None
        self._starting = threading.Lock()
        self.on_approval = on_approval
        self.output_type = None if isinstance(output_type, Mapping) else output_type
        try:
            self._spec = AgentSpec(
                model=to_model_spec(model),
                name=name,
                instructions=instructions,
                hosted_tools=tuple(item.name for item in tools if isinstance(item, HostedTool)),
                caller_tools=tuple(item.spec for item in tools if isinstance(item, CallerTool)),
                max_steps=max_steps,
                max_tokens=max_tokens,
                max_cost=max_cost,
                tool_choice=tool_choice,
                approval=approval or {},
                output_schema=_schema_of(output_type),
                settings=settings or {},
            )
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise UsageError(
                f"The agent's {where} cannot be {fault['input']!r:.200}. {fault['msg']}."
            ) from None
        check_fields("agent", self._spec)
        # The sub-agents' toolsets are left out until `resolve` has loaded them.
        outlines = tuple(each.as_spec(each.agent._spec) for each in self._agents)
        self._spec = self._spec.model_copy(update={"agents": outlines})

    def run(self, prompt: Prompt, *, timeout: float | None = None, **options: Any) -> JobResult:
        """Run a job to its end. `options` are those of `client.submit`. Ctrl-C cancels the job.

        So does the end of `timeout` seconds, which raises TimeoutError.
        """
        return self.stream(prompt, timeout=timeout, **options).result()

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Any) -> Run:
        """Start a job, to iterate over its events. Leaving the loop early cancels it."""
        deadline = Deadline(timeout)
        with deadline.while_submitting(self.client) as client:
            return Run(client.submit(self, prompt, **options), deadline, self)

    def conversation(self) -> "Conversation":
        return Conversation(self)

    def as_tool(self, name: str | None = None, description: str | None = None) -> AgentTool:
        """This agent as a tool of another. Each call is a job of its own, which is given only a `prompt`."""
        name = self._spec.name if name is None else name
        description = f"Hand a task to the agent {name}." if description is None else description
        try:
            check_fields("sub-agent", ToolSpec(name=name, description=description))
        except ValidationError:
            raise UsageError(
                f"A sub-agent cannot have the name {name!r:.200} and that description. A name is up to 128 "
                "letters, digits, '_' and '-', and a description is a text."
            ) from None
        if self.output_type in (None, str):
            return AgentTool(self, name, description)
        if check := python_only_check(self.output_type):
            raise UsageError(
                f"The output_type of {name} has {check}, which only Python can check, and a sub-agent's "
                "output never reaches this process. Use plain types and bounds, or to do without that check, "
                "pass output_type=TypeAdapter(YourType).json_schema()."
            )
        return AgentTool(self, name, description, schema_for_sub_agent(self.output_type))

    @property
    def callbacks(self) -> Callbacks:
        return Callbacks.of(self._given_tools)

    @property
    def client(self) -> Client:
        """Where `run` submits."""
        if self._given_client:
            return self._given_client
        if loaded := next((item for item in self._all_tools() if isinstance(item, Toolset)), None):
            return Client.over(loaded.inner.services)
        with self._starting:
            if self._own_client is None:
                self._own_client = Client()
                weakref.finalize(self, self._own_client.close)
            return self._own_client

    async def resolve(self, client: AsyncClient) -> tuple[AgentSpec, list[Archive]]:
        """The agent as the ledger stores it, and the code that it needs. Raises if it could not run."""
        spec, archives = await self._load(client)
        await client.services.offload(check_agent, spec)  # Checking a schema can be slow.
        tenant = client.services.ledger.tenant
        # With no limit here, the orchestrators may still have one. They check in any case.
        if (allowed := client.services.settings.ceiling_for(tenant).models) != ("*",):
            for _, agent in spec.walk():
                check_model_allowed(agent.model.name, tenant, allowed)
        return spec, archives

    async def _load(self, client: AsyncClient) -> tuple[AgentSpec, list[Archive]]:
        check_tree(self._spec)
        toolsets = await gather_toolsets(client, self._tools, self._allow)
        for toolset in toolsets:
            for tool in toolset.tools:
                if refusal := describe_missing(tool, toolset.spec.grants):
                    raise UsageError(refusal)
        agents, archives = [], [toolset.archive for toolset in toolsets if toolset.archive]
        for each in self._agents:
            spec, its_archives = await each.agent._load(client)
            agents.append(each.as_spec(spec))
            archives += its_archives
        parts = {"toolsets": tuple(toolset.spec for toolset in toolsets), "agents": tuple(agents)}
        return self._spec.model_copy(update=parts), archives

    def _all_tools(self) -> Iterator[Any]:
        """The sandboxed tools of the agent and its sub-agents. Code tools stand for those that they call."""
        check_tree(self._spec)
        for item in self._tools:
            yield from item.calls if isinstance(item, CodeTools) else [item]
        for each in self._agents:
            yield from each.agent._all_tools()


class Conversation:
    """Runs of one agent, each of which continues the messages and the workspace of the last."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.job: Job | None = None
        """The latest job."""

    def run(self, prompt: Prompt, **options: Any) -> JobResult:
        """`options` are those of `Agent.run`."""
        return self.stream(prompt, **options).result()

    def stream(self, prompt: Prompt, **options: Any) -> Run:
        run = self._agent.stream(prompt, **{"after": self.job, **options})
        self.job = run.job
        return run


def _schema_of(output_type: Any) -> dict[str, Any] | None:
    if output_type is None or output_type is str:
        return None
    if isinstance(output_type, Mapping):
        return dict(output_type)
    try:
        return TypeAdapter(output_type).json_schema()
    except PydanticUserError:
        raise UsageError(
            f"output_type {output_type!r} has no JSON Schema. Use a pydantic model or a plain type."
        ) from None
