"""Commands that open sessions and manage them."""

import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import CODE, Env, Files, Image, Json, Out, parse_env
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_ARGUMENTS_BYTES

if TYPE_CHECKING:
    from pathlib import Path

    from toolcell.cli.client import CommandClient
    from toolcell.client.blocking import Session


@dataclass(frozen=True)
class SessionOptions:
    packages: Annotated[list[str] | None, Option("--package", metavar="NAME", help="A package to have.")] = (
        None
    )
    files: Files = None
    allow: Annotated[
        list[str] | None, Option(metavar="GRANT", help="network, network:HOST[:PORT] or packages.")
    ] = None
    env: Env = None
    image: Image = None
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="For one cell. Defaults to 300.")] = None
    memory: Annotated[str | None, Option(metavar="SIZE", help="Defaults to 2GB.")] = None
    disk: Annotated[str | None, Option(metavar="SIZE", help="For the workspace. Defaults to 2GB.")] = None

    def arguments(self) -> dict[str, Any]:
        """For `client.session`."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        allow = [grant.removeprefix(f"{CODE}=") for grant in self.allow or ()]
        return given | {"allow": allow, "env": parse_env(self.env)}


def session(
    *,
    id: Annotated[
        str | None, Argument(metavar="[ID]", help="An open session to attach to.", show_default=False)
    ] = None,
    code: Annotated[str | None, Option("--code", "-c", metavar="CODE", help="Run this, and exit.")] = None,
    options: SessionOptions,
    out: Out = None,
    keep: Annotated[
        bool, Option("--keep", help='Leave the session open. With -c "", stdout is its id.')
    ] = False,
    json: Json = False,
) -> None:
    """Open a Python prompt in a sandbox, where !command and %pip work too.

    Ctrl-C cancels a cell and keeps the variables. Ctrl-D leaves, and closes the session unless it was kept
    or attached to. With -c, or with code on the standard input, it runs that and exits with its exit code.

    \b
    Examples:
      toolcell session --package pandas --package matplotlib --file sales.csv --out results
      toolcell session --keep -c "total = 15"
      toolcell session 5f0c9a1e7b2d4c6a8e10 < analysis.py
    """
    if id is not None and options != SessionOptions():
        raise UsageError("A session's options are set when it is made. With an ID, give only -c and --out.")
    arguments = options.arguments()
    if code is not None or not sys.stdin.isatty():
        code = console.read_if_dash("-" if code is None else code, MAX_ARGUMENTS_BYTES)
    # The prompt outlives a KeyboardInterrupt, so these must end the command in another way.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with open_client(loads_tools=True) as client:
        opened = client.session(id=id, keep=keep, **arguments)
        if keep and code is not None and not code.strip():
            console.show_either(json, {"ok": True, "session_id": opened.id}, opened.id)
            return
        exit_code = _use(client, opened, code, out, closes=id is None and not keep, json=json)
        if keep or (id is not None and code is None):
            console.note(f"The session is still open. Continue with: toolcell session {opened.id}")
    raise Exit(exit_code)


def sessions(
    close: Annotated[
        list[str] | None, Option(metavar="ID", help="End this session. Its files stay until they expire.")
    ] = None,
    fork: Annotated[str | None, Option(metavar="ID", help="Copy this session, and print the new id.")] = None,
    json: Json = False,
) -> None:
    """List the open sessions, close some, or fork one.

    \b
    Examples:
      toolcell sessions
      toolcell sessions --close 5f0c9a1e7b2d4c6a8e10
    """
    if close and fork is not None:
        raise UsageError("Give either --close or --fork.")
    with open_client() as client:
        if fork is not None:
            copy = client.session(id=fork).fork(keep=True)
            console.show_either(json, {"ok": True, "session_id": copy.id}, copy.id)
        elif close:
            with ExitStack() as closing:  # All are closed, even if one reports lost changes.
                for each in [client.session(id=id) for id in close]:
                    closing.callback(each.close)
            console.show_either(json, {"ok": True, "closed": close}, f"Closed {', '.join(close)}.")
        else:
            _show_sessions(client, json)


def _use(
    client: "CommandClient",
    session: "Session",
    code: str | None,
    out: "Path | None",
    *,
    closes: bool,
    json: bool,
) -> int:
    """Run the code, or with none a prompt. However that ends, the workspace is saved."""
    from toolcell.cli.cells import Cells
    from toolcell.cli.prompt import interact

    cells = Cells(session, out, json=json)
    try:
        if code is not None:
            return cells.run(code)
        console.note(f"Session {session.id}. Ctrl-C cancels a cell, and Ctrl-D leaves.", dim=True)
        interact(cells.run, client.services.settings.folder("cli") / "history")
        return 0
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A terminal that closes may send it more than once.
        try:
            if closes:
                session.close()
        finally:
            if out:
                with console.saving_files(session.id):
                    console.note_saved(len(session.files.download(out)), out)
            elif closes and cells.changed_files:
                console.note_how_to_get_files(session.id)


def _show_sessions(client: "CommandClient", json: bool) -> None:
    from toolcell.coding import code_tools
    from toolcell_runtime.ledger.connection import run_now

    built_in = code_tools().as_session().pack()[0].dependencies
    rows: list[dict[str, Any]] = [
        {
            "id": each.id,
            "awake": run_now(client.services.ledger.is_session_awake(each.id)),
            "packages": [name for name in each.tools.inner.spec.source.dependencies if name not in built_in],
            "grants": each.tools.inner.spec.grants,
        }
        for each in client.sessions()
    ]
    if json:
        console.show_json(rows)
    elif rows:
        console.show_table(("SESSION", "STATE", "PACKAGES", "GRANTS"), (_row(**row) for row in rows))
    else:
        console.note("There are no open sessions. `toolcell session --keep` opens one.")


def _row(id: str, awake: bool, packages: list[str], grants: list[str]) -> tuple[str, ...]:
    return id, "awake" if awake else "asleep", " ".join(packages), " ".join(grants)
