"""What the client, the worker and the code tools agree on about a session."""

from typing import Literal

from toolcell_proto.message import Message

CELL_TOOL = "run_python"
SHELL_TOOL = "run_shell"

# No model is shown the tools from here on.
COMMAND_TOOL = "run_command"
"""`run_shell` for programs, with stdin, an environment and a working directory."""
TRANSFER_TOOL = "transfer_file"
FETCH_TOOL = "fetch_file"
"""These two write and read a piece of a file."""
SYNC_TOOL = "sync_session"
"""Does nothing. As any call does, it wakes the session and commits its workspace."""
CHECKPOINT_TOOL = "save_session"
"""The worker answers it by saving the session."""
SAVE_TOOL = "save_variables"
RESTORE_TOOL = "restore_variables"
"""The worker calls these two itself."""

SILENT_TOOLS = frozenset({TRANSFER_TOOL, FETCH_TOOL, SYNC_TOOL, CHECKPOINT_TOOL})
"""Nobody reads their results, so a loss of state is reported with a later call."""
HIDDEN_TOOLS = SILENT_TOOLS | {COMMAND_TOOL, SAVE_TOOL, RESTORE_TOOL}

Overlap = Literal["later", "all"]
"""A session's calls run in order, with two exceptions.

With `later`, later calls do not wait for this one. With `all`, it does not wait for earlier ones either.
"""
OVERLAPS: dict[str, Overlap] = {
    SHELL_TOOL: "later",
    **dict.fromkeys((COMMAND_TOOL, TRANSFER_TOOL, FETCH_TOOL, SYNC_TOOL), "all"),
}

NOT_COMMITTED = "The changes to /workspace are not saved yet"
"""How a notice begins, if the store does not have the session's files as they are."""

MAX_NAMED = 200
"""How many variables, processes or files a report names."""


def job_session_id(job_id: str) -> str:
    """The session of a job's code tools. The ledger finds it by this suffix, to copy it to a later job."""
    return f"{job_id}.code"


class Inventory(Message):
    """What a session holds, or has lost."""

    variables: tuple[str, ...] = ()
    processes: tuple[str, ...] = ()
    """The command lines of background processes, and the names of the kernel's threads."""
    files: tuple[str, ...] = ()
    """Absolute paths. `/tmp` stands for all in it, which includes the home folder and installed packages."""


class Lost(Inventory):
    message: str
    """What happened, and all of the above, in words for a model or a person."""
