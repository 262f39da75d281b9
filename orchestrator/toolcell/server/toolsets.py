"""Uploading tools, and calling them with no model."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import File, Request, Response
from pydantic_core import to_json

from toolcell.server.bodies import NewCall, NewToolset
from toolcell.server.calls import while_connected
from toolcell.server.large_json import write_result
from toolcell.server.limits import MAX_TOOLSET_UPLOAD_BYTES
from toolcell.server.routing import Client, IdempotencyKey, new_router, tenants_turn
from toolcell.server.views import ResultView, ToolsetView
from toolcell_proto.calls import CallResult
from toolcell_proto.tools import ToolsetSource
from toolcell_runtime.bundles import pack_archive

router = new_router("toolsets")


@router.post("/toolsets", status_code=201, max_body_size=MAX_TOOLSET_UPLOAD_BYTES)
async def upload_toolset(body: Annotated[NewToolset, File()], client: Client) -> ToolsetView:
    """Load tools in a sandbox. The same code with the same grants always gets the same id."""
    source, archive = await asyncio.to_thread(_pack, body)
    return ToolsetView.of(await client.load_bundle(source, archive, allow=body.allow))


@router.get("/toolsets/{toolset_id}")
async def read_toolset(toolset_id: str, client: Client) -> ToolsetView:
    return ToolsetView.of(await client.toolset(toolset_id))


@router.get("/toolsets/{toolset_id}/schemas")
async def read_schemas(
    toolset_id: str,
    client: Client,
    format: Literal["openai", "openai-responses", "anthropic", "gemini"] = "openai",
) -> list[dict[str, Any]]:
    """The tools as a provider's API wants them."""
    return await asyncio.to_thread((await client.toolset(toolset_id)).schemas, format)


@router.post("/toolsets/{toolset_id}/calls", response_model=ResultView)
async def call_tool(
    request: Request, toolset_id: str, body: NewCall, client: Client, key: IdempotencyKey = None
) -> Response:
    """Run one tool and wait for it. A failed call is still a result: see its `error`."""
    toolset = await client.toolset(toolset_id)
    workspace = None if body.workspace is None else await client.workspace(id=body.workspace)
    call = toolset.prepare(body.tool, body.arguments, key, workspace, body.context, body.approved)
    if isinstance(call, CallResult):
        result = to_json(call)
    else:
        result = await (while_connected(request, call.run()) if toolset.spec.session_id else call.run())
    return Response(await write_result(result, tenants_turn(request)), media_type="application/json")


def _pack(body: NewToolset) -> tuple[ToolsetSource, bytes]:
    name = (body.file.filename or "").rpartition("/")[2] or "tools.py"
    env = dict(variable.partition("=")[::2] for variable in body.env)
    return pack_archive(
        name, body.file.file.read(), image=body.image, isolation=body.isolation, preload=body.preload, env=env
    )
