"""The tools by which a client reads and writes a session's files, in pieces and at any path."""

import errno
import os
import stat
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolcell import ToolFailure, tool

from ..limits import LIMITS, READS, WRITES


@tool(permissions=READS, **LIMITS)
def fetch_file(path: str, offset: int, size: int) -> dict[str, int | str]:
    """`data` is base64, and is short only at the end. `inode` shows if the file has been replaced."""
    with passing_errno(path):
        _check_regular(Path(path).stat())
        # It may have become a pipe since, which would block.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            file.seek(offset)
            return {"data": b64encode(file.read(size)).decode(), "inode": os.fstat(file.fileno()).st_ino}


@tool(permissions=WRITES, **LIMITS)
def transfer_file(
    path: str, transfer_id: str, data: str | None, offset: int = 0, is_last: bool = False
) -> None:
    """The pieces gather in a draft beside the file, which replaces the file once it is whole.

    With no `data`, the write is abandoned.
    """
    with passing_errno(path):
        target = Path(os.path.realpath(path))
        draft = target.parent / f".toolcell-{transfer_id}"
        if data is None:
            draft.unlink(missing_ok=True)
            return
        with suppress(FileNotFoundError):
            _check_regular(target.stat())
            os.close(os.open(target, os.O_WRONLY | os.O_NONBLOCK))  # A rename ignores the file's own mode.
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("ab") as file:
                if file.tell() != offset:
                    raise OSError(errno.ESTALE, "The first part of the write was lost")
                file.write(b64decode(data))
            if is_last:
                with suppress(FileNotFoundError):
                    draft.chmod(stat.S_IMODE(target.stat().st_mode))
                draft.replace(target)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            raise


@tool(permissions=READS, **LIMITS)
def sync_session() -> None:
    """As any call does, it wakes the session and commits its workspace."""


@tool(permissions=READS, **LIMITS)
def save_session() -> None:
    """The worker saves the session when this is called."""


@contextmanager
def passing_errno(path: str) -> Iterator[None]:
    if "\0" in path:
        raise ToolFailure("invalid_arguments", "A path cannot hold a NUL character.")
    try:
        yield
    except OSError as error:
        raise ToolFailure("file_error", f"{path}: {error.strerror}.", {"errno": error.errno}) from None


def _check_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
