"""The command that serves tools to an MCP client."""

from typing import Annotated

from typer import Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import TOOLS_HELP, Files, Out, ToolOptions, note_unused_files


def mcp(
    tools: Annotated[list[str], Option(metavar="PATH", help=TOOLS_HELP, show_default=False)],
    loading: ToolOptions,
    files: Files = None,
    out: Out = None,
    json: Annotated[bool, Option("--json", help="Changes nothing here: the protocol is JSON.")] = False,
) -> None:
    """Serve tools to an MCP client over stdio. Each call runs in a sandbox.

    \b
    Example:
      toolcell mcp --tools tools.py --tools code --file sales.csv --out results
    """
    from toolcell.mcp_server import serve_toolsets

    with open_client() as client:
        toolsets = [toolset.inner for toolset in client.load_tools(tools, loading, as_session=True)]
        specs = [tool for toolset in toolsets for tool in toolset.tools]
        if files or out:
            note_unused_files(specs)
        has_files = any(tool.permissions.filesystem for tool in specs)
        workspace_id = client.workspace(files or ()).id if has_files else None
        console.note(f"Serving {', '.join(each.spec.source.name for each in toolsets)} over stdio.", dim=True)
        serve_toolsets(client.services, toolsets, workspace_id, out)
