"""Loads the tools that an agent file names, and makes its sub-agents."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from toolcell.agent import Agent, AgentTool, hosted_tool
from toolcell.cli.agent_file.reading import AgentFile
from toolcell.cli.agent_file.tables import CodeTools, ServerFile, ToolFile
from toolcell.cli.client import CommandClient
from toolcell.client.blocking import Servers, Toolset
from toolcell.client.caller_tools import caller_tool
from toolcell.client.servers import tell_apart
from toolcell.coding import code_tools
from toolcell.models.specs import to_model_spec
from toolcell_proto.jobs import ModelSpec
from toolcell_runtime.ledger.connection import run_now

T = TypeVar("T", Toolset, Servers)

_CHOICES = {"only", "without"}


@dataclass(frozen=True)
class Loader:
    client: CommandClient
    out: Path | None
    writes_back: bool
    """This and `out` are for the files of MCP servers."""

    def tools_of(self, file: AgentFile, model: ModelSpec, *, with_code: bool = True) -> list[Any]:
        """The agent's `tools`. A sub-agent that names no model gets `model`."""
        table = file.table
        tools: list[Any] = [*self._toolsets(file, "toolsets", table.toolsets)]
        if table.code_tools and with_code:
            tools.append(self._code_tools(file, table.code_tools))
        tools += map(hosted_tool, table.hosted_tools)
        for position, each in enumerate(table.caller_tools):
            with file.blaming(f"caller_tools[{position}]"):
                tools.append(caller_tool(**dict(each)))
        return tools + [self._sub_agent(each, model) for each in file.agents]

    def _sub_agent(self, file: AgentFile, parents_model: ModelSpec) -> AgentTool:
        model = to_model_spec(file.table.model or parents_model)
        tools = self.tools_of(file, model)
        with file.blaming():
            agent = Agent(model, tools=tools, **file.table.plain_arguments())
            run_now(agent.resolve(self.client.inner))  # Its mistakes are found here, where they have a place.
            return agent.as_tool(description=file.table.description)

    def _toolsets(self, file: AgentFile, key: str, entries: Sequence[ToolFile | ServerFile]) -> list[Toolset]:
        toolsets: list[Toolset] = []
        for position, entry in enumerate(entries):
            with file.blaming(f"{key}[{position}]"):
                options = _given(entry, but={"servers", *_CHOICES})
                if isinstance(entry, ServerFile):
                    servers = self.client.load_mcp_config(only=entry.servers, **options)
                    self.client.server_files.add(servers, self.out, self.writes_back)
                    toolsets += _narrow(servers, entry)
                else:
                    toolsets.append(_narrow(self.client.load(**options), entry))
        return [Toolset(each) for each in tell_apart([each.inner for each in toolsets])]

    def _code_tools(self, file: AgentFile, table: CodeTools) -> Toolset:
        calls = self._toolsets(file, "code_tools.calls", table.calls)
        with file.blaming("code_tools"):
            tools = code_tools(calls=calls, **_given(table, but={"calls", "isolation", *_CHOICES}))
            return _narrow(self.client.load(tools.as_session(), isolation=table.isolation), table)


def _given(table: BaseModel, but: set[str]) -> dict[str, Any]:
    return {key: getattr(table, key) for key in table.model_fields_set - but}


def _narrow(tools: T, choice: ToolFile | ServerFile | CodeTools) -> T:
    tools = tools if choice.only is None else tools.only(*choice.only)
    return tools.without(*choice.without) if choice.without else tools
