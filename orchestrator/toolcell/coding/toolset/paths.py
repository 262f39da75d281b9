"""From the path that a model gave to a place in the workspace, or to the name that it probably meant."""

import difflib
import errno
import json
import os
import signal
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolcell import ToolContext, ToolFailure

from .choices import IS_SESSION
from .limits import DISK_LIMIT

SCRATCH = Path("/tmp")


@contextmanager
def inside(ctx: ToolContext, path: str) -> Iterator[Path]:
    if "\0" in path:
        raise ToolFailure("file_error", "A path cannot hold a NUL character.")
    is_in_home = path.partition("/")[0] == "~"
    place = Path(os.path.realpath(f"{SCRATCH}{path[1:]}" if is_in_home else ctx.workspace / path))
    if not (place.is_relative_to(ctx.workspace.resolve()) or (IS_SESSION and place.is_relative_to(SCRATCH))):
        other = f", and outside {SCRATCH}. Use run_shell" if IS_SESSION else ""
        raise ToolFailure("outside_workspace", f"{path} is outside the workspace, {ctx.workspace}{other}.")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # How a session stops a slow call.
    try:
        if place.is_fifo():  # Opening it would wait for its other end.
            raise ToolFailure("file_error", f"{path} is a pipe, and not a file.")
        yield place
    except FileNotFoundError:
        near = near_name(ctx, place, likeness=0.8)
        advice = f"Did you mean {near}?" if near else "list_files shows what there is."
        raise ToolFailure("not_found", f"There is no {path}. {advice}") from None
    except OSError as error:
        advice = f" {DISK_LIMIT}" if error.errno == errno.ENOSPC else ""
        raise ToolFailure("file_error", f"{path}: {error.strerror}.{advice}") from None
    finally:
        signal.signal(signal.SIGINT, earlier)


def shown(place: Path, workspace: Path) -> Path:
    """The path by which the model knows a place."""
    return place.relative_to(workspace) if place.is_relative_to(workspace) else place


def near_name(ctx: ToolContext, place: Path, likeness: float) -> str | None:
    """Another path like this one, spelt out. At a likeness of 1, only its case or Unicode form differs."""
    workspace = ctx.workspace.resolve()
    found = root = workspace if place.is_relative_to(workspace) else SCRATCH
    with suppress(OSError, IndexError):
        for part in place.relative_to(root).parts:
            if not (found / part).exists():
                names = {_fold(child.name): child.name for child in found.iterdir()}
                found /= names[difflib.get_close_matches(_fold(part), names, 1, likeness)[0]]
            else:
                found /= part
        if found != place:
            return _spell(str(shown(found, workspace)))
    return None


def _fold(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in plain if unicodedata.category(char) != "Cf")  # Those are invisible.


def _spell(name: str) -> str:
    unusual = [char for char in dict.fromkeys(name) if not char.isascii()][:8]
    legend = ", ".join(f"U+{ord(char):04X} {unicodedata.name(char, '')}".rstrip() for char in unusual)
    return f"{json.dumps(name)} (a JSON string, with {legend})" if legend else json.dumps(name)
