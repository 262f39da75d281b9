"""A call's prints: redacted as they arrive, and shown to its watchers if the call is slow."""

import codecs
import time
from collections.abc import Callable
from typing import Literal

from toolcell_proto.limits import MAX_PRINT_BYTES
from toolcell_proto.wire.frames import FrameError
from toolcell_workers.redactor import RedactedStream
from toolcell_workers.secrets import Secrets

Report = Callable[[Literal["stdout", "stderr"], str], None]

_QUICK_SECONDS = 0.2  # A call that ends sooner is not worth a write to Redis: its result has the prints.


class Prints:
    def __init__(self, stream: Literal["stdout", "stderr"], secrets: Secrets, report: Report) -> None:
        self.dropped_bytes = 0
        self._stream = stream
        self._redacted = RedactedStream(secrets.in_diagnostics)
        self._report = report
        self._report_after = time.monotonic() + _QUICK_SECONDS
        self._received_bytes = 0
        self._undecoded = b""
        self._text = ""

    def add(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes > MAX_PRINT_BYTES:
            raise FrameError("more prints than a supervisor forwards")
        data = self._undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        self._append(self._redacted.add(text))

    def finish(self) -> str:
        if self.dropped_bytes:  # The cut may have fallen inside a secret.
            self.dropped_bytes += len(self._redacted.unfinished.encode()) + len(self._undecoded)
            self._append(f"\n[{self.dropped_bytes} more bytes were cut]\n")
        elif self._redacted.unfinished or self._undecoded:
            self._append(self._redacted.add(self._undecoded.decode(errors="replace"), final=True))
        return self._text

    def _append(self, text: str) -> None:
        self._text += text
        if text and time.monotonic() > self._report_after:
            self._report(self._stream, text)
