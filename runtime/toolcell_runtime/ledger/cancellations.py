"""Cancelling work for callers that are on their way out."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterable

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.ledger.connection import BlockingConnection, Connection, run_now
from toolcell_runtime.ledger.script import operation

_PATIENCE_SECONDS = 1  # Unwanted work is dropped anyway.
_IDS_PER_OPERATION = 200


class Cancellations:
    def __init__(self) -> None:
        self._unsent: deque[tuple[str, bool]] = deque()
        self._sending = threading.RLock()

    async def send(self, connection: Connection, ids: Iterable[str], spares_running: bool) -> None:
        """A task's go out from a thread, since `asyncio.run` ends by cancelling even shielded tasks."""
        self._unsent.extend((id, spares_running) for id in ids)
        if isinstance(connection, BlockingConnection):
            self._flush(connection)
        else:
            loop = asyncio.get_running_loop()
            await asyncio.shield(loop.run_in_executor(None, self._connect_and_flush, connection.url))

    def _connect_and_flush(self, url: str) -> None:
        with self._sending:
            if self._unsent:
                self._flush(connection := BlockingConnection(url))
                run_now(connection.close())

    def _flush(self, connection: BlockingConnection) -> None:
        """The latest go first, so that no slot that is freed starts one of them."""
        with self._sending:
            try:
                while self._unsent:
                    work: list[tuple[str, bool]] = []
                    while self._unsent and len(work) < _IDS_PER_OPERATION:
                        work.append(self._unsent.pop())
                    connection.execute(operation("cancel_work", work=work), _PATIENCE_SECONDS)
            except UnavailableError:
                self._unsent.clear()
