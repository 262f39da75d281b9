"""Carries exported variables from one shell command to the next, although each has a shell of its own.

Only changes are kept, so commands that overlap do not undo each other's. They are in a file, which is saved
with the session.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..paths import SCRATCH

_CHANGES = SCRATCH / ".toolcell-exports"
_MAY_EXPORT = re.compile(
    r"\w\+?=|\b(export|unset|source|eval|declare|typeset|read|deactivate)\b|(^|[\s;&|({])\.\s"
)
_SHELLS_OWN = {"_", "PWD", "OLDPWD", "SHLVL"}


class ScratchFullError(Exception):
    """The command has run, and there was no room to keep its exports."""


def with_exports(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in {**environment, **_read_changes()}.items() if value is not None}


@contextmanager
def keeping_exports(
    command: str, environment: dict[str, str], temporary: Iterable[str]
) -> Iterator[dict[str, str]]:
    """Gives the environment to run the command with. Its changes are then kept, except to `temporary`."""
    if not _MAY_EXPORT.search(command):  # Finding out costs a second process.
        yield environment
        return
    final = Path(f"{_CHANGES}.{os.getpid()}")
    script = Path(__file__).with_suffix(".bash")
    try:
        yield environment | {"BASH_ENV": str(script), "TOOLCELL_EXPORTS": str(final)}
        # There is no such file after `exec`, a trap of the command's own or a kill, or if /tmp is full.
        with suppress(OSError):
            if (text := os.fsdecode(final.read_bytes())).endswith("\0"):
                after = dict(each.partition("=")[::2] for each in text[:-1].split("\0"))
                _record(environment, after, temporary)
                return
        if not os.statvfs(SCRATCH).f_bavail:
            raise ScratchFullError
    finally:
        final.unlink(missing_ok=True)


def _read_changes() -> dict[str, str | None]:
    try:
        return dict(json.loads(_CHANGES.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _record(before: Mapping[str, str], after: Mapping[str, str], temporary: Iterable[str]) -> None:
    names = {name for name, _ in before.items() ^ after.items()} - _SHELLS_OWN - {"BASH_ENV", *temporary}
    if not names:
        return
    with Path(__file__).open("rb") as lock:  # A file that no command can remove.
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft = _CHANGES.with_suffix(".new")
        draft.write_text(json.dumps(_read_changes() | {name: after.get(name) for name in names}))
        draft.replace(_CHANGES)
