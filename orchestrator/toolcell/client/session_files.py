"""A session's workspace, and the other files in its sandbox."""

import errno
import os
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator
from typing import IO, Any

from toolcell.client.toolset import AsyncToolset
from toolcell.client.workspace import AsyncWorkspace, Content, as_file, as_relative
from toolcell_proto.errors import NotFoundError, UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.sessions import FETCH_TOOL, SYNC_TOOL, TRANSFER_TOOL

PIECE_BYTES = 2 * MB  # Each passes through Redis, which serves nobody else meanwhile.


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
        content = as_file(data)
        if _is_absolute(path):
            return await self._transfer(os.fspath(path), content)
        path = as_relative(path)
        # A write to the store would wait for the commands that are running.
        if is_small(content) and await self._services.ledger.is_session_awake(self.id):
            return await self._transfer(path, content)
        return await super().write(path, content)

    async def delete(self) -> None:
        """Close the session, and delete its workspace."""
        await self._services.close_session(self.id)
        await super().delete()

    async def version(self) -> str | None:
        """Background processes write between calls, and only a call commits what they wrote."""
        if await self._services.ledger.is_session_awake(self.id):
            try:
                await self._call(SYNC_TOOL)
            except NotFoundError:  # It has ended, and its worker commits its files as it lets go.
                await self._services.ledger.wait_until_released(self.id)
        return await super().version()

    async def _fetch(self, path: str) -> AsyncGenerator[bytes, None]:
        offset, inodes = 0, set()
        while offset % PIECE_BYTES == 0:
            piece = await self._call(FETCH_TOOL, path=path, offset=offset, size=PIECE_BYTES)
            inodes.add(piece["inode"])
            if len(inodes) > 1:
                raise UnavailableError(f"{path} was replaced while it was being read. Read it again.")
            if not (data := b64decode(piece["data"])):
                return
            offset += len(data)
            yield data

    async def _transfer(self, path: str, content: IO[bytes]) -> None:
        """A file's last piece is known by the empty one after it, so this reads one ahead."""
        transfer_id, offset = self._services.new_id(), 0
        data = await self._services.offload(content.read, PIECE_BYTES)
        while True:
            following = await self._services.offload(content.read, PIECE_BYTES)
            piece = {"data": b64encode(data).decode(), "offset": offset, "is_last": not following}
            await self._call(TRANSFER_TOOL, path=path, transfer_id=transfer_id, **piece)
            if not following:
                return
            offset, data = offset + len(data), following

    async def _call(self, name: str, **arguments: Any) -> Any:
        result = await self._tools.call(name, arguments)
        if not (error := result.error):
            return result.output
        if error.code == "file_error":
            number = error.details["errno"]
            cause = OSError(number, os.strerror(number), arguments["path"])
            raise (NotFoundError if number == errno.ENOENT else UsageError)(error.message) from cause
        is_mistake = "invalid_arguments" in (error.kind, error.code)
        raise (UsageError if is_mistake else UnavailableError)(error.message)


def is_small(content: IO[bytes]) -> bool:
    """Whether what is left of it is known to fit in one piece."""
    if not content.seekable():
        return False
    start, end = content.tell(), content.seek(0, os.SEEK_END)
    content.seek(start)
    return end - start <= PIECE_BYTES


def _is_absolute(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("/")
