"""The command that lists and fetches the files of a job or a session."""

import sys
from typing import Annotated

from typer import Argument

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import Json, Out
from toolcell_proto.errors import UsageError


def files(
    id: Annotated[str, Argument(metavar="ID", help="A job's or a session's id.", show_default=False)],
    path: Annotated[
        str | None, Argument(metavar="[PATH]", help="A file to print.", show_default=False)
    ] = None,
    out: Out = None,
    json: Json = False,
) -> None:
    """List a job's or a session's files, print one, or save them all.

    In an open session, PATH may be absolute.

    \b
    Examples:
      toolcell files 5f0c9a1e7b2d4c6a8e10
      toolcell files 5f0c9a1e7b2d4c6a8e10 chart.png > chart.png
      toolcell files 5f0c9a1e7b2d4c6a8e10 --out results
    """
    if path and (out or json):
        raise UsageError("A PATH is printed as it is, so it takes neither --out nor --json.")
    with open_client() as client:
        workspace = client.find_workspace(id)
        if path:
            for piece in workspace.stream(path):
                if sys.stdout.isatty():  # A tool wrote it, so it must not reach a terminal as it is.
                    console.write(piece.decode(errors="replace"))
                else:
                    sys.stdout.buffer.write(piece)
            return
        if out:
            saved = workspace.download(out)
        entries = workspace.entries()
    if json:
        console.show_json([entry._asdict() for entry in entries])
        return
    for entry in () if out and sys.stdout.isatty() else entries:  # The list would bury a download's warnings.
        name = f"{entry.path} -> {entry.link_target}" if entry.link_target else entry.path
        console.show(f"{entry.size:>13,}  " + name.replace("\n", "\\n"))
    if not entries:
        console.note("There are no files.")
    elif out:
        console.note_saved(len(saved), out)
