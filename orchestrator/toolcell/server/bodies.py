"""What requests hold. No field names a host's path, a key or an endpoint, and unknown fields are refused."""

from base64 import b64decode
from typing import Annotated, Any, Self

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from toolcell.client.checks import MAX_PROMPT_PARTS, Prompt
from toolcell.client.client import AsyncClient
from toolcell.coding.toolset.choices import DISK_BYTES, MEMORY_BYTES, TIMEOUT_SECONDS
from toolcell.loop.checks import MAX_AGENTS
from toolcell.models.script import MAX_PARTS, ScriptedModel
from toolcell.server.limits import MAX_SCRIPT_STEPS
from toolcell.server.scopes import check_body
from toolcell_proto.calls import Image
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ApprovalRule
from toolcell_proto.limits import MAX_DEPENDENCIES, MAX_TOOLS, MB
from toolcell_proto.tools import APPROVAL_SECONDS, Isolation

_MAX_FIELDS = 100

_Seconds = Annotated[float, Field(gt=0, le=10**10, strict=True)]
_Variables = Annotated[dict[str, str], Field(fail_fast=True)]


class _Body(BaseModel):
    """Each validation error takes a kilobyte of memory, so every collection is bounded or fails fast."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _limit_fields(cls, data: Any) -> Any:
        if isinstance(data, dict) and len(data) > _MAX_FIELDS:
            raise ValueError("it has too many fields")
        return data

    @model_validator(mode="after")
    def _check_scopes(self) -> Self:
        check_body(self)
        return self


class NewToolset(_Body):
    file: UploadFile
    """A .py file, or a zip, tar or tar.gz of a folder."""
    allow: list[str] = Field([], max_length=1000)
    """Grants, such as `network:api.example.com`. The tenant's ceiling still holds."""
    env: list[Annotated[str, Field(pattern="=")]] = Field([], max_length=1000)
    """Configuration that is not secret, each as `NAME=VALUE`."""
    image: str | None = Field(None, max_length=512)
    """One of the images that the operator allows."""
    isolation: Isolation = "process"
    preload: bool = False


class NewWorkspace(_Body):
    files: list[UploadFile] = []
    """Each part's file name is its path in the workspace."""


class NewCall(_Body):
    tool: str
    arguments: dict[str, Any] | str = {}
    """An object, or a model's JSON text."""
    workspace: str | None = None
    """The id of a workspace, for a tool that uses files."""
    context: dict[str, Any] = {}
    approved: bool = Field(False, strict=True)
    """A person has agreed, for a tool that asks for that."""


class ScriptedCall(_Body):
    tool: str
    arguments: dict[str, Any] | str = {}


class Script(_Body):
    """A model that needs no key, for tests. It gives one step for each request."""

    steps: list[Annotated[list[str | ScriptedCall], Field(max_length=MAX_PARTS, fail_fast=True)]] = Field(
        min_length=1, max_length=MAX_SCRIPT_STEPS, fail_fast=True
    )
    delay: float = Field(0, ge=0, le=60)
    """The seconds that each reply takes."""

    def as_model(self) -> ScriptedModel:
        steps = (
            [part if isinstance(part, str) else (part.tool, part.arguments) for part in step]
            for step in self.steps
        )
        return ScriptedModel(*steps, delay=self.delay)


class CodeTools(_Body):
    packages: list[Annotated[str, Field(max_length=512)]] = Field([], max_length=MAX_DEPENDENCIES)
    """What the code can import, such as `pandas>=2`."""
    allow: list[str] = Field([], max_length=1000)
    """`network`, `network:HOST[:PORT]` or `packages`. The tenant's ceiling still holds."""
    env: _Variables = {}
    """The code can read these, so they are not for secrets."""
    image: str | None = Field(None, max_length=512)
    """One of the images that the operator allows."""
    calls: list[str] = Field([], max_length=100)
    """The ids of toolsets, whose tools the code can call as Python functions."""
    approval_timeout: _Seconds = APPROVAL_SECONDS
    """Seconds for which one of those calls waits for approval. Outside a job, it is denied at once."""
    timeout: _Seconds = TIMEOUT_SECONDS
    """Seconds for one call."""
    memory: StrictInt | str = MEMORY_BYTES
    """Bytes, or a size such as `512MB`."""
    disk: StrictInt | str = DISK_BYTES
    """The most that the workspace may hold."""

    async def as_options(self, client: AsyncClient) -> dict[str, Any]:
        """Those of `code_tools`."""
        toolsets = [await client.toolset(id) for id in self.calls]
        return self.model_dump(include=set(CodeTools.model_fields)) | {"calls": toolsets}


class NewSession(CodeTools):
    workspace: str | None = None
    """The id of a workspace. The session starts with a copy of its files."""


class NewCell(_Body):
    code: str
    timeout: _Seconds | None = None
    """At most the session's own."""


class NewCommand(_Body):
    command: str | Annotated[list[str], Field(fail_fast=True)]
    """A string for bash, or a program and its arguments."""
    stdin: str | None = None
    stdin_base64: str | None = None
    """In place of `stdin`, for what is not text."""
    env: _Variables = {}
    cwd: str | None = None
    timeout: _Seconds | None = None
    """At most the session's own."""
    max_output_bytes: int = Field(4 * MB, ge=1, le=10**10)
    """A longer stream loses its middle, and the output then has `cut_bytes`."""

    def arguments(self) -> dict[str, Any]:
        """For `session.run_shell`."""
        arguments = self.model_dump(exclude={"stdin_base64"})
        if self.stdin_base64 is None:
            return arguments
        if self.stdin is not None:
            raise UsageError("Give stdin or stdin_base64, and not both.")
        return arguments | {"stdin": _decode("stdin_base64", self.stdin_base64)}


class PromptImage(_Body):
    data: str
    """A PNG, JPEG, GIF or WebP file, in base64."""
    media_type: str | None = Field(None, max_length=100)
    """The file's own header decides."""

    def as_image(self) -> Image:
        return Image(data=_decode("An image's data", self.data))


class CallerTool(_Body):
    """Each call waits until it is answered."""

    name: str
    description: str = ""
    json_schema: dict[str, Any] | None = None
    """Of its arguments. Left out, it has none."""


class AgentFields(_Body):
    model: str | Script | None = Field(None, examples=["google:gemini-3.8-flash"])
    """Left out, it is the server's TOOLCELL_MODEL."""
    name: str = Field("agent", max_length=100)
    """The agent's name in traces."""
    instructions: str | None = None
    toolsets: list[str] = Field([], max_length=100)
    """The ids of uploaded toolsets."""
    hosted_tools: list[str] = Field([], max_length=100)
    code_tools: CodeTools | None = None
    """Adds the tools with which the model runs code."""
    max_steps: int = Field(20, ge=1, le=10**6)
    max_tokens: int | None = Field(None, ge=1, le=10**15)
    max_cost: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """In US dollars."""
    tool_choice: str = "auto"
    approval: dict[str, ApprovalRule] = Field({}, fail_fast=True)
    output_schema: dict[str, Any] | None = None
    settings: dict[str, Any] = {}
    """For the model, such as `temperature`."""
    caller_tools: list[CallerTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    agents: list["SubAgent"] = Field([], max_length=MAX_AGENTS, fail_fast=True)
    """Sub-agents, each of which the model sees as a tool."""

    @property
    def size(self) -> int:
        return 1 + sum(each.size for each in self.agents)


class SubAgent(AgentFields):
    name: str = Field(max_length=100)
    """The tool's name."""
    description: str | None = None


class NewJob(AgentFields):
    prompt: (
        Annotated[str, Field(min_length=1)]
        | Annotated[list[str | PromptImage], Field(max_length=MAX_PROMPT_PARTS, fail_fast=True)]
    )
    """A text, or texts and images in order."""
    history: list[Any] | None = None
    """Earlier messages: those of a job's result, or each with a `role` and `content`."""
    workspace: str | None = None
    """The id of a workspace. The job starts with a copy of its files."""
    context: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    """Your own fields, for exports. Neither the model nor a tool sees them."""
    after: str | None = None
    """A finished job, whose messages and files this one continues."""
    group: str | None = None

    def as_prompt(self) -> Prompt:
        if isinstance(self.prompt, str):
            return self.prompt
        return [part if isinstance(part, str) else part.as_image() for part in self.prompt]


class Answer(_Body):
    output: Any = None
    error: str | None = None
    """In place of an output: why there is none, for the model."""
    images: list[PromptImage] = Field([], max_length=100, fail_fast=True)


class Denial(_Body):
    reason: str | None = Field(None, max_length=2000)
    """The model is told this."""


def _decode(subject: str, text: str) -> bytes:
    try:
        return b64decode(text, altchars="-_", validate=True)
    except ValueError as error:
        raise UsageError(f"{subject} is not base64: {error}.") from None
