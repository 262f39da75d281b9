"""The command that serves the HTTP API and the page."""

import shlex
from typing import Annotated

from typer import Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import Json, ToolOptions, Tools


def serve(
    port: Annotated[int, Option(min=0, max=65535, metavar="P", help="0 takes any free port.")] = 8700,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Beyond loopback, put a proxy with TLS in front.")
    ] = "127.0.0.1",
    *,
    tools: Tools = None,
    loading: ToolOptions,
    json: Json = False,
) -> None:
    """Serve the HTTP API, and the page for jobs and approvals.

    Tokens come from TOOLCELL_API_TOKENS__<TENANT>, and from `named_tokens`, which have scopes.
    With none set, one is made and kept in TOOLCELL_HOME.
    Each --tools is loaded first, and its id is printed for requests to use.

    \b
    Example:
      toolcell serve --port 8700
    """
    from toolcell.server import serving
    from toolcell.server.tokens import load_tokens
    from toolcell_runtime.settings import load_settings
    from toolcell_runtime.telemetry import configure_logging

    settings = load_settings()
    tokens, token_file = load_tokens(settings)
    toolsets = _load(tools or [], loading) if tools or loading != ToolOptions() else {}

    def announce(port: int) -> None:
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if json:
            loaded = {"toolsets": toolsets} if toolsets else {}
            console.show_json({"url": url, "token_file": token_file and str(token_file), **loaded})
            return
        console.show(f"Serving on {url}")
        for id, name in toolsets.items():
            console.show(f"The toolset {id} is {name}, for the tenant {settings.tenant}")
        # Never the token itself, because this output often goes to a log.
        if token_file:
            console.show(f"Sign in with the token that this prints: cat {shlex.quote(str(token_file))}")
        if settings.api_tokens:
            console.show(f"Sign in with the token of a tenant: {', '.join(settings.api_tokens)}")
        if settings.named_tokens:
            console.show(f"Sign in with a named token: {', '.join(settings.named_tokens)}")

    configure_logging("server", json)
    serving.serve(settings, tokens, host, port, announce)


def _load(paths: list[str], options: ToolOptions) -> dict[str, str]:
    """Each toolset's name, by its id."""
    from toolcell_runtime.ledger.connection import run_now

    with open_client(runs_jobs=False) as client:
        toolsets = [toolset.inner for toolset in client.load_tools(paths, options)]
        for toolset in toolsets:  # Its tools may have been renamed since it was loaded.
            run_now(client.services.ledger.save_toolset(toolset.id, toolset.spec))
    return {toolset.id: toolset.spec.source.name for toolset in toolsets}
