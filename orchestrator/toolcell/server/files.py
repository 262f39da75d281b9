"""Uploading, listing, downloading and removing files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import File, Request
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import ClientDisconnect

from toolcell.client.client import AsyncClient
from toolcell.client.workspace import AsyncWorkspace
from toolcell.server.archives import write_tar
from toolcell.server.bodies import NewWorkspace
from toolcell.server.calls import while_connected
from toolcell.server.limits import MAX_FILES_PER_UPLOAD, MAX_FILES_UPLOAD_BYTES, MAX_WRITE_IN_MEMORY_BYTES
from toolcell.server.routing import Client, IdempotencyKey, Job, Workspace, new_router
from toolcell.server.views import WorkspaceView
from toolcell_proto.errors import UsageError
from toolcell_runtime.store.manifest import load_manifest


class _AnyPath(PathConvertor):
    regex = "(?s:.*)"  # A tool can put a line break in a file's name.


register_url_convertor("any_path", _AnyPath())
router = new_router("files")


class Download(StreamingResponse):
    # Whatever the name or the content says: a tool's HTML must never become a page of this origin.
    media_type = "application/octet-stream"


_DOWNLOAD: dict[str, Any] = {"response_class": Download, "response_description": "The file's bytes."}
_RAW_BODY = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}}


@router.post(
    "/workspaces",
    status_code=201,
    max_body_size=MAX_FILES_UPLOAD_BYTES,
    form_limits={"max_files": MAX_FILES_PER_UPLOAD},
)
async def upload_files(
    body: Annotated[NewWorkspace, File()], client: Client, key: IdempotencyKey = None
) -> WorkspaceView:
    """Make a workspace for calls and jobs. The same files with the same key give the first one again."""
    by_path = {file.filename or "": file.file for file in body.files}
    if len(by_path) < len(body.files):
        raise UsageError("Two of the files have the same name. Rename one, or put a folder before its name.")
    return await WorkspaceView.of(await client.workspace(by_path, key=key))


@router.delete("/workspaces/{workspace_id}", status_code=204)
async def delete_workspace(workspace: Workspace) -> None:
    """Delete it with all its files. If it is a session's, that is closed."""
    await workspace.delete()


@router.get("/workspaces/{workspace_id}/files")
async def list_workspace_files(workspace: Workspace) -> WorkspaceView:
    return await WorkspaceView.of(workspace)


@router.get("/workspaces/{workspace_id}/archive", **_DOWNLOAD)
async def download_workspace(workspace: Workspace, client: Client) -> Download:
    """All its files and folders as one tar file, without its links."""
    return await _download_all(workspace, client)


@router.get("/workspaces/{workspace_id}/files/{path:any_path}", **_DOWNLOAD)
async def download_workspace_file(workspace: Workspace, path: str) -> Download:
    """While a session is open, the path may be an absolute one in its sandbox."""
    return await _download(workspace, path)


@router.put(
    "/workspaces/{workspace_id}/files/{path:any_path}",
    status_code=204,
    max_body_size=MAX_FILES_UPLOAD_BYTES,
    openapi_extra=_RAW_BODY,
)
async def write_workspace_file(request: Request, workspace: Workspace, path: str) -> None:
    """The body becomes the file. While a session is open, the path may be an absolute one in its sandbox."""
    with SpooledTemporaryFile(MAX_WRITE_IN_MEMORY_BYTES) as file:
        try:
            async for piece in request.stream():
                await asyncio.to_thread(file.write, piece)
        except ClientDisconnect:
            return
        file.seek(0)
        await while_connected(request, workspace.write(path, file))


@router.delete("/workspaces/{workspace_id}/files/{path:any_path}", status_code=204)
async def remove_workspace_file(workspace: Workspace, path: str) -> None:
    """Remove a file, a link, or a folder with all that is in it."""
    await workspace.remove(path)


@router.get("/jobs/{job_id}/files")
async def list_job_files(job: Job) -> WorkspaceView:
    return await WorkspaceView.of(job.files)


@router.get("/jobs/{job_id}/archive", **_DOWNLOAD)
async def download_job_files(job: Job, client: Client) -> Download:
    """All its files and folders as one tar file, without its links."""
    return await _download_all(job.files, client)


@router.get("/jobs/{job_id}/files/{path:any_path}", **_DOWNLOAD)
async def download_job_file(job: Job, path: str) -> Download:
    return await _download(job.files, path)


async def _download(workspace: AsyncWorkspace, path: str) -> Download:
    pieces = workspace.stream(path)
    first = await anext(pieces, b"")  # So that a missing file is known before the status is sent.

    async def content() -> AsyncIterator[bytes]:
        async with aclosing(pieces):
            yield first
            async for piece in pieces:
                yield piece

    return Download(content(), headers=_saved_as(path.rpartition("/")[2]))


async def _download_all(workspace: AsyncWorkspace, client: AsyncClient) -> Download:
    store = client.services.store
    manifest = await asyncio.to_thread(load_manifest, store, await workspace.version())
    return Download(write_tar(store, manifest), headers=_saved_as(f"{workspace.id}.tar"))


def _saved_as(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
