"""What downloads leave in TOOLCELL_HOME: a record of what each wrote, and copies of work that it replaced."""

import json
import logging
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from toolcell_runtime.store.manifest import Manifest, decode_manifest, encode_manifest
from toolcell_runtime.store.paths import name_some

logger = logging.getLogger(__name__)

_KEPT_SECONDS = 90 * 24 * 3600


class Record(NamedTuple):
    written: Manifest
    last_moves: dict[str, str]
    """For each repository's log of HEAD that the workspace had added to, a digest of its last line."""


def read_record(path: Path) -> Record | None:
    with suppress(OSError, ValueError):  # Without one, a download only keeps more of the folder's files.
        moves, _, written = path.read_bytes().partition(b"\n")
        return Record(decode_manifest(written), json.loads(moves))
    return None


def write_record(path: Path, record: Record) -> None:
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(json.dumps(record.last_moves).encode() + b"\n" + encode_manifest(record.written))
        for each in path.parent.iterdir():
            if each.stat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(each) if each.is_dir() else each.unlink()


def back_up(folder: Path, paths: Collection[str], records: Path) -> None:
    """Copy files that the user has not committed, since the tool's version may have dropped that work."""
    records.mkdir(mode=0o700, parents=True, exist_ok=True)
    copies = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y-%m-%d-"), dir=records))
    for path in paths:
        (copies / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / path, copies / path, follow_symlinks=False)
    message = "Replaced %s, which you had not committed. Your version is in %s."
    logger.warning(message, name_some(paths), copies)
