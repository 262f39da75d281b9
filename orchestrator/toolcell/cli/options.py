"""Options that several commands take."""

import inspect
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from toolcell.cli import console
from toolcell_proto.errors import UsageError
from toolcell_runtime.home import expand_home

if TYPE_CHECKING:
    from toolcell_proto.tools import ToolSpec

CODE = "code"
MCP_PREFIX = "mcp:"
TABLE_ROWS = 50
TOOLS_HELP = (
    "A file or a folder of tools, `code` for the code tools, a .json file of MCP servers, "
    "or `mcp:COMMAND` for one."
)


def _check_folder(folder: Path | None) -> Path | None:
    """Check --out before the work starts, so that a mistake costs nothing."""
    if folder:
        folder = expand_home(folder)
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UsageError(f"--out needs a folder that you can write, and {nearest} is not one.")
    return folder


Json = Annotated[bool, Option("--json", help="Print JSON.")]
JobId = Annotated[str, Argument(metavar="JOB", help="A job's id.", show_default=False)]
AnyJob = Annotated[str | None, Argument(metavar="[JOB]", help="A job's id.", show_default=False)]
Group = Annotated[str | None, Option(metavar="NAME", help="A group of jobs.")]
Tools = Annotated[list[str] | None, Option("--tools", "-t", metavar="PATH", help=TOOLS_HELP)]
Files = Annotated[
    list[Path] | None, Option("--file", metavar="PATH", help="A file or a folder to put in the workspace.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Save the workspace here.", callback=_check_folder)]
Env = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="An environment variable. Not a secret.")]
Image = Annotated[str | None, Option(metavar="NAME", help="The image to build the sandbox on.")]


@dataclass(frozen=True)
class ToolOptions:
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="[TOOLSET=]GRANT",
            help="network, network:HOST[:PORT], packages, secret:NAME, scope:NAME or filesystem. "
            "For one toolset only, put its name first, as in tools.py=secret:KEY.",
        ),
    ] = None
    packages: Annotated[
        list[str] | None, Option("--package", metavar="NAME", help="A package for `code` or an MCP server.")
    ] = None
    env: Env = None
    image: Image = None
    isolation: Annotated[
        Literal["process", "container"], Option(help="Give each call a new process, or a new container.")
    ] = "process"
    servers: Annotated[
        list[str] | None, Option("--server", metavar="NAME", help="Of a file's MCP servers, load only these.")
    ] = None
    share: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Let a file's MCP servers name this, although it is not in its folder."),
    ] = None
    write_back: Annotated[
        bool, Option("--write-back", help="Make MCP servers' changes to your own files, not only to copies.")
    ] = False


def check_job_or_group(job: str | None, group: str | None) -> None:
    if bool(job) == bool(group):
        raise UsageError("Give either a job's id or --group NAME.")


def parse_env(options: Iterable[str] | None) -> dict[str, str]:
    return parse_pairs(options, "--env")


def parse_pairs(options: Iterable[str] | None, flag: str, form: str = "NAME=VALUE") -> dict[str, str]:
    pairs = {}
    for option in options or ():
        name, has_value, value = option.partition("=")
        if not has_value:
            raise UsageError(f"{flag} {option[:80]!r} has no value. Write it as {form}.")
        pairs[name] = value
    return pairs


def note_unused_files(tools: Iterable["ToolSpec"]) -> None:
    """For a command that was given files, or --out."""
    if not any(tool.permissions.filesystem for tool in tools):
        console.note(
            "No tool here can see the workspace's files. Give one "
            "`permissions=Permissions(filesystem=True)`, or use the `code` tools.",
            color="yellow",
        )


def _check_text(value: object) -> None:
    """Bytes that are not UTF-8 arrive as lone surrogates, which only a path may hold."""
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and re.search(r"[\ud800-\udfff]", text) and not os.path.lexists(text):
            raise UsageError(
                f"The argument {os.fsencode(text)[:60]!r} is not UTF-8 text. If it comes from a file or a "
                "script, save it as UTF-8. If you typed it, set your terminal to UTF-8."
            )


def spread_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer needs it: each parameter that is a dataclass becomes that class's fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    spread = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, whole in own.items()
        for each in (inspect.signature(whole.annotation).parameters.values() if name in groups else [whole])
    ]

    @wraps(command)
    def gather(**values: Any) -> None:
        for value in values.values():
            _check_text(value)
        for name, group in groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in fields(group)})
        command(**values)

    vars(gather)["__signature__"] = inspect.Signature(spread)
    gather.__annotations__ = {each.name: each.annotation for each in spread}
    return gather
