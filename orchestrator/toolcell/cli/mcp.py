"""The command that serves tools to an MCP client."""

from typing import Annotated

from typer import Option

from toolcell.cli import console
from toolcell.cli.code_calls import CallFromCode, check_paths, load_code_with_calls
from toolcell.cli.connect import open_client
from toolcell.cli.options import TOOLS_HELP, Files, Out, ToolOptions, note_unused_files


def mcp(
    tools: Annotated[list[str], Option("--tools", "-t", metavar="PATH", help=TOOLS_HELP, show_default=False)],
    loading: ToolOptions,
    call_from_code: CallFromCode = False,
    files: Files = None,
    out: Out = None,
    json: Annotated[bool, Option("--json", help="Changes nothing here: the protocol is JSON.")] = False,
) -> None:
    """Serve tools to an MCP client over stdio. Each call runs in a sandbox.

    \b
    Example:
      toolcell mcp --tools tools.py --tools code --file sales.csv --out results
    """
    from toolcell.mcp_server import Loaded, serve_toolsets
    from toolcell_runtime.ledger.connection import run_now

    def load() -> Loaded:
        if call_from_code:
            toolsets = [load_code_with_calls(client, tools, loading, out).inner]
        else:
            toolsets = [each.inner for each in client.load_tools(tools, loading, as_session=True, out=out)]
        specs = [tool for toolset in toolsets if not toolset.spec.workspace_id for tool in toolset.tools]
        if files or (out and not any(toolset.spec.workspace_id for toolset in toolsets)):
            note_unused_files(specs)
        has_files = any(tool.permissions.filesystem for tool in specs)
        workspace = client.workspace(files or ()) if has_files else None
        console.note(f"Serving {', '.join(each.spec.source.name for each in toolsets)} over stdio.", dim=True)
        id, version = (workspace.id, run_now(workspace.inner.version())) if workspace else (None, None)
        return Loaded(toolsets, id, version, client.server_files.deliver)

    if call_from_code:
        check_paths(tools)
    with open_client() as client:
        serve_toolsets(client.services, load, lambda: console.progress.message, out)
