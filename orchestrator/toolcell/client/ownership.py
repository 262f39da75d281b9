"""The sessions that end with their client: when it closes or is dropped, or else when its program exits."""

import atexit
import os
from contextlib import suppress

from toolcell_proto.errors import ToolcellError
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import BlockingConnection, Connection, identify, run_now


class OwnedSessions:
    def __init__(self, redis_url: str) -> None:
        self._redis_url = redis_url
        self._owners: dict[str, tuple[str, int]] = {}
        """Each session's tenant, and the process that made it. A fork must not close its parent's."""

    def add(self, tenant: str, id: str) -> None:
        if not self._owners:
            atexit.register(self.close_now)
        self._owners[id] = tenant, os.getpid()

    def discard(self, id: str) -> None:
        if self._owners.pop(id, None) and not self._owners:
            atexit.unregister(self.close_now)

    async def close(self, connection: Connection) -> None:
        own = {id: tenant for id, (tenant, pid) in self._owners.copy().items() if pid == os.getpid()}
        for id, tenant in own.items():
            await LedgerClient(connection, tenant).end_session(id)
        for id, tenant in own.items():
            await LedgerClient(connection, tenant).wait_until_released(id)
            self.discard(id)

    def close_now(self) -> None:
        if not self._owners:
            return
        with suppress(ToolcellError):
            identify(self._redis_url)  # Fails at once if Redis is gone, where a command would wait.
            run_now(self.close(BlockingConnection(self._redis_url)))
