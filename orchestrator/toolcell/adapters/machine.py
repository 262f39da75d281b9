"""A session as both frameworks expect a machine to be: commands have exit codes, and failures are raised."""

import errno
import logging
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from toolcell_proto.calls import CallError, CallResult, ErrorKind
from toolcell_proto.errors import NotFoundError, UnavailableError, UsageError
from toolcell_proto.wire.layout import WORKSPACE

if TYPE_CHECKING:
    from toolcell.client.session import AsyncSession

TIMEOUT_SECONDS = 3600.0
"""The frameworks expect no limit on a command, and this is the most that an operator allows by default."""

_KILLED = 137  # What a shell reports after SIGKILL.

log = logging.getLogger(__name__)


class Completed(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str
    is_cut: bool = False


class CommandTimeoutError(TimeoutError):
    def __init__(self, message: str, stdout: str, stderr: str) -> None:
        super().__init__(message)
        self.stdout, self.stderr = stdout, stderr


class NoOutcomeError(UnavailableError):
    """The command may have run, so it must not be repeated blindly."""


class Machine:
    """Raises OSError for a path, ValueError for a bad argument, and NotFoundError if the session ended."""

    def __init__(self, session: "AsyncSession") -> None:
        self.session = session
        self._notices: list[str] = []

    async def run(
        self,
        argv: Sequence[str],
        *,
        max_output_bytes: int,
        stdin: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        with_notices: bool = True,
    ) -> Completed:
        """The frameworks have no field for what a session lost or was refused, so that is added to stderr.

        Without `with_notices`, nobody reads this command's stderr, so the notices are kept for the next.
        """
        limit = self.session.tools.tools[0].timeout_seconds
        result = await self.session.run_shell(
            list(argv),
            stdin=stdin,
            env=env,
            cwd=cwd,
            timeout=min(timeout or limit, limit),
            max_output_bytes=max_output_bytes,
        )
        self._keep_notices(result)
        if error := result.error:
            await self._raise_unless_stopped(error, cwd)
            self._notices.append(error.message)
        output = result.output or {"exit_code": _KILLED, "stdout": result.stdout, "stderr": result.stderr}
        stdout, stderr = output["stdout"], output["stderr"]
        if with_notices:
            stderr += "".join(f"\n[{notice}]" for notice in self._notices)
            self._notices.clear()
        if error and error.kind is ErrorKind.TIMEOUT:
            raise CommandTimeoutError(error.message, stdout, stderr)
        return Completed(output["exit_code"], stdout, stderr, "cut_bytes" in output)

    async def read(self, path: str, max_bytes: int | None = None) -> bytes:
        """Stops early once it has more than `max_bytes`."""
        content = bytearray()
        with _builtin_errors():
            async with aclosing(self.session.files.stream(_absolute(path))) as pieces:
                async for piece in pieces:
                    content += piece
                    if max_bytes is not None and len(content) > max_bytes:
                        break
        return bytes(content)

    async def write(self, path: str, content: str | bytes) -> None:
        with _builtin_errors():
            await self.session.files.write(_absolute(path), content)

    def _keep_notices(self, result: CallResult) -> None:
        if result.lost:
            log.warning("Session %s: %s", self.session.id, result.lost.message)
            self._notices.append(result.lost.message)
        self._notices += result.notices

    async def _raise_unless_stopped(self, error: CallError, cwd: str | None) -> None:
        """A command that a limit or a signal stopped has an outcome. After any other error it has none."""
        if error.code == "file_error":
            raise OSError(error.details["errno"], error.message, cwd)
        if "invalid_arguments" in (error.kind, error.code):
            raise ValueError(error.message)
        await self.session.tools.services.ledger.find_session(self.session.id)  # Raises if it has ended.
        if error.kind not in (ErrorKind.TIMEOUT, ErrorKind.OUT_OF_MEMORY, ErrorKind.CRASHED):
            raise (NoOutcomeError if error.may_have_run else UnavailableError)(error.message)


def _absolute(path: str) -> str:
    """A relative path would go to the stored workspace, which knows nothing of permissions or pipes."""
    if "\0" in path:
        raise ValueError("embedded null byte")  # Python's own words, which Inspect looks for.
    return posixpath.join(WORKSPACE, path)


@contextmanager
def _builtin_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if isinstance(cause := error.__cause__, OSError):
            if cause.errno == errno.EROFS:  # The frameworks show a model only the errors that they know.
                cause = PermissionError(cause.errno, cause.strerror, cause.filename)
            raise cause from None
        if isinstance(error, NotFoundError):
            raise
        raise ValueError(str(error)) from None
