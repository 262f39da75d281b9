"""The flag that lets a model call a command's tools from its code."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from toolcell.cli.options import CODE, ToolOptions
from toolcell_proto.errors import UsageError

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient
    from toolcell.client.blocking import Toolset

CallFromCode = Annotated[
    bool,
    Option(
        "--call-from-code",
        help="Offer the other tools only as Python functions, which the code of `--tools code` can call.",
    ),
]


def check_paths(paths: Sequence[str]) -> None:
    if CODE not in paths or set(paths) == {CODE}:
        raise UsageError(
            "--call-from-code needs the code tools, and tools for them to call: --tools code --tools tools.py"
        )


def load_code_with_calls(
    client: "CommandClient", paths: Sequence[str], options: ToolOptions, out: Path | None = None
) -> "Toolset":
    """The code tools as a session, whose cells can call the tools of the other paths."""
    from toolcell.coding import code_tools

    check_paths(paths)
    toolsets = client.load_tools(paths, options, as_session=True, out=out)
    code = next(each.inner.spec for each in toolsets if each.inner.spec.source.has_kernel)
    others = [each for each in toolsets if not each.inner.spec.source.has_kernel]
    tools = code_tools(options.packages or (), allow=code.grants, env=code.source.env, calls=others)
    return client.load(tools.as_session(), image=options.image, isolation=options.isolation)
