"""Options that several commands take, and what they open."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from toolcell.cli import console

if TYPE_CHECKING:
    from toolcell.client.blocking import Client, Toolset

TOOLS_HELP = "A file or a folder of tools, `code` for the code tools, or `mcp:COMMAND` for an MCP server."

Json = Annotated[bool, Option("--json", help="Print JSON.")]
JobId = Annotated[str, Argument(metavar="JOB", help="A job's id.", show_default=False)]
Allow = Annotated[
    list[str] | None,
    Option(metavar="GRANT", help="network, network:HOST[:PORT], secret:NAME, scope:NAME or filesystem."),
]
Packages = Annotated[
    list[str] | None, Option("--package", metavar="PACKAGE", help="A package for `code` or an MCP server.")
]
Image = Annotated[str | None, Option(metavar="NAME", help="The image to build the sandbox on.")]
Isolation = Annotated[
    Literal["process", "container"], Option(help="Give each call a new process, or a new container.")
]
Files = Annotated[
    list[Path] | None, Option("--file", metavar="PATH", help="A file or a folder to put in the workspace.")
]
Out = Annotated[Path | None, Option(metavar="DIR", help="Save the workspace here afterwards.")]


@contextmanager
def open_client(*, runs_jobs: bool = True) -> Iterator["Client"]:
    """A client that shows progress. Without `runs_jobs`, an embedded stack leaves its jobs in the queue."""
    from toolcell.client.blocking import Client

    with Client(on_waiting=console.progress.show) as client:
        try:
            yield Client.over(replace(client.inner.backend, runs_jobs=runs_jobs))
        finally:
            console.end_line()


def load_tools(
    client: "Client",
    name: str,
    allow: Sequence[str] | None = None,
    packages: Sequence[str] | None = None,
    image: str | None = None,
    isolation: Literal["process", "container"] = "process",
) -> "Toolset":
    allow, packages = allow or (), packages or ()
    if name == "code":
        from toolcell.coding import code_tools

        source, archive = code_tools(packages=packages).pack()
        source = source.model_copy(update={"image": image, "isolation": isolation})
        return client.load_bundle(source, archive, allow=allow)
    if name.startswith("mcp:"):
        command = name.removeprefix("mcp:")
        return client.load_mcp(command, dependencies=packages, image=image, allow=allow, isolation=isolation)
    return client.load(name, allow=allow, image=image, isolation=isolation)


def note_if_nothing_runs(client: "Client", watch: str) -> None:
    """After queueing work on an embedded stack, which ends with this command."""
    if client.inner.backend.stack.site:
        console.note(
            f"No stack is running. `toolcell watch {watch}` runs it, and so does `toolcell up`.", dim=True
        )
