"""How much of the store some workspaces take."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.store.manifest import load_manifest
from toolcell_runtime.store.objects import FileStore


def bytes_held(store: FileStore, manifests: Iterable[str]) -> int:
    """What several manifests share, such as the files of a conversation's jobs, counts once."""
    objects: Counter[str] = Counter()
    for digest in manifests:
        with suppress(UnavailableError):  # Garbage collection reports a manifest that cannot be read.
            for name, size in _bytes_by_object(store, digest).items():
                objects[name] = max(size, objects[name])
    return objects.total()


@lru_cache(maxsize=100_000)
def _bytes_by_object(store: FileStore, digest: str) -> Counter[str]:
    objects: Counter[str] = Counter()
    for location in load_manifest(store, digest).locations.values():
        objects[location.name] += location.size
    return objects
