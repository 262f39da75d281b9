"""Takes bound secrets out of what a server sends back. It does no I/O.

The tool chooses much of what a server echoes, and it sees what comes through, and when. So nothing here
may depend on a part of a value: that would let the tool confirm a guess, one letter at a time.
"""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache

from toolcell_workers.secrets import BoundSecret
from toolcell_workers.spellings import MAX_ESCAPE_LENGTH, pattern_for_any_escaping, unguessable_spellings_of

_BREAKS = b'\n\r }]>"'  # What the messages of a stream end with.
_PIECE_BYTES = 64 * 1024


class Echoes:
    """The texts to look for, in either case, each with what the tool gets in its place."""

    def __init__(self, values: Mapping[bytes, bytes], spellings: Mapping[bytes, bytes]) -> None:
        """`values` are found however they are escaped, and `spellings` only as they are written."""
        self._values = [
            (re.compile(pattern_for_any_escaping(value)), values[value])
            for value in sorted(values, key=len, reverse=True)
        ]
        self._spellings = [
            (text.lower(), spellings[text]) for text in sorted(spellings, key=len, reverse=True)
        ]
        escaped = (len(re.sub(rb"[^A-Za-z0-9]", b"." * MAX_ESCAPE_LENGTH, value)) for value in values)
        self._longest = max([*escaped, *map(len, spellings)])
        self._breaks = [byte for byte in _BREAKS if not any(byte in text for text in (*values, *spellings))]

    def remove(self, data: bytes) -> bytes:
        return self.remove_so_far(data, final=True)[0]

    def remove_so_far(self, data: bytes, *, final: bool) -> tuple[bytes, bytes]:
        """What can be delivered, and the ending that has to wait for more: at most the last word."""
        settled, start, pieces = len(data), 0, []
        if not final:
            earliest = max(0, len(data) - self._longest)
            settled = max([earliest, *(data.rfind(byte, earliest) + 1 for byte in self._breaks)])
        for match, replacement in self._find(data.lower()):
            if match.start() >= settled:
                break
            pieces += [data[start : match.start()], replacement]
            start = match.end()
        end = max(start, settled)
        return b"".join([*pieces, data[start:end]]), data[end:]

    def _find(self, data: bytes) -> Iterator[tuple[re.Match[bytes], bytes]]:
        # Searching for each is many times faster than one pattern, and most replies hold none.
        found = [(value.pattern, replacement) for value, replacement in self._values if value.search(data)]
        found += [(re.escape(text), replacement) for text, replacement in self._spellings if text in data]
        if found:
            for match in re.finditer(b"|".join(b"%s()" % pattern for pattern, _ in found), data):
                yield match, found[(match.lastindex or 0) - 1][1]


@lru_cache(maxsize=256)
def echoes_of(secrets: tuple[BoundSecret, ...], logins: tuple[tuple[bytes, bytes], ...] = ()) -> Echoes:
    """`logins` pairs each basic authentication that the gate has encoded with the one that the tool sent."""
    spellings = {
        os.fsencode(text): secret.placeholder
        for secret in secrets
        for text in unguessable_spellings_of(os.fsdecode(secret.value))
    }
    return Echoes({secret.value: secret.placeholder for secret in secrets} | dict(logins), spellings)


class ReplyBody:
    """Decompresses a body and takes the echoes out, alike however it is cut into pieces."""

    ENCODINGS = (b"", b"gzip", b"x-gzip", b"deflate")

    def __init__(self, echoes: Echoes, encoding: bytes = b"") -> None:
        self._echoes = echoes
        self._is_compressed = bool(encoding)
        self._inflater: zlib._Decompress | None = None
        self._held = b""

    def add(self, data: bytes) -> Iterator[bytes]:
        """Yields small pieces, however much the data expands. Raises zlib.error."""
        for piece in self._inflate(data) if self._is_compressed else [data]:
            clean, self._held = self._echoes.remove_so_far(self._held + piece, final=False)
            yield clean

    def finish(self) -> bytes:
        if self._inflater and not self._inflater.eof:
            raise zlib.error("The body is cut short.")
        return self._echoes.remove(self._held)

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while data:
            if not self._inflater or self._inflater.eof:  # A gzip file may have several members.
                # Some servers send "deflate" without the header, which starts as gzip's or zlib's does.
                has_header = data[0] == 0x1F or data[0] & 0x0F == zlib.DEFLATED
                self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
            inflater = self._inflater
            while not inflater.eof and (piece := inflater.decompress(data, _PIECE_BYTES)):
                yield piece
                data = inflater.unconsumed_tail
            data = inflater.unused_data
