"""Commands that use tools with no model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Argument, Exit, Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import TOOLS_HELP, Files, Json, Out, ToolOptions, note_unused_files
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_ARGUMENTS_BYTES

if TYPE_CHECKING:
    from toolcell_proto.calls import CallResult
    from toolcell_proto.tools import ToolsetSpec, ToolSpec
    from toolcell_runtime.ledger.status import RoleStatus

ToolsPath = Annotated[str, Argument(metavar="PATH", help=TOOLS_HELP, show_default=False)]


def call(
    path: ToolsPath,
    tool: Annotated[str, Argument(metavar="TOOL", help="The tool's name.", show_default=False)],
    arguments: Annotated[str, Argument(metavar="JSON", help="Its arguments, or - to read them.")] = "{}",
    *,
    loading: ToolOptions,
    each: Annotated[
        Path | None,
        Option(metavar="FILE", help="Call it with each line of this JSON Lines file, or of stdin for -."),
    ] = None,
    approved: Annotated[bool, Option("--approved", help="Agree to a tool that asks for approval.")] = False,
    key: Annotated[str | None, Option(help="Run once: the same key again gives the first result.")] = None,
    files: Files = None,
    out: Out = None,
    json: Json = False,
) -> None:
    """Run one tool in a sandbox.

    \b
    Examples:
      toolcell call tools.py sum_numbers '{"a": 15, "b": 27}'
      toolcell call tools.py sum_numbers --each pairs.jsonl > sums.jsonl
    """
    if each:
        from toolcell.cli.each import ArgumentsFile, call_each

        if arguments != "{}":
            raise UsageError("With --each, the file holds the arguments. Leave out the JSON after the tool.")
        lines = ArgumentsFile(each)
    arguments = console.read_if_dash(arguments, MAX_ARGUMENTS_BYTES)
    with open_client(loads_tools=True) as client:
        toolsets = client.load_tools([path], loading, out=out)
        toolset = toolsets[0] if len(toolsets) == 1 else client.owner_of(tool, toolsets)
        if files and toolset.inner.spec.workspace_id:
            raise UsageError(
                "This server works on the paths that its entry names, so it would not see --file. "
                "Name the files there instead."
            )
        if (files or out) and (named := [each for each in toolset.tools if each.name == tool]):
            note_unused_files(named)
        workspace = None
        if files or out:
            workspace = client.workspace(
                files or (), key=key and _workspace_key(key, toolset.inner.spec, tool)
            )
        if each:
            is_ok = call_each(toolset.inner, tool, lines, workspace=workspace, key=key, approved=approved)
        else:
            result = toolset.call(tool, arguments, workspace=workspace, key=key, approved=approved)
            is_ok = result.ok
            if json:
                console.show_json(console.result_record(result))
            else:
                _show_result(result)
        if workspace and out and not toolset.inner.spec.workspace_id:  # A server's are saved at the end.
            with console.saving_files(workspace.id):
                console.note_saved(len(workspace.download(out)), out)
    raise Exit(0 if is_ok else 1)


def tools(path: ToolsPath, loading: ToolOptions, json: Json = False) -> None:
    """List tools, their arguments and the permissions that each asks for.

    \b
    Example:
      toolcell tools tools.py
    """
    with open_client(loads_tools=True) as client:
        found = [tool for toolset in client.load_tools([path], loading) for tool in toolset.tools]
        # Several embedded stacks can share a Redis, each with its own secrets.
        workers = [role for role in client.status().roles if role.stack_id == client.stack.id]
    listed = [(tool, _find_secrets(tool, workers, client.services.ledger.tenant)) for tool in found]
    console.show_either(
        json,
        [tool.model_dump(mode="json") | {"secrets": secrets} for tool, secrets in listed],
        "\n\n".join(_describe(tool, secrets) for tool, secrets in listed),
    )


def _workspace_key(key: str, toolset: "ToolsetSpec", tool: str) -> str:
    """A repeated call gets the first one's workspace. Another tool's call with the same key must not."""
    from toolcell_runtime.ledger.idempotency import digest

    return digest([key, tool, toolset.origin.path if toolset.origin else toolset.source.name])


def _show_result(result: "CallResult") -> None:
    for printed in filter(None, (result.stdout, result.stderr)):
        console.note(printed.removesuffix("\n"), dim=True)
    for file in result.files:
        console.note(f"{file.change}: {file.path}", dim=True)
    console.note_notices(result)
    if not (error := result.error):
        console.show(console.result_text(result).removesuffix("\n"))
        return
    console.note_error(error)
    if error.may_have_run:
        console.note("The call may have had an effect. Check before repeating it.", color="yellow")


class _Secret(TypedDict):
    """What the workers that could run a tool do with one of its secrets."""

    sees_value: bool
    hosts: list[str]


def _find_secrets(tool: "ToolSpec", workers: "list[RoleStatus]", tenant: str) -> dict[str, _Secret]:
    from toolcell_proto.routing import queue_for

    held = [role.secrets.get(tenant, {}) for role in workers if queue_for(tool.permissions) in role.queues]
    return {
        name: _Secret(
            sees_value=any(each.get(name) == () for each in held),
            hosts=sorted({host for each in held for host in each.get(name, ())}),
        )
        for name in tool.permissions.secrets
    }


def _describe_secret(secret: _Secret) -> str:
    if not secret["hosts"]:
        return "the tool sees its value" if secret["sees_value"] else "no worker has it for this tenant"
    bound = f"a placeholder, filled in for {', '.join(secret['hosts'])}"
    return (
        f"the tool sees its value on some workers, and on others {bound}" if secret["sees_value"] else bound
    )


def _describe(tool: "ToolSpec", secrets: dict[str, _Secret]) -> str:
    from toolcell_proto.grants import allow_flag, needed_grants

    asks = [allow_flag(grant) for grant in needed_grants(tool.permissions)]
    if tool.permissions.filesystem:
        asks.append("to read the workspace" if tool.permissions.filesystem == "read" else "the workspace")
    if tool.permissions.asks_by_default:
        asks.append("approval (destructive)" if tool.permissions.destructive else "approval")
    # Each part is held to one line, so that a description cannot pose as the line of permissions.
    lines = (
        console.one_line(tool.description, 300),
        f"arguments: {console.as_json(tool.parameters)}",
        f"asks for: {', '.join(asks) or 'nothing'}",
        *(f"secret {name}: {_describe_secret(secret)}" for name, secret in secrets.items()),
    )
    return "\n  ".join(filter(None, (tool.name, *lines)))
