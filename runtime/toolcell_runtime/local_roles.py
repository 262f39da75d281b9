"""Which roles have a process on this host. The ledger cannot say: it forgets a role that has hung.

Each role locks a file that has its id for a name. The lock ends with the process, however that ends.
"""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from toolcell_proto.errors import UsageError
from toolcell_runtime.settings import Settings


def new_role_id(name: str) -> str:
    return f"{name}-{os.urandom(6).hex()}"


def register_local_role(settings: Settings, ledger_id: str, role_id: str) -> None:
    with suppress(OSError, UsageError):  # An orchestrator works without a home that it can write.
        list_local_roles(settings, ledger_id)
        path = settings.folder("roles") / f"{_prefix(ledger_id)}{role_id}"
        draft = path.with_name(f".{path.name}")  # Named only once locked, or it would pass for a dead role's.
        fcntl.flock(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
        draft.rename(path)


def list_local_roles(settings: Settings, ledger_id: str) -> list[str]:
    """Their ids. The files of roles that have ended are removed."""
    prefix = _prefix(ledger_id)
    paths = (settings.home / "roles").glob(f"{prefix}*")
    return [path.name.removeprefix(prefix) for path in paths if _is_in_use(path)]


def _prefix(ledger_id: str) -> str:
    return (
        f"{socket.gethostname()}@{ledger_id}@"  # Containers, and the roles of two ledgers, can share a home.
    )


def _is_in_use(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
