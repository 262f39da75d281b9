"""The tables of an agent file. Those that the HTTP API has too are its bodies, with paths in place of ids.

A key has the name of the Python parameter that it stands for. One that is left out is not passed on, so the
defaults are Python's. Validating needs the file's folder as its context.
"""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
)

from toolcell.cli.inputs import read_json, read_text
from toolcell.cli.options import CODE, MCP_PREFIX
from toolcell.cli.servers import is_config
from toolcell.models.local import TextCalls
from toolcell.models.specs import check_hosted_tools, check_settings, to_model_spec
from toolcell.server import bodies
from toolcell_proto.errors import UsageError
from toolcell_proto.grants import parse_grants
from toolcell_proto.jobs import ModelSpec
from toolcell_proto.tools import Isolation
from toolcell_runtime.bundles.environment import check_env
from toolcell_runtime.home import expand_home


def checked(check: Any) -> AfterValidator:
    """Runs one of the checks that Python's callers get, so that its message gains a place in the file."""

    def validate(value: Any) -> Any:
        try:
            check(value)
        except UsageError as error:
            raise ValueError(str(error)) from None
        return value

    return AfterValidator(validate)


def _locate(text: object, info: ValidationInfo) -> Path:
    if not (isinstance(text, str) and text and "\0" not in text):
        raise ValueError("Give a path, in quotes.")
    path = Path(str(info.context), expand_home(text))
    if os.path.exists(path):  # noqa: PTH110 (Path raises for a name that is too long)
        return path
    if text == CODE:
        raise ValueError("For the code tools, write a [code_tools] table.")
    if text.startswith(MCP_PREFIX):
        raise ValueError("Put the server's command in a .json file of `mcpServers`, and name that file.")
    raise ValueError(f"There is no {path!s:.300}. A path starts from the agent file's own folder.")


LocalPath = Annotated[Path, BeforeValidator(_locate)]
Grants = Annotated[list[str], checked(parse_grants)]
ModelName = Annotated[str, checked(to_model_spec)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NamedModel(_Table):
    name: ModelName
    text_calls: bool = False
    format: str | None = None
    starts_in_reasoning: bool = False

    @property
    def spec(self) -> ModelSpec:
        if self.text_calls:
            return TextCalls(self.name, self.format, self.starts_in_reasoning).spec
        if self.format or self.starts_in_reasoning:
            raise UsageError("`format` and `starts_in_reasoning` need `text_calls = true`.")
        return to_model_spec(self.name)


class Script(bodies.Script):
    @field_validator("steps", mode="before")
    @classmethod
    def _as_lists(cls, steps: Any) -> Any:
        """A step of one text or one call needs no list."""
        is_list = isinstance(steps, list)
        return [step if isinstance(step, list) else [step] for step in steps] if is_list else steps

    @property
    def spec(self) -> ModelSpec:
        return self.as_model().spec


def _kind_of_model(value: Any) -> str:
    return "<name>" if not isinstance(value, dict) else "<script>" if "steps" in value else "<named>"


Model = Annotated[
    Annotated[ModelName, Tag("<name>")]
    | Annotated[NamedModel, checked(to_model_spec), Tag("<named>")]
    | Annotated[Script, checked(to_model_spec), Tag("<script>")],
    Discriminator(_kind_of_model),
]


class _Tools(_Table):
    path: LocalPath
    only: list[str] | None = None
    without: list[str] = []
    env: Annotated[dict[str, str], checked(check_env)] = {}
    image: str | None = None
    isolation: Isolation = "process"


class ToolFile(_Tools):
    """For `client.load`."""

    allow: Grants = []
    preload: bool = False


class ServerFile(_Tools):
    """For `client.load_mcp_config`, whose own `only` is called `servers` here."""

    allow: dict[str, Grants] = {}
    servers: list[str] | None = None
    share: list[LocalPath] = []
    dependencies: list[str] = []
    timeout: float | None = None
    memory: int | str | None = None


def _kind_of_tools(value: Any) -> str:
    return "<servers>" if isinstance(value, dict) and is_config(str(value.get("path"))) else "<tools>"


Tools = Annotated[
    Annotated[ToolFile, Tag("<tools>")] | Annotated[ServerFile, Tag("<servers>")],
    Discriminator(_kind_of_tools),
    BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value),
]


class CodeTools(bodies.CodeTools):
    allow: Grants = Field(default=[])
    calls: list[Tools] = Field(default=[])  # type: ignore[assignment]
    isolation: Isolation = "process"
    only: list[str] | None = None
    without: list[str] = Field(default=[])


class AgentInFile(_Table):
    """A sub-agent that has a file of its own."""

    file: LocalPath
    name: str | None = None
    description: str | None = None


def _kind_of_agent(value: Any) -> str:
    return "<file>" if isinstance(value, dict) and "file" in value else "<inline>"


SubAgent = Annotated[
    Annotated["AgentTable", Tag("<inline>")] | Annotated[AgentInFile, Tag("<file>")],
    Discriminator(_kind_of_agent),
    BeforeValidator(lambda value: {"file": value} if isinstance(value, str) else value),
]


class AgentTable(bodies.AgentFields):
    model: Model | None = None  # type: ignore[assignment]
    description: str | None = None
    """What a parent's model is told of this agent."""
    instructions_file: LocalPath | None = None
    output_schema_file: LocalPath | None = None
    toolsets: list[Tools] = Field(default=[])  # type: ignore[assignment]
    code_tools: CodeTools | None = None
    hosted_tools: Annotated[list[str], checked(check_hosted_tools)] = Field(default=[])
    settings: Annotated[dict[str, Any], checked(check_settings)] = Field(default={})
    agents: list[SubAgent] = Field(default=[])  # type: ignore[assignment]

    @field_validator("instructions_file", "output_schema_file")
    @classmethod
    def _not_both(cls, path: Path, info: ValidationInfo) -> Path:
        if info.data.get(key := str(info.field_name).removesuffix("_file")) is not None:
            raise ValueError(f"The agent has `{key}` too. Leave one out.")
        return path

    @property
    def all_tools(self) -> list[ToolFile | ServerFile]:
        return [*self.toolsets, *(self.code_tools.calls if self.code_tools else ())]

    def plain_arguments(self) -> dict[str, Any]:
        """The arguments of `Agent`, except its model and its tools."""
        names = {"name", "max_steps", "max_tokens", "max_cost", "tool_choice", "approval", "settings"}
        instructions, schema = self.instructions_file, self.output_schema_file
        return {name: getattr(self, name) for name in names} | {
            "instructions": read_text(instructions) if instructions else self.instructions,
            "output_type": read_json(schema, dict) if schema else self.output_schema,
        }
