"""What a session has lost, in words that tell a model what to do again. Names are untrusted text."""

import threading
from collections.abc import Iterable, Sequence

from toolcell_proto.sessions import MAX_NAMED, Inventory, Lost
from toolcell_proto.wire.layout import SCRATCH
from toolcell_runtime.terminal import escape_controls

SERVER_RESTARTED = Lost(message="The server was restarted before this call, and has forgotten earlier calls.")
CALL_UNDONE = Lost(
    message="An earlier call was lost with the session's sandbox. Variables and /tmp are as they were before "
    "that call, but /workspace may have some of what it wrote."
)

_MAX_NAME_LENGTH = 200
_MAX_IN_MESSAGE = 40
_MAX_WAITING = 10


class Losses:
    """Those that no result has told of yet."""

    def __init__(self) -> None:
        self._waiting: list[Lost] = []
        self._lock = threading.Lock()

    def add(self, lost: Lost | None) -> None:
        with self._lock:
            if lost and lost not in self._waiting:
                self._waiting.append(lost)

    def peek(self) -> Lost | None:
        return join(*self._waiting)

    def take(self) -> Lost | None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
        return join(*waiting)


def tidy(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(escape_controls(name[:_MAX_NAME_LENGTH]) for name in names))[:MAX_NAMED]


def join(*parts: Lost | None) -> Lost | None:
    losses = [part for part in parts if part]
    if len(losses) < 2:
        return losses[0] if losses else None
    return Lost(
        variables=tidy(name for lost in losses for name in lost.variables),
        processes=tidy(name for lost in losses for name in lost.processes),
        files=tidy(name for lost in losses for name in lost.files),
        message=" ".join(lost.message for lost in losses[-_MAX_WAITING:]),
    )


def never_saved(held: Inventory, has_expired: bool) -> Lost:
    reason = "its life ran out" if has_expired else "its sandbox was lost before it had been saved"
    cause = f"The session has started anew, because {reason}."
    lost = _describe(cause, held.model_copy(update={"files": (SCRATCH, *held.files)}))
    return lost.model_copy(
        update={"message": f"{lost.message} The {'other ' * bool(held.files)}files in /workspace are kept."}
    )


def left_behind(left: Inventory) -> Lost | None:
    """For whoever wakes a save that lacks these."""
    cause = "The session has moved to a new sandbox, with all that could be saved."
    return _describe(cause, left) if left != Inventory() else None


def not_restored(variables: Sequence[str]) -> Lost | None:
    cause = "Some saved variables could not be loaded again."
    return _describe(cause, Inventory(variables=tidy(variables))) if variables else None


def kernel_restarted(reason: str, gone: Inventory, *, has_others: bool, undid_cell: bool) -> Lost:
    cause = f"Python was restarted, because {reason}."
    if has_others:
        cause += (
            " The variables are as they were before that cell."
            if undid_cell
            else " The variables were restored."
        )
    return _describe(cause, gone)


def killed_for_memory(commands: Sequence[str]) -> Lost | None:
    cause = "The session ran out of memory, so its largest process was killed."
    return _describe(cause, Inventory(processes=tidy(commands))) if commands else None


def _describe(cause: str, gone: Inventory) -> Lost:
    files = [
        f"all in {SCRATCH}, with the home folder and installed packages" if f == SCRATCH else f
        for f in gone.files
    ]
    kinds = {
        "variables": gone.variables,
        "processes": [f"`{each}`" for each in gone.processes],
        "files": files,
    }
    lists = [f" Lost {kind}: {_some(names)}." for kind, names in kinds.items() if names]
    return Lost(
        variables=gone.variables, processes=gone.processes, files=gone.files, message=cause + "".join(lists)
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_IN_MESSAGE]) + (" and more" if len(names) > _MAX_IN_MESSAGE else "")
