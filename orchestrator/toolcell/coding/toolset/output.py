"""What the clean tools and a session's share for running a program."""

import errno
import os
from collections.abc import Mapping

from toolcell import ToolFailure
from toolcell_proto.calls import plain_text
from toolcell_runner.supervisor.prints import GatheringReader

from .limits import DISK_LIMIT

SHELL = "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
COMMAND_VARIABLE = "TOOLCELL_COMMAND"
# The command is not among the shell's arguments, where its own `pgrep -f` or `pkill -f` would find it.
SHELL_ARGV = (SHELL, "-c", f'_command=${COMMAND_VARIABLE}; unset {COMMAND_VARIABLE}; eval "$_command"')
# Buffered output is lost when a program is stopped, and bytecode would land among the user's files.
PYTHON_SETTINGS = {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
MODEL_BYTES = 16 * 1024  # Of each stream.

_MAX_ARGUMENT_BYTES = 128 * 1024 - len(f"{COMMAND_VARIABLE}=\0")  # Linux's limit.
_MIRRORED_BYTES = 32 * 1024
RAW_BYTES = 512 * 1024  # More than a model gets, since most may be the frames of a progress bar.


class Output:
    """One of a program's streams. Both ends are kept, since errors come last.

    Its start is mirrored to the call's own prints: watchers see those, and they outlive a stopped call.
    """

    def __init__(self, mirror: int) -> None:
        self.outlet, self.inlet = os.pipe()
        self.cut_bytes = 0
        self._reader = GatheringReader()
        self._mirror = mirror
        self._mirror_room = _MIRRORED_BYTES
        self._max_bytes = RAW_BYTES
        self._kept = bytearray()

    def read(self) -> bool:
        """False at the end of the stream."""
        self.add(data := self._reader.read(self.outlet))
        return bool(data)

    def add(self, data: bytes) -> None:
        if data and self._mirror_room >= 0:
            cut = b"\n[The output goes on, and is cut here.]\n" if len(data) > self._mirror_room else b""
            os.write(self._mirror, data[: self._mirror_room] + cut)
        self._mirror_room -= len(data)
        self._kept += data
        self.limit(self._max_bytes)

    def limit(self, max_bytes: int) -> None:
        """Cut from the middle, until at most this much is kept."""
        self._max_bytes = max_bytes
        if (excess := len(self._kept) - max_bytes) > 0:
            del self._kept[max_bytes // 2 : max_bytes // 2 + excess]
            self.cut_bytes += excess

    def limit_for_model(self) -> None:
        """Make it plain text before cutting it, so that progress bars do not crowd out the rest."""
        if (plain := plain_text(text := self.text())) != text:
            self._kept = bytearray(plain.encode())
            if len(self._kept) <= MODEL_BYTES:  # Any earlier cut is shown in the text itself.
                self.cut_bytes = 0
        self.limit(MODEL_BYTES)

    def mirror_end(self) -> None:
        if self._mirror_room < 0:
            os.write(self._mirror, self._kept[-min(MODEL_BYTES // 2, -self._mirror_room) :])

    def text(self) -> str:
        gap, middle = f"\n[{self.cut_bytes} bytes cut here]\n".encode(), self._max_bytes // 2
        kept = self._kept[:middle] + gap + self._kept[middle:] if self.cut_bytes else self._kept
        return kept.decode(errors="replace")


def check_command(command: str | list[str], env: Mapping[str, str]) -> None:
    texts = [*([command] if isinstance(command, str) else command), *env, *env.values()]
    if command == []:
        fault = "The command is an empty list. Name a program."
    elif any("\0" in text for text in texts):
        fault = "A command and its variables cannot hold a NUL character."
    elif any("=" in name or not name for name in env):
        fault = "A variable needs a name, with no = in it."
    elif any(len(text.encode()) > _MAX_ARGUMENT_BYTES for text in texts):
        fault = "A command, argument or variable can have up to 128 KB. Put the text in a file."
    else:
        return
    raise ToolFailure("invalid_arguments", fault)


def exit_code_of(return_code: int) -> int:
    """As in a shell, the exit code of a program that a signal ended is 128 more than the signal."""
    return return_code if return_code >= 0 else 128 - return_code


def report(return_code: int, stdout: Output, stderr: Output) -> dict[str, int | str]:
    return {"exit_code": exit_code_of(return_code), "stdout": stdout.text(), "stderr": stderr.text()}


def report_to_model(return_code: int, stdout: Output, stderr: Output) -> dict[str, int | str]:
    stdout.limit_for_model()
    stderr.limit_for_model()
    result = report(return_code, stdout, stderr)
    is_full = return_code and os.strerror(errno.ENOSPC) in f"{result['stdout']}{result['stderr']}"
    return result | {"note": DISK_LIMIT} if is_full else result
