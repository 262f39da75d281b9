"""Deleting jobs and groups, and then having Redis drop them from its own log. See lua/deletion.lua."""

import logging
import re
import time
from typing import Any

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.ledger.client import LedgerClient
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.script import key, operation

log = logging.getLogger(__name__)

REWRITE_SECONDS = 600
"""The least time between two rewrites of the log, each of which writes out all that Redis holds."""

_POLL_SECONDS = 0.05


async def delete_job(ledger: LedgerClient, id: str) -> list[str]:
    """Returns the later jobs that still hold its conversation."""
    heirs = await _run(ledger, "delete_job", job=id)
    await _finish(ledger)
    return sorted(heir.decode() for heir in heirs)


async def delete_group(ledger: LedgerClient, name: str) -> int:
    """Returns how many jobs it had."""
    count: int = await _run(ledger, "delete_group", group=name)
    await _finish(ledger, name)
    return count


async def _finish(ledger: LedgerClient, group: str | None = None) -> None:
    while await _run(ledger, "continue_deletion", group=group):
        pass
    if ledger.stack_id:  # An embedded stack may have no role to do it.
        await ledger.values.delete_discarded()


async def _run(ledger: LedgerClient, name: str, **options: Any) -> Any:
    return await ledger.connection.send(operation(name, tenant=ledger.tenant, **options))


def tend_log(connection: BlockingConnection) -> None:
    """Rewrite the log if something has been deleted, unless a role has lately done so."""
    if connection.execute(("EXISTS", key("last_deletion"))) and connection.execute(
        ("SET", key("chore", "rewrite_log"), 1, "NX", "EX", REWRITE_SECONDS)
    ):
        try:
            rewrite_log(connection)
        except UnavailableError as error:
            log.warning("What was deleted stays in Redis's log, which BGREWRITEAOF would rewrite. %s", error)


def rewrite_log(connection: BlockingConnection) -> None:
    """Returns once Redis has replaced its append-only log by one that holds only what exists now."""
    if _wait_for_rewrite(connection)["aof_enabled"] == "0":  # Asking would start a log.
        connection.execute(("DEL", key("last_deletion")))
        return
    seconds, _ = connection.execute(("TIME",))
    connection.execute(("BGREWRITEAOF",))
    if _wait_for_rewrite(connection)["aof_last_bgrewrite_status"] != "ok":
        raise UnavailableError("The rewrite failed. Redis's own messages say why.")
    connection.execute(operation("note_log_rewritten", began_ms=int(seconds) * 1000))


def _wait_for_rewrite(connection: BlockingConnection) -> dict[str, str]:
    """Returns Redis's facts about persistence."""
    while True:
        facts = dict(re.findall(r"(\w+):(\w+)", connection.execute(("INFO", "persistence")).decode()))
        if "1" not in (facts.get("aof_rewrite_in_progress"), facts.get("aof_rewrite_scheduled")):
            return facts
        time.sleep(_POLL_SECONDS)
