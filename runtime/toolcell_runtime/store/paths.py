"""Which paths and links a workspace may hold."""

import posixpath
from collections.abc import Collection, Iterator

from toolcell_proto.errors import UsageError
from toolcell_runtime.terminal import escape_controls

MAX_PATH_BYTES = 4000  # Leaves room for the workspace's own path within Linux's 4,096.
MAX_NAME_BYTES = 255
MAX_DEPTH = 100

_MAX_NAMED = 10


def check_path(path: str) -> None:
    try:
        encoded = as_bytes(path)
    except UnicodeEncodeError:
        encoded = b""
    names = encoded.split(b"/")
    if b"\0" in encoded or any(name in (b"", b".", b"..") for name in names):
        raise UsageError(
            f"{path[:200]!r} is not a path inside a workspace. Use a relative path, without '..'."
        )
    if len(encoded) > MAX_PATH_BYTES or len(names) > MAX_DEPTH or max(map(len, names)) > MAX_NAME_BYTES:
        raise UsageError(
            f"{path[:200]!r} is too long for a workspace, which allows {MAX_NAME_BYTES} bytes in a name, "
            f"{MAX_PATH_BYTES} in a path, and {MAX_DEPTH} levels."
        )


def parents(path: str) -> Iterator[str]:
    """The folders above the path, nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def absolute_target(path: str, target: str, root: str) -> str:
    return posixpath.normpath(posixpath.join(root, posixpath.dirname(path), target))


def confine_link(path: str, target: str, root: str) -> str | None:
    """A target for the link at `path` under `root` that cannot lead outside it, or None if there is none.

    The result has `..` only at its start, where it passes through real folders. So it stays inside even
    if it leads through other links, as long as those were confined too. A target that is
    already of that form keeps its spelling, which Git tracks.
    """
    reached = absolute_target(path, target, root)
    if not f"{reached}/".startswith(f"{root.rstrip('/')}/") or "\0" in target:
        return None
    names = [name for name in target.split("/") if name not in ("", ".")]
    climbs = names.count("..")
    if target and not target.startswith("/") and climbs <= path.count("/") and ".." not in names[climbs:]:
        confined = target
    else:
        confined = posixpath.relpath(reached, posixpath.join(root, posixpath.dirname(path)))
    return confined if len(as_bytes(confined)) <= MAX_PATH_BYTES else None


def name_some(paths: Collection[str]) -> str:
    """The paths for a message, which stays short however many there are."""
    names: list[str] = []
    for path in sorted(paths)[:_MAX_NAMED]:
        # No name is cut, since the part of a secret that was left would escape redaction.
        if sum(map(len, names)) < MAX_PATH_BYTES // 4:
            names.append(f"'{escape_controls(as_text(path))}'")
    more = len(paths) - len(names)
    return ", ".join(names) + (f" and {more:,} more" if more else "")


def as_bytes(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def from_bytes(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def as_text(path: str) -> str:
    """The path for people and for JSON: a byte that is not UTF-8 is spelt out, as in `\\xff`."""
    return as_bytes(path).decode(errors="backslashreplace")
