"""The files through which Git would run a tool's code on the caller's machine. No diff shows their change."""

import re
from pathlib import Path

from toolcell_runtime.store.manifest import Entry

# Git runs the programs that these hold or name, or looks there for its config.
_CONTROLS = re.compile(
    r"/\.git\Z|\.git/(modules/.+/|worktrees/[^/]+/)?"
    r"(hooks(/.+(?<!\.sample))?|config(\.worktree)?|commondir|rebase-merge/git-rebase-todo)\Z",
    re.IGNORECASE | re.DOTALL,
)


def controls_git(path: Path, entry: Entry) -> bool:
    if entry.kind == "link" and ".git/" in path.as_posix().lower():  # It could stand for any of the others.
        return True
    return entry.kind != "folder" and bool(_CONTROLS.search(path.as_posix()))
