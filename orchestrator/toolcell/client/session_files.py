"""A session's workspace, and the other files in its sandbox."""

import errno
import os
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any

from toolcell.client.toolset import AsyncToolset
from toolcell.client.workspace import AsyncWorkspace, as_relative, check_not_folder
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import NotFoundError, ToolcellError, UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.sessions import FETCH_TOOL, NOT_COMMITTED, SYNC_TOOL, TRANSFER_TOOL
from toolcell_runtime.store.uploads import Content, as_file

PIECE_BYTES = 2 * MB  # Each passes through Redis, which serves nobody else meanwhile.
_PATIENCE_SECONDS = 5


class NotSavedError(UnavailableError):
    """The store lacks changes that were made in a session's /workspace."""


class AsyncSessionFiles(AsyncWorkspace):
    """While the session is open, `read`, `stream` and `write` also take absolute paths.

    When the sandbox refuses a path, the error's `__cause__` is the `OSError` that it met.
    """

    def __init__(self, own_tools: AsyncToolset, id: str) -> None:
        super().__init__(own_tools.services, id)
        self._tools = own_tools

    async def stream(self, path: str | os.PathLike[str]) -> AsyncGenerator[bytes, None]:
        async for piece in self._fetch(os.fspath(path)) if _is_absolute(path) else super().stream(path):
            yield piece

    async def write(self, path: str | os.PathLike[str], data: Content) -> None:
        check_not_folder(path)
        content = as_file(data)
        if _is_absolute(path):
            await self._transfer(os.fspath(path), content)
        # A write to the store would wait for the commands that are running.
        elif is_small(content) and await self._services.ledger.is_session_awake(self.id):
            _check_saved(await self._transfer(as_relative(path), content))
        else:
            await super().write(path, content)

    async def remove(self, path: str | os.PathLike[str]) -> None:
        """It works while the changes cannot be saved, since it may make room for them."""
        with suppress(NotSavedError):
            await self.version()
        try:
            await AsyncWorkspace(self._services, self.id).remove(path)
        except NotFoundError:
            await self.version()  # This raises if the file may be among the changes that are not saved.
            raise

    async def delete(self) -> None:
        """Close the session, and delete its workspace."""
        await self._services.close_session(self.id)
        await super().delete()

    async def version(self) -> str | None:
        """Background processes write between calls, and only a call commits what they wrote."""
        if await self._services.ledger.is_session_awake(self.id):
            try:
                _check_saved(await _call(self._tools, SYNC_TOOL))
            except NotFoundError:  # It has ended, and its worker commits its files as it lets go.
                await self._services.ledger.wait_until_released(self.id)
        return await super().version()

    async def find_unsaved(self) -> str | None:
        """Why the changes cannot be saved, if they cannot and the session says so soon."""
        with suppress(ToolcellError):
            if await self._services.ledger.is_session_awake(self.id):
                return _why_unsaved(await _call(self._impatient_tools(), SYNC_TOOL))
        return None

    async def _fetch(self, path: str) -> AsyncGenerator[bytes, None]:
        offset, inodes = 0, set()
        while offset % PIECE_BYTES == 0:
            piece = (await _call(self._tools, FETCH_TOOL, path=path, offset=offset, size=PIECE_BYTES)).output
            inodes.add(piece["inode"])
            if len(inodes) > 1:
                raise UnavailableError(f"{path} was replaced while it was being read. Read it again.")
            if not (data := b64decode(piece["data"])):
                return
            offset += len(data)
            yield data

    async def _transfer(self, path: str, content: IO[bytes]) -> CallResult:
        """A file's last piece is known by the empty one after it, so this reads one ahead."""
        transfer_id, offset = self._services.new_id(), 0
        data = await self._services.offload(content.read, PIECE_BYTES)
        following = await self._services.offload(content.read, PIECE_BYTES)
        try:
            while True:
                piece = {"data": b64encode(data).decode(), "offset": offset, "is_last": not following}
                result = await _call(self._tools, TRANSFER_TOOL, path=path, transfer_id=transfer_id, **piece)
                if not following:
                    return result
                offset, data = offset + len(data), following
                following = await self._services.offload(content.read, PIECE_BYTES)
        except BaseException as error:
            if (offset or following) and not isinstance(error, GeneratorExit):
                await self._services.ledger.connection.shield(self._abandon(path, transfer_id))
            raise

    async def _abandon(self, path: str, transfer_id: str) -> None:
        with suppress(ToolcellError):
            await _call(self._impatient_tools(), TRANSFER_TOOL, path=path, transfer_id=transfer_id, data=None)

    def _impatient_tools(self) -> AsyncToolset:
        """For a caller on its way out, whom a full or stuck session must not hold up."""
        services = replace(self._services.impatient, patience_seconds=_PATIENCE_SECONDS)
        return AsyncToolset(services, self._tools.spec, self._tools.archive)


async def _call(tools: AsyncToolset, name: str, **arguments: Any) -> CallResult:
    result = await tools.call(name, arguments)
    if not (error := result.error):
        return result
    if error.code == "file_error":
        number = error.details["errno"]
        cause = OSError(number, os.strerror(number), arguments["path"])
        raise (NotFoundError if number == errno.ENOENT else UsageError)(error.message) from cause
    is_mistake = "invalid_arguments" in (error.kind, error.code)
    raise (UsageError if is_mistake else UnavailableError)(error.message)


def _why_unsaved(result: CallResult) -> str | None:
    return next((notice for notice in result.notices if notice.startswith(NOT_COMMITTED)), None)


def _check_saved(result: CallResult) -> None:
    if reason := _why_unsaved(result):
        raise NotSavedError(f"{reason} Until then, read and write files by their absolute paths.")


def is_small(content: IO[bytes]) -> bool:
    """Whether what is left of it is known to fit in one piece."""
    if not content.seekable():
        return False
    start, end = content.tell(), content.seek(0, os.SEEK_END)
    content.seek(start)
    return end - start <= PIECE_BYTES


def _is_absolute(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("/")
