"""A session as the workspace of a pydantic-ai agent."""

import asyncio
import math
import posixpath
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypedDict, Unpack

from toolcell.adapters import require
from toolcell.adapters.machine import TIMEOUT_SECONDS, CommandTimeoutError, Machine, NoOutcomeError
from toolcell.client.client import AsyncClient
from toolcell.client.session import AsyncSession
from toolcell_proto.errors import NotFoundError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.wire.layout import WORKSPACE
from toolcell_runtime.store import Files

require("pydantic_ai", extra="pydantic-ai")

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    Workspace,
    WorkspaceCommand,
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

_PROVIDER = "toolcell"
_MAX_OUTPUT_BYTES = 10 * MB  # As in pydantic-ai's local workspace.
# The copy is made beside the destination, so that a failure leaves what was there.
_COPY = 'cp -PRp -- "$1" "$3" && mv -fT -- "$3" "$2" || { rm -rf -- "$3"; exit 1; }'


class SessionOptions(TypedDict, total=False):
    """Those of `client.session`."""

    packages: Iterable[str]
    files: Files
    allow: Iterable[str]
    env: Mapping[str, str] | None
    image: str | None
    timeout: float
    memory: int | str
    disk: int | str
    keep: bool


class ToolcellWorkspace(AbstractCapability[Any]):
    """Gives a run a new session as its `ctx.workspace`, or the one that its message history names."""

    def __init__(self, client: AsyncClient, **options: Unpack[SessionOptions]) -> None:
        _check(client, options)
        self._client, self._options = client, options

    @classmethod
    def get_serialization_name(cls) -> None:
        """A client cannot be written in an agent's spec."""

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> "ToolcellBackend | None":
        if ref and ref.provider != _PROVIDER:
            return None
        return ToolcellBackend(self._client, ref=ref, **self._options)


class ToolcellBackend:
    """Its first operation opens a session, or finds the one that `ref` names."""

    def __init__(
        self, client: AsyncClient, *, ref: WorkspaceRef | None = None, **options: Unpack[SessionOptions]
    ) -> None:
        _check(client, options)
        if ref and ref.provider != _PROVIDER:
            raise UsageError(f"{ref} is not a toolcell session. Its provider must be {_PROVIDER!r}.")
        self.ref = ref
        self._client = client
        self._options: SessionOptions = {"timeout": TIMEOUT_SECONDS, **options}
        self._opened: Machine | None = None
        self._opening = asyncio.Lock()
        self._shell = Workspace(_Commands(self))

    async def session(self) -> AsyncSession:
        """To download its files, fork it or close it."""
        async with self._machine() as machine:
            return machine.session

    async def working_dir(self) -> str:
        await self.session()
        return WORKSPACE

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("A string needs shell=True, and a list of arguments needs shell=False.")
        if not (timeout is None or 0 < timeout < math.inf):
            raise ValueError(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
        return await self._run(command, env=env, timeout=timeout)

    async def read_bytes(self, path: str) -> bytes:
        async with self._machine() as machine:
            return await machine.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._machine() as machine:
            await machine.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        return await self._shell.stat(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return await self._shell.list_dir(path)

    async def make_dir(self, path: str) -> None:
        await self._shell.make_dir(path)

    async def remove(self, path: str) -> None:
        await self._shell.remove(path)

    async def exists(self, path: str) -> bool:
        return await self._shell.exists(path)

    async def realpath(self, path: str) -> str:
        return await self._shell.realpath(path)

    # Left to itself, pydantic-ai would move and copy by reading and writing, which loses modes and links.

    async def move(self, src: str, dst: str) -> None:
        await self._place(dst, ["mv", "-fT", "--", src, dst])

    async def copy(self, src: str, dst: str) -> None:
        draft = posixpath.join(posixpath.dirname(dst), f".toolcell-{uuid.uuid4().hex}")
        await self._place(dst, ["/bin/sh", "-c", _COPY, "sh", src, dst, draft])

    async def _place(self, destination: str, argv: list[str]) -> None:
        await self.make_dir(posixpath.dirname(destination))
        if (result := await self._shell.run(argv)).exit_code:
            kind = PermissionError if "Permission denied" in result.stderr else OSError
            raise kind(result.stderr.strip())

    async def _run(self, command: WorkspaceCommand, **options: Any) -> CommandResult:
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        async with self._machine() as machine:
            code, stdout, stderr, is_cut = await machine.run(
                argv, max_output_bytes=_MAX_OUTPUT_BYTES, **options
            )
        if is_cut:
            message = f"Only {_MAX_OUTPUT_BYTES // MB} MB of text can be kept. Send the output to a file."
            raise WorkspaceOutputLimitError(message, limit=_MAX_OUTPUT_BYTES, stdout=stdout, stderr=stderr)
        return CommandResult(exit_code=code, stdout=stdout, stderr=stderr)

    @asynccontextmanager
    async def _machine(self) -> AsyncIterator[Machine]:
        """The session, with its errors turned into pydantic-ai's."""
        try:
            async with self._opening:
                self._opened = self._opened or Machine(await self._open())
            yield self._opened
        except NotFoundError as error:
            raise WorkspaceUnavailableError(str(error)) from None
        except CommandTimeoutError as error:
            raise WorkspaceTimeoutError(str(error), stdout=error.stdout, stderr=error.stderr) from None
        except NoOutcomeError as error:  # A durable engine would repeat the command after any other type.
            raise WorkspaceError(str(error)) from None

    async def _open(self) -> AsyncSession:
        if self.ref:
            return await self._client.session(id=self.ref.id)
        session = await self._client.session(**self._options)
        self.ref = WorkspaceRef(provider=_PROVIDER, id=session.id)
        return session


class _Commands:
    """A backend with only commands, from which pydantic-ai derives the other file operations."""

    ref = None

    def __init__(self, backend: ToolcellBackend) -> None:
        self._backend = backend

    async def working_dir(self) -> str:
        return WORKSPACE

    async def run(self, command: WorkspaceCommand, *, shell: bool = False, **options: Any) -> CommandResult:
        return await self._backend._run(command, with_notices=False, **options)


def _check(client: AsyncClient, options: SessionOptions) -> None:
    if not isinstance(client, AsyncClient):
        raise UsageError(f"The first argument is a {type(client).__name__}. Give a toolcell.AsyncClient.")
    known = SessionOptions.__annotations__
    if unknown := sorted(options.keys() - known.keys()):
        raise UsageError(f"A session has no option {unknown[0]}. It has {', '.join(known)}.")
