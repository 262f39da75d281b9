"""The options that `run` and `submit` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from toolcell.cli.code_calls import CallFromCode
from toolcell.cli.options import Tools


@dataclass(frozen=True)
class AgentOptions:
    agent: Annotated[
        Path | None, Option("--agent", "-a", metavar="FILE", help="An agent in TOML. Flags override it.")
    ] = None
    trust_agent: Annotated[
        bool, Option("--trust-agent", help="Agree, for this command, to what that file grants and waives.")
    ] = False
    tools: Tools = None
    call_from_code: CallFromCode = False
    hosted_tools: Annotated[
        list[str] | None, Option("--hosted-tool", metavar="NAME", help="A provider's own, as web_search.")
    ] = None
    model: Annotated[
        str | None, Option("--model", "-m", metavar="PROVIDER:MODEL", help="Defaults to TOOLCELL_MODEL.")
    ] = None
    settings: Annotated[
        list[str] | None, Option("--setting", metavar="NAME=VALUE", help="For the model, as temperature=0.")
    ] = None
    text_calls: Annotated[
        bool, Option("--text-calls", help="Parse calls that a local model leaves in its text.")
    ] = False
    name: Annotated[str | None, Option(metavar="TEXT", help="The agent's name in traces.")] = None
    instructions: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None
    max_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="How often the model may be asked. Defaults to 20.")
    ] = None
    max_tokens: Annotated[int | None, Option(min=1, metavar="N", help="A job's budget in tokens.")] = None
    max_cost: Annotated[float | None, Option(metavar="DOLLARS", help="A job's budget in dollars.")] = None
    tool_choice: Annotated[
        str | None, Option(metavar="CHOICE", help="auto (the default), required, none, or a tool's name.")
    ] = None
    approval: Annotated[
        list[str] | None, Option(metavar="TOOL=RULE", help="allow, ask or deny, for a tool or a pattern.")
    ] = None
    output_schema: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON Schema that the answer must fit.")
    ] = None


@dataclass(frozen=True)
class RequestOptions:
    history: Annotated[
        Path | None, Option(metavar="FILE", help="Earlier messages in JSON, or what `run --json` printed.")
    ] = None
    images: Annotated[
        list[Path] | None, Option("--prompt-image", metavar="FILE", help="An image to show the model.")
    ] = None
    context: Annotated[
        str | None, Option(metavar="JSON", help="An object that tools can read, and the model cannot.")
    ] = None
