"""Deleting what no workspace refers to, with no lock, while others read and write.

Collection takes two passes, `grace_seconds` apart, which must be longer than any call or upload.

1. An old object that no live manifest needs is marked, in `condemned.json`. No call can still commit it,
   and no writer can store it again, because an object's name includes the hour in which it was written.
2. The next pass deletes it. By then the calls that began with an older manifest have ended.
"""

import logging
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from toolcell_proto.errors import UnavailableError
from toolcell_proto.message import Message
from toolcell_runtime.store.chunks import Location
from toolcell_runtime.store.manifest import Manifest, load_manifest
from toolcell_runtime.store.objects import (
    HOUR_SECONDS,
    FileStore,
    MissingObjectError,
    hour_end,
    written_before,
)

log = logging.getLogger(__name__)

_MARKED = "condemned.json"
_DRAFT = re.compile(r"condemned\.[0-9a-f]{16}")  # Left by a process that was killed as it wrote the marks.
_UNLISTED_SECONDS = 900  # An object that no manifest lists is safe for this long after its hour.


class _Marks(Message):
    at: float = 0
    names: frozenset[str] = frozenset()


# A full store has no room for the marks, and is the one that most needs collecting.
_unsaved_marks: WeakKeyDictionary[FileStore, _Marks] = WeakKeyDictionary()


def lasting_locations(own: Manifest, committed: Manifest) -> dict[str, Location]:
    """The chunks that a writer can reuse safely: the committed ones, and those that it wrote recently."""
    moment = time.time() - _UNLISTED_SECONDS
    unlisted = own.locations.keys() - committed.locations.keys()
    recent = {d: own.locations[d] for d in unlisted if not written_before(own.locations[d].name, moment)}
    return {**committed.locations, **recent}


def collect_garbage(
    store: FileStore, live_manifests: Callable[[], Iterable[str]], grace_seconds: float
) -> int:
    """Make a pass if one is due, and return how many objects it deleted. Any role may, at any time."""
    started = time.time()
    previous = _read_marks(store, started + grace_seconds)
    if started < previous.at + grace_seconds:
        return 0

    names = set(store.names())
    unused = {
        name for name in names if written_before(name, started - grace_seconds) or _DRAFT.fullmatch(name)
    }
    if not unused:
        return 0
    in_doubt_until = 0.0
    for digest in set(live_manifests()):
        unused.discard(digest)
        try:
            manifest = load_manifest(store, digest)
            unused.difference_update(place.name for place in manifest.locations.values())
            unused.discard(manifest.origin or "")  # Its list of files stays, but not their content.
        except UnavailableError as error:
            if isinstance(error, MissingObjectError) and digest not in names:
                continue  # It is in another store, and needs nothing of this one.
            log.warning("Cannot read the manifest %s, so nothing older is deleted. %s", digest, error)
            # It can refer only to what was written before it. The extra hour allows for clocks that differ.
            in_doubt_until = max(in_doubt_until, hour_end(digest) + HOUR_SECONDS)
    unused = {name for name in unused if not written_before(name, in_doubt_until)}

    deleted = store.delete(unused & previous.names)
    _write_marks(store, _Marks(at=time.time(), names=frozenset(unused - deleted)))
    return len(deleted)


def _read_marks(store: FileStore, latest: float) -> _Marks:
    """The newer of the store's and this process's. Lost marks only delay deletion by a pass."""
    found = [_unsaved_marks.get(store, _Marks())]
    with suppress(UnavailableError, ValidationError):
        found.append(_Marks.model_validate_json(bytes(store.get(_MARKED))))
    return max((marks for marks in found if marks.at <= latest), key=lambda marks: marks.at, default=_Marks())


def _write_marks(store: FileStore, marks: _Marks) -> None:
    try:
        store.put(_MARKED, marks.model_dump_json().encode())
        _unsaved_marks.pop(store, None)
    except UnavailableError as error:
        log.warning("%s", error)
        _unsaved_marks[store] = marks
