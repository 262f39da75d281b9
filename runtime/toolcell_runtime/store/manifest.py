"""One version of a workspace: its entries, and where their content is."""

import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Literal, NamedTuple

from toolcell_proto.errors import NotFoundError, UnavailableError, UsageError
from toolcell_proto.limits import MB
from toolcell_runtime.store.chunks import Location, read_chunks
from toolcell_runtime.store.objects import FileStore, sha256
from toolcell_runtime.store.paths import as_text, parents

MAX_ENTRIES = 100_000
MAX_PATHS_BYTES = 16 * MB  # Of all paths and links' targets together.

_FORMAT = 2
_MAX_STEPS = 1000  # When following a path, whose links may form a loop.


class Entry(NamedTuple):
    kind: Literal["file", "folder", "link"]
    size: int = 0
    digests: tuple[str, ...] = ()
    """The digests of a file's chunks."""
    mode: int = 0
    """The nine permission bits of a file or a folder."""
    modified_ns: int = 0
    """Kept because make, git and Python's bytecode cache depend on it."""
    target: str = ""
    """A link's target: as `confine_link` gave it, or an absolute path in a sandbox's image."""


FOLDER = Entry("folder", mode=0o755)


class Manifest(NamedTuple):
    entries: Mapping[str, Entry]
    """By path. Every parent folder has an entry too."""
    locations: Mapping[str, Location]
    """By chunk digest."""
    origin: str | None = None
    """The digest of a manifest of the files that came from the caller's disk, as they were then.

    Each path there is the `path_digest` of the folder that it came from, a slash, and its path here. With
    nothing after the slash, it means that the whole folder was uploaded.
    """

    @classmethod
    def of(cls, entries: Mapping[str, Entry], locations: Mapping[str, Location]) -> "Manifest":
        """Keeps only the locations that the entries use, since garbage collection deletes the rest."""
        return cls(entries, {digest: locations[digest] for e in entries.values() for digest in e.digests})

    def find_file(self, path: str) -> Entry:
        """The file at the path, or at the path that `as_text` spells so. Links are followed."""
        actual = path if path in self.entries else next((p for p in self.entries if as_text(p) == path), path)
        reached, names = "", actual.split("/")
        for _ in range(_MAX_STEPS):
            reached = posixpath.normpath(posixpath.join(reached, names.pop(0)))
            entry = self.entries.get(reached, FOLDER)
            if entry.target.startswith("/"):
                raise NotFoundError(
                    f"{path!r} is a link into the sandbox's image, so it has no content here."
                )
            if entry.kind == "link":
                reached, names = posixpath.dirname(reached), [*entry.target.split("/"), *names]
            elif not names:
                break
        if entry.kind != "file" or names:
            raise NotFoundError(f"The workspace has no file {path!r}.")
        return entry

    def contents(self, store: FileStore, paths: Iterable[str]) -> Iterator[tuple[str, Iterator[memoryview]]]:
        """Each path with its chunks, in the order that is quickest to read. Use up each before the next."""
        ordered = sorted(paths, key=lambda path: [self.locations[d] for d in self.entries[path].digests[:1]])
        digests = (digest for path in ordered for digest in self.entries[path].digests)
        chunks = read_chunks(store, self.locations, digests)
        for path in ordered:
            yield path, islice(chunks, len(self.entries[path].digests))


EMPTY = Manifest({}, {})


def is_folder(entry: object) -> bool:
    return isinstance(entry, Entry) and entry.kind == "folder"


def check_count(entry_count: int, paths_bytes: int) -> None:
    if entry_count > MAX_ENTRIES or paths_bytes > MAX_PATHS_BYTES:
        raise UsageError(
            f"A workspace holds at most {MAX_ENTRIES:,} files and folders, with {MAX_PATHS_BYTES // MB} MB "
            "of paths in all. Put the rest in an archive."
        )


def load_manifest(store: FileStore, digest: str | None) -> Manifest:
    if digest is None:
        return EMPTY
    return decode_manifest(bytes(store.get_checked(digest, lambda data: digest.endswith(sha256(data)))))


def decode_manifest(data: bytes) -> Manifest:
    record = json.loads(data)
    if record["format"] > _FORMAT:
        raise UnavailableError("A newer toolcell wrote this workspace. Upgrade toolcell here.")
    if record["format"] == 1:  # In place of a mode, it says whether a file is executable.
        for fields in record["entries"].values():
            fields[3] = {"file": 0o755 if fields[3] else 0o644, "folder": 0o755, "link": 0}[fields[0]]
    names = record["objects"]
    return Manifest(
        {
            path: Entry(kind, size, tuple(digests), mode, modified_ns, target)
            for path, (kind, size, digests, mode, modified_ns, target, *_) in record["entries"].items()
        },
        {
            digest: Location(names[index], offset, size)
            for digest, (index, offset, size) in record["chunks"].items()
        },
        record.get("origin"),
    )


def save_manifest(store: FileStore, manifest: Manifest) -> str:
    entries = manifest.entries
    check_count(len(entries), sum(len(path) + len(entry.target) for path, entry in entries.items()))
    return store.add(encode_manifest(manifest))


def encode_manifest(manifest: Manifest) -> bytes:
    entries = {path: manifest.entries[path] for path in sorted(manifest.entries)}
    objects: dict[str, int] = {}
    chunks = {}
    for entry in entries.values():
        for digest in entry.digests:
            name, offset, size = manifest.locations[digest]
            chunks[digest] = (objects.setdefault(name, len(objects)), offset, size)
    record = {"format": _FORMAT, "entries": entries, "chunks": chunks, "objects": list(objects)}
    if manifest.origin:
        record["origin"] = manifest.origin
    # The standard library's JSON, because it can escape a name that is not UTF-8.
    return json.dumps(record, separators=(",", ":"), check_circular=False).encode()


def overlay(under: Mapping[str, Entry], over: Mapping[str, Entry]) -> dict[str, Entry]:
    """Both sets of entries as one tree. Where they disagree, even on what is a folder, `over` wins."""
    entries = {
        path: entry
        for path, entry in under.items()
        if all(over.get(p, FOLDER).kind == "folder" for p in parents(path))
    }
    entries.update(over)
    for path in list(entries):
        for parent in parents(path):
            if is_folder(entries.get(parent)):
                break
            entries[parent] = FOLDER
    return entries


def merge_changes(
    base: Mapping[str, Entry], ours: Mapping[str, Entry], theirs: Mapping[str, Entry]
) -> dict[str, Entry]:
    """One tree with what each side has changed since `base`. Where both changed a path, `theirs` wins."""
    kept = {path: entry for path, entry in ours.items() if path in theirs or path not in base}
    return overlay(kept, {path: entry for path, entry in theirs.items() if entry != base.get(path)})


def merge(store: FileStore, under: str, over: str) -> str:
    """A manifest with the entries of both. Where both have a path, `over` wins."""
    lower, upper = load_manifest(store, under), load_manifest(store, over)
    entries = overlay(lower.entries, upper.entries)
    origin = merge_origins(store, lower.origin, upper.origin)
    return save_manifest(store, Manifest(entries, {**upper.locations, **lower.locations}, origin))


def merge_origins(store: FileStore, under: str | None, over: str | None) -> str | None:
    """A path keeps only its latest origin, so that repeated uploads do not pile up."""
    if not (under and over):
        return under or over
    lower, upper = load_manifest(store, under), load_manifest(store, over)
    newer = {key.partition("/")[2] for key in upper.entries}
    kept = {key: entry for key, entry in lower.entries.items() if key.partition("/")[2] not in newer}
    return store.add(
        encode_manifest(Manifest({**kept, **upper.entries}, {**lower.locations, **upper.locations}))
    )
