"""A saved session is one manifest, with a part for each thing that the workspace does not hold."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from toolcell_runtime.store import FileStore
from toolcell_runtime.store.manifest import EMPTY, Entry, Manifest, load_manifest, save_manifest
from toolcell_workers.session.kernel import SAVED_NAME

_SCRATCH, _LINKS = "tmp/", "links/"


class Save(NamedTuple):
    variables: Manifest | None
    scratch: Manifest
    links: Mapping[str, Entry]
    """Those in /workspace that lead out of it."""

    @classmethod
    def load(cls, store: FileStore, digest: str | None) -> Self:
        entries, locations, _ = load_manifest(store, digest)
        scratch, links = (
            {path.removeprefix(part): entry for path, entry in entries.items() if path.startswith(part)}
            for part in (_SCRATCH, _LINKS)
        )
        variables = (
            Manifest.of({SAVED_NAME: entries[SAVED_NAME]}, locations) if SAVED_NAME in entries else None
        )
        return cls(variables, Manifest.of(scratch, locations), links)

    def store(self, store: FileStore) -> str:
        variables = self.variables or EMPTY
        entries = dict(variables.entries)
        for part, its_entries in ((_SCRATCH, self.scratch.entries), (_LINKS, self.links)):
            entries |= {part + path: entry for path, entry in its_entries.items()}
        return save_manifest(store, Manifest(entries, {**variables.locations, **self.scratch.locations}))


def size_of(manifest: Manifest | None) -> int:
    return sum(entry.size for entry in (manifest or EMPTY).entries.values())
