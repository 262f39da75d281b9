"""An agent: a model, its tools and its limits. It holds no state of any run, so it can be reused."""

import logging
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from toolcell.agent.toolsets import gather_toolsets
from toolcell.client.blocking import Client, Job, Toolset
from toolcell.client.checks import Prompt
from toolcell.client.client import AsyncClient
from toolcell.client.job import OnApproval
from toolcell.client.services import Archive
from toolcell.client.toolset import AsyncToolset
from toolcell.coding import CodeTools
from toolcell.loop.checks import check_agent
from toolcell.models.specs import HasSpec, check_hosted_tools, to_model_spec
from toolcell_proto.errors import UsageError
from toolcell_proto.events import ApprovalRequested, Event
from toolcell_proto.fields import check_fields
from toolcell_proto.grants import describe_missing, parse_grants
from toolcell_proto.jobs import AgentSpec, ApprovalRule, JobResult, ModelSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostedTool:
    name: str


def hosted_tool(name: str) -> HostedTool:
    """A tool that the model's provider runs on its own side, such as `web_search`."""
    check_hosted_tools([name])
    return HostedTool(name)


class Agent:
    """`tools` are toolsets, decorated functions, `hosted_tool(...)` and `code_tools(...)`.

    `allow` grants permissions to the functions among them; a toolset has the grants that it was loaded with.
    The code tools have an `allow` of their own, and take only `packages` from this one.
    `output_type` is a type, or a JSON Schema, that the final answer must fit.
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
        name: str = "agent",
    ) -> None:
        tools = () if tools is None else tools
        tools = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]
        # The servers of an `mcpServers` file are several toolsets.
        tools = [each for item in tools for each in (item if hasattr(item, "write_back") else [item])]
        self._tools = [item for item in tools if not isinstance(item, HostedTool)]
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

    def run(self, prompt: Prompt, **options: Any) -> JobResult:
        """Run a job to its end. `options` are those of `client.submit`. Ctrl-C cancels the job."""
        return self.stream(prompt, **options).result()

    def stream(self, prompt: Prompt, **options: Any) -> "Run":
        """Start a job, to iterate over its events. Leaving the loop early cancels it."""
        return Run(self, self.client.submit(self, prompt, **options))

    def conversation(self) -> "Conversation":
        return Conversation(self)

    @property
    def client(self) -> Client:
        """Where `run` submits: to the client that loaded the agent's toolsets, or else to one of its own."""
        callees = [each for item in self._tools if isinstance(item, CodeTools) for each in item.calls]
        if loaded := next((item for item in (*self._tools, *callees) if isinstance(item, Toolset)), None):
            return Client.over(loaded.inner.services)
        with self._starting:
            if self._own_client is None:
                self._own_client = Client()
                weakref.finalize(self, self._own_client.close)
            return self._own_client

    async def resolve(self, client: AsyncClient) -> tuple[AgentSpec, list[Archive]]:
        """The agent as the ledger stores it, and the code that it needs. Raises if it could not run."""
        toolsets = await gather_toolsets(client, self._tools, self._allow)
        for toolset in toolsets:
            for tool in toolset.tools:
                if refusal := describe_missing(tool, toolset.spec.grants):
                    raise UsageError(refusal)
        spec = self._spec.model_copy(update={"toolsets": tuple(toolset.spec for toolset in toolsets)})
        await client.services.offload(check_agent, spec)  # Checking an output schema can be slow.
        return spec, [toolset.archive for toolset in toolsets if toolset.archive]


class Run(AbstractContextManager["Run"]):
    """A job that someone is following, and that is cancelled if they stop."""

    def __init__(self, agent: Agent, job: Job) -> None:
        self._agent = agent  # Kept alive, because its client and embedded stack end with it.
        self.job = job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Event]:
        try:
            yield from self.job.events()
        except BaseException:
            self.cancel()
            raise

    def result(self) -> JobResult:
        for event in self:
            if isinstance(event, ApprovalRequested) and not self.job.inner.on_approval and self.job.pending:
                log.warning("%s waits for on_approval= or `toolcell approve %s`.", event.name, event.call_id)
        return self.job.result()

    def cancel(self) -> None:
        self.job.cancel()


class Conversation:
    """Runs of one agent, each of which continues the messages and the workspace of the last."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.job: Job | None = None
        """The latest job."""

    def run(self, prompt: Prompt, **options: Any) -> JobResult:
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
