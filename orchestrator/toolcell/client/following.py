"""Hands a running call's prints to its caller."""

import inspect
from collections.abc import Callable

from toolcell_proto.calls import CallResult
from toolcell_proto.events import ToolOutput
from toolcell_runtime.ledger.client import LedgerClient

OnOutput = Callable[[ToolOutput], object]


class Follower:
    """What a worker reports of each stream is the start of what the result will hold."""

    def __init__(self, on_output: OnOutput) -> None:
        self._on_output = on_output
        self.count = 0
        self._seen = {"stdout": "", "stderr": ""}

    async def catch_up(self, ledger: LedgerClient, id: str) -> bool:
        """Whether there was anything new."""
        pieces = await ledger.read_output(id, self.count)
        for piece in pieces:
            self.count += 1
            await self._deliver(piece)
        return bool(pieces)

    async def finish(self, id: str, result: CallResult) -> None:
        for stream in ("stdout", "stderr"):
            text, seen = getattr(result, stream), self._seen[stream]
            if text != seen and text.startswith(seen):
                await self._deliver(ToolOutput(call_id=id, stream=stream, text=text[len(seen) :]))

    async def _deliver(self, piece: ToolOutput) -> None:
        self._seen[piece.stream] += piece.text
        if inspect.isawaitable(reply := self._on_output(piece)):
            await reply
