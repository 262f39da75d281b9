"""A worker's hold on a session. Once the session has moved or ended, the ledger ignores it."""

from typing import Any, Literal

from toolcell_proto.sessions import Inventory, Lost
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.replies import SessionState, SessionTicket, parse
from toolcell_runtime.ledger.script import operation

Standing = Literal["open", "closed", "job_ended", "gone"]


class SessionGoneError(Exception):
    """The session has ended, or is another worker's."""


class Hosting:
    def __init__(self, connection: BlockingConnection, ticket: SessionTicket) -> None:
        self.id, self.generation = ticket.id, ticket.generation
        self._connection = connection

    def read(self) -> SessionState:
        return parse(SessionState, self._run("read_hosted"))

    def commit_files(self, base: str | None, manifest: str) -> bool:
        """Replace the workspace's manifest. False if it is no longer `base`, or another is writing."""
        return bool(self._run("commit_files", base=base or "", manifest=manifest))

    def save(self, manifest: str, calls: int, inventory: Inventory, unsaved: Lost | None) -> None:
        """`calls` is what `read` gave before the save began."""
        self._run(
            "save_session",
            manifest=manifest,
            calls=calls,
            inventory=inventory.model_dump_json(),
            unsaved=unsaved.model_dump_json() if unsaved else "null",
        )

    def release(self, *, is_saved: bool) -> bool:
        """Let any worker have the session. False if a call is already on its way here."""
        return bool(self._run("release_session", is_saved=is_saved))

    def _run(self, name: str, /, **options: Any) -> Any:
        command = operation(name, session=self.id, generation=self.generation, **options)
        if (reply := self._connection.execute(command)) is None:
            raise SessionGoneError
        return reply
