"""Keeping a call's secrets out of the files that it leaves, which other tools and the model can read.

A secret that was in the workspace before the call is the user's data, and the call has not leaked it. So a
match is kept if the same file already held it. It is also kept if any file held it after the same text on its
line, which covers a file that was copied or renamed.
"""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, pairwise

from toolcell_proto.errors import UsageError
from toolcell_runtime.store import FileStore
from toolcell_runtime.store.chunks import read_chunks
from toolcell_runtime.store.manifest import FOLDER, Entry, Manifest
from toolcell_runtime.store.paths import as_bytes, check_path, name_some
from toolcell_workers.redactor import CONTEXT_LENGTH, MARK, MIN_LENGTH_IN_BINARY, RedactedStream, Redactor

_NOT_TEXT = re.compile("[\0-\6\x0e-\x19\udc80-\udcff]")  # Control characters, and bytes that are not UTF-8.

_Pieces = Iterable[bytes | memoryview]
Found = dict[tuple[str, ...], dict[str, set[int]]]
"""A cache, by a stored file's digests: each spelling in the file, with the contexts that it occurs in."""


class SecretInBinaryError(UsageError):
    """Replacing the secret could break the file's offsets, checksums or indexes."""


class FileRedactor:
    """For the files of one call."""

    def __init__(self, redactor: Redactor, store: FileStore, before: Manifest, found: Found) -> None:
        self.redacted: set[str] = set()
        """Files that were stored without a secret that the sandbox's copy still holds."""
        self._renamed: dict[str, str] = {}
        self._redactor = redactor
        self._store = store
        self._before = before
        self._found = found
        for digests in found.keys() - {entry.digests for entry in before.entries.values()}:
            del found[digests]

    def redact_content(self, path: str, pieces: _Pieces) -> Iterator[bytes]:
        is_binary = False

        def replace(match: re.Match[str]) -> str:
            if (
                (is_binary and len(match[0]) < MIN_LENGTH_IN_BINARY)
                or match[0] in self._find_in(self._before.entries.get(path, FOLDER))
                or (match[0], _context(match)) in self._held_by_files
            ):
                return match[0]
            self.redacted.add(path)
            return MARK

        stream = RedactedStream(self._redactor, replace)
        for text, final in _decode(pieces):
            is_binary = is_binary or bool(_NOT_TEXT.search(text))
            redacted = stream.add(text, final)
            if is_binary and path in self.redacted:
                raise SecretInBinaryError(
                    f"No file was saved: {name_some([path])} holds one of the tool's secrets, and is not "
                    "UTF-8 text, so replacing that could damage it. Keep secrets out of the file."
                )
            yield as_bytes(redacted)

    def redact_names(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """The entries with no secret in a new path or target."""
        before, copies = self._before.entries, 1
        redacted: dict[str, Entry] = {}
        for path, entry in sorted(entries.items()):  # A folder comes before what is in it.
            if entry == before.get(path):
                redacted[path] = entry
                continue
            new_path = path
            if path not in before:
                folder, slash, name = path.rpartition("/")
                prefix = self._renamed.get(folder, folder) + slash
                new_path = prefix + self._redact_name(name)
                if self._redact_name(new_path) != new_path:  # A secret with a slash spans several names.
                    new_path = prefix + MARK
                wanted = new_path
                while new_path != path and (new_path in entries or new_path in redacted):
                    copies += 1
                    new_path = f"{wanted}~{copies}"
                check_path(new_path)
            redacted[new_path] = entry._replace(target=self._redact_name(entry.target))
            if (new_path, redacted[new_path]) != (path, entry):
                self._renamed[path] = new_path
        return redacted

    def notices(self) -> tuple[str, ...]:
        places = {
            "in": [self._renamed.get(path, path) for path in self.redacted],
            "in the name or target of": list(self._renamed.values()),
        }
        return tuple(
            f"Secrets were replaced {where} {name_some(paths)}." for where, paths in places.items() if paths
        )

    def _redact_name(self, name: str) -> str:
        stream = RedactedStream(
            self._redactor, lambda match: match[0] if match[0] in self._held_by_names else MARK
        )
        return stream.add(name, final=True)

    def _find_in(self, entry: Entry) -> dict[str, set[int]]:
        if entry.digests not in self._found:
            contexts: dict[str, set[int]] = {}

            def note(match: re.Match[str]) -> str:
                contexts.setdefault(match[0], set()).add(_context(match))
                return ""

            stream = RedactedStream(self._redactor, note)
            for text, final in _decode(read_chunks(self._store, self._before.locations, entry.digests)):
                stream.add(text, final)
            self._found[entry.digests] = contexts
        return self._found[entry.digests]

    @cached_property
    def _held_by_files(self) -> set[tuple[str, int]]:
        found = chain.from_iterable(self._find_in(entry).items() for entry in self._before.entries.values())
        return {(spelling, context) for spelling, contexts in found for context in contexts}

    @cached_property
    def _held_by_names(self) -> set[str]:
        names = "\n".join(f"{path}\n{entry.target}" for path, entry in self._before.entries.items())
        return {match[0] for match in self._redactor.find(names)}


def _context(match: re.Match[str]) -> int:
    """A hash of the text before the match on its line. It is short, to bound the cache's memory."""
    before = match.string[max(0, match.start() - CONTEXT_LENGTH) : match.start()]
    return hash(before.rpartition("\n")[2]) % 2**18


def _decode(pieces: _Pieces) -> Iterator[tuple[str, bool]]:
    """Each piece as text that `as_bytes` turns back into the same bytes, and whether it is the last."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    for piece, following in pairwise(chain(filter(None, pieces), [b""])):
        yield decoder.decode(piece, not following), not following
