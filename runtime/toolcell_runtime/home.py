"""Paths that start with `~`."""

import os
from pathlib import Path


def expand_home(path: str | os.PathLike[str]) -> Path:
    """A name such as `~draft.txt` stays as it is, as in a shell. `Path.expanduser` would raise for it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
