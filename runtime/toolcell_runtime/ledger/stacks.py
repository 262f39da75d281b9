"""The ledger as an embedded stack sees it, over all tenants."""

from toolcell_runtime.ledger.connection import Connection
from toolcell_runtime.ledger.script import operation


async def adopt_jobs(connection: Connection, stack_id: str) -> bool:
    """Take over some jobs of stacks that have ended. Returns whether this stack has any jobs to run."""
    return bool(await connection.send(operation("adopt_jobs", stack=stack_id)))
