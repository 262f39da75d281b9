"""A sandbox that a caller keeps, with its variables, files, packages and background processes."""

import json
import logging
import os
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Self

from toolcell.client.following import OnApproval, OnOutput
from toolcell.client.opening import opening
from toolcell.client.session_files import AsyncSessionFiles, NotSavedError, is_small
from toolcell.client.toolset import AsyncToolset
from toolcell_proto.calls import CallResult, ErrorKind, both_ends
from toolcell_proto.errors import ToolcellError, UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_proto.sessions import (
    CELL_TOOL,
    CHECKPOINT_TOOL,
    COMMAND_TOOL,
    FETCH_TOOL,
    SYNC_TOOL,
    TRANSFER_TOOL,
)
from toolcell_proto.wire.layout import SCRATCH
from toolcell_runtime.store.uploads import Content, as_file

logger = logging.getLogger(__name__)

_FORK_ATTEMPTS = 5
_WRITING_TOOLS = (CELL_TOOL, COMMAND_TOOL, TRANSFER_TOOL)
_READING_TOOLS = (FETCH_TOOL, SYNC_TOOL, CHECKPOINT_TOOL)

_Path = str | os.PathLike[str]


class AsyncSession:
    """Made by `client.session()`. Leaving its `with` block closes it."""

    def __init__(self, tools: AsyncToolset) -> None:
        assert tools.spec.session_id
        self.id = tools.spec.session_id
        self.tools = tools
        """Its code tools, for an `Agent` or another loop."""
        self._services = tools.services
        self._own_tools = _as_own_tools(tools)
        self.files = AsyncSessionFiles(self._own_tools, self.id)

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            await self._services.ledger.connection.shield(self.close())
        except NotSavedError as error:
            if not failure:
                raise
            logger.warning("%s", error)  # Raising it would replace that failure, which may be a cancellation.

    async def run_python(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        on_approval: OnApproval | None = None,
    ) -> CallResult:
        """Run a cell. The output has `exit_code`, `stdout` and `stderr`, and figures are in `images`.

        `on_output` is given what the cell prints, while it runs. `on_approval` decides on each call that the
        cell makes of a tool that needs approval. Without it, such calls are denied.
        """
        return await self._own_tools.call(
            CELL_TOOL, {"code": code}, timeout=timeout, on_output=on_output, on_approval=on_approval
        )

    async def run_shell(
        self,
        command: str | Sequence[_Path],
        *,
        stdin: Content | None = None,
        env: Mapping[str, str] | None = None,
        cwd: _Path | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        max_output_bytes: int = 4 * MB,
    ) -> CallResult:
        """Run a string in bash, or a program with a list of arguments. Commands may overlap.

        `env` and `cwd` are for this command only. A stream that is longer than `max_output_bytes` loses its
        middle, and the output then has `cut_bytes` beside `exit_code`, `stdout` and `stderr`.
        """
        if not (isinstance(max_output_bytes, int) and max_output_bytes > 0):
            raise UsageError(f"max_output_bytes is {max_output_bytes!r}. Give a whole number, above 0.")
        arguments = {
            "command": command,
            "env": dict(env) if isinstance(env, Mapping) else env,
            "cwd": cwd,
            "max_output_bytes": max_output_bytes,
            **await self._send_stdin(as_file(b"" if stdin is None else stdin)),
        }
        result = await self._own_tools.call(COMMAND_TOOL, arguments, timeout=timeout, on_output=on_output)
        return _modest_for_model(result) if result.ok else result

    @opening
    async def fork(self, *, keep: bool = False) -> "AsyncSession":
        """An independent copy, with the same files, packages and variables, but no background processes.

        Its first result names whatever it did not get. `keep` is as for `client.session`.
        """
        copy = AsyncSession(self.tools.in_session(self._services.new_id()))
        for _ in range(_FORK_ATTEMPTS):
            saved = _require(await self._own_tools.call(CHECKPOINT_TOOL))
            if await self._services.ledger.create_session(copy.id, copy.tools.spec, origin=self.id):
                return await copy.start(keep)
        raise UnavailableError(
            " ".join(saved.notices) or "The session keeps changing. Fork it when its calls have ended."
        )

    async def close(self) -> None:
        """Cancel its calls and end its processes. Its workspace stays, until it is deleted or expires.

        Raises UnavailableError, once it is closed, if its last changes to the workspace could not be saved.
        """
        try:
            reason = await self.files.find_unsaved()
        finally:
            await self._services.close_session(self.id)
        if reason:
            raise NotSavedError(
                f"The session is closed, and its last changes are lost. It had said: {reason}"
            )

    async def delete(self) -> None:
        """Close it, and delete its workspace too."""
        await self._services.close_session(self.id)
        await self.files.delete()

    async def start(self, keep: bool) -> Self:
        """For a session that has just been recorded. If it is refused, nothing is left of it."""
        ledger = self._services.ledger
        try:
            await ledger.save_toolset(self.tools.id, self.tools.spec)
            _require(await self._own_tools.call(SYNC_TOOL))
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                with suppress(ToolcellError):
                    await ledger.connection.shield(self.files.delete())
            raise
        if not keep:
            self._services.sessions.add(ledger.tenant, self.id)
        return self

    async def _send_stdin(self, data: IO[bytes]) -> dict[str, str]:
        """The argument that gives a command its input. Much of it goes ahead, as a file."""
        if is_small(data):
            return {"stdin": b64encode(data.read()).decode()}
        path = f"{SCRATCH}/.toolcell-stdin-{self._services.new_id()}"
        await self.files.write(path, data)
        return {"stdin_path": path}


def _as_own_tools(tools: AsyncToolset) -> AsyncToolset:
    """The tools that a session calls by itself. They have the same limits, and no text for a model."""
    first, specs = tools.tools[0], []
    for name in (*_WRITING_TOOLS, *_READING_TOOLS):
        permissions = first.permissions.model_copy(update={"filesystem": name in _WRITING_TOOLS or "read"})
        fields: dict[str, Any] = {
            "description": "",
            "parameters": {},
            "returns": None,
            "prints_are_output": True,
        }
        specs.append(first.model_copy(update={"name": name, "permissions": permissions, **fields}))
    return AsyncToolset(tools.services, tools.spec.model_copy(update={"tools": tuple(specs)}), tools.archive)


def _require(result: CallResult) -> CallResult:
    if error := result.error:
        is_refusal = error.kind in (ErrorKind.DENIED, ErrorKind.FAILED, ErrorKind.OUTPUT_TOO_LARGE)
        raise (UsageError if is_refusal else UnavailableError)(error.message)
    return result


def _modest_for_model(result: CallResult) -> CallResult:
    """A program gets all of a long output, and `for_model` only its two ends."""
    shown: dict[str, Any] = {
        name: both_ends(value) if isinstance(value, str) else value for name, value in result.output.items()
    }
    if shown == result.output:
        return result
    return result.model_copy(update={"message": json.dumps(shown, ensure_ascii=False)})
