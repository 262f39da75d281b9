"""Deleting what no workspace refers to, with no lock, while others read and write.

Collection takes two passes, `grace_seconds` apart, which must be longer than any call or upload.

1. An old object that no live manifest needs is marked, in `condemned.json`. No call can still commit it,
   and no writer can store it again, because an object's name includes the hour in which it was written.
2. The next pass deletes it. By then the calls that began with an older manifest have ended.
"""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from toolcell_runtime.store.chunks import Location
from toolcell_runtime.store.manifest import Manifest, load_manifest
from toolcell_runtime.store.objects import FileStore, MissingObjectError, written_before

_MARKED = "condemned.json"
_UNLISTED_SECONDS = 900  # How long after its hour an object that no live manifest lists surely remains.


def lasting_locations(own: Manifest, committed: Manifest) -> dict[str, Location]:
    """The chunks that a writer may still refer to: those that the ledger keeps alive, and its recent own."""
    moment = time.time() - _UNLISTED_SECONDS
    unlisted = own.locations.keys() - committed.locations.keys()
    recent = {d: own.locations[d] for d in unlisted if not written_before(own.locations[d].name, moment)}
    return {**committed.locations, **recent}


def collect_garbage(
    store: FileStore, live_manifests: Callable[[], Iterable[str]], grace_seconds: float
) -> int:
    """Make a pass if one is due, and return how many objects it deleted. Any role may, at any time."""
    started = time.time()
    previous: dict[str, Any] = {"at": 0, "names": []}
    with suppress(MissingObjectError):
        previous = json.loads(bytes(store.get(_MARKED)))
    if started < previous["at"] + grace_seconds:
        return 0

    unused = {name for name in store.names() if written_before(name, started - grace_seconds)}
    if not unused:
        return 0
    for digest in set(live_manifests()):
        unused.discard(digest)
        with suppress(MissingObjectError):  # It is in another store, and needs nothing of this one.
            unused.difference_update(place.name for place in load_manifest(store, digest).locations.values())

    expired = unused.intersection(previous["names"])
    try:
        store.delete(sorted(expired))
    except MissingObjectError:  # Another role is making the same pass.
        return 0
    store.put(_MARKED, json.dumps({"at": time.time(), "names": sorted(unused - expired)}).encode())
    return len(expired)
