"""The ledger as a role sees it, apart from the leases on its work."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from toolcell_proto.errors import UnavailableError
from toolcell_runtime.ledger import chunks
from toolcell_runtime.ledger.connection import BlockingConnection, run_now
from toolcell_runtime.ledger.hosting import Hosting, Standing
from toolcell_runtime.ledger.lease import Lease
from toolcell_runtime.ledger.memory import Footprint, Shortfall
from toolcell_runtime.ledger.records import owned
from toolcell_runtime.ledger.replies import Heartbeat, StatusReply, parse
from toolcell_runtime.ledger.script import BUNDLE_EXPIRED, MissingBundleError, key, operation
from toolcell_runtime.ledger.status import MemoryStatus, RoleStatus, StackStatus
from toolcell_runtime.settings import Settings

log = logging.getLogger(__name__)


def _memory_options(memory: MemoryStatus | None) -> dict[str, Any]:
    return {"memory": memory, "sessions": memory.sessions} if memory else {}


class Membership:
    def __init__(self, connection: BlockingConnection, settings: Settings, stack_id: str) -> None:
        self._connection = connection
        self._settings = settings
        self._stack_id = stack_id
        self._limits = _limits_of(settings)
        # A cancel reaches a running tool with the next beat.
        self.beat_seconds = min(1.0, settings.lease_seconds / 5)
        self.shortfall = Shortfall()
        """As the ledger last told it."""

    def beat(
        self, role: RoleStatus, leases: Iterable[Lease], message: str, store_id: str | None = None
    ) -> Heartbeat:
        """Offer the role's slots, renew its leases, and sweep. `message` is the template of its tasks."""
        reply = self._connection.execute(
            operation(
                "beat",
                id=role.id,
                stack=self._stack_id,
                message=message,
                store=store_id,
                limits=self._limits,
                queues=role.queues,
                slots=role.slots,
                outage=role.outage,
                warm=list(role.sandboxes),
                report=role.model_dump_json(exclude={"slots", "busy"}),
                leases=[{"id": lease.id, "token": lease.token} for lease in leases],
                beat=round(self.beat_seconds * 1000),
                lease=round(self._settings.lease_seconds * 1000),
                retention=self._settings.retention_seconds,
                max_lost=self._settings.max_lost_workers,
                **_memory_options(role.memory),
            ),
            patience_seconds=self.beat_seconds,  # Or a role could not be stopped while Redis is away.
        )
        beat = parse(Heartbeat, reply)
        self.shortfall = beat.shortfall
        if beat.long_wait:
            log.warning("%s", beat.long_wait)
        return beat

    def report_memory(self, role_id: str, memory: MemoryStatus) -> Shortfall:
        reply = self._connection.execute(operation("report_memory", id=role_id, **_memory_options(memory)))
        self.shortfall = shortfall = parse(Shortfall, reply)
        return shortfall

    def restate_footprint(self, lease: Lease, footprint: Footprint, *, is_changed: bool) -> None:
        """Give up the lease, and have the work wait for this much memory. It must not have had any effect."""
        options = {"footprint": footprint.encode(), "is_changed": is_changed}
        self._connection.execute(operation("restate_footprint", id=lease.id, token=lease.token, **options))

    def leave(self, role_id: str) -> None:
        """Give back whatever the role still holds."""
        self._connection.execute(operation("leave", id=role_id))

    def revoke(self, task_id: str) -> bool:
        """Cancel a call, or the job of a step, whoever's it is. False if there is none."""
        return bool(self._connection.execute(operation("revoke", id=task_id), patience_seconds=0))

    def answer_ping(self, id: str) -> None:
        self._connection.execute(operation("answer_ping", id=id))  # A full Redis refuses a plain write.

    def ping_self(self, role_id: str) -> None:
        with suppress(UnavailableError):  # The heartbeat says so.
            self._connection.execute(operation("ping", role=role_id, id=role_id), patience_seconds=0)

    def status(self, patience_seconds: float | None = None) -> StackStatus:
        return parse(StatusReply, self._connection.execute(operation("status"), patience_seconds)).summarise()

    def fetch_bundle(self, tenant: str, digest: str) -> bytes:
        name = key("bundle", owned(tenant, digest))
        if (archive := run_now(chunks.read(self._connection.send, name))) is None:
            raise MissingBundleError(BUNDLE_EXPIRED)
        return archive

    def check_sessions(self, hostings: Sequence[Hosting]) -> list[Standing]:
        sessions = [{"id": each.id, "generation": each.generation} for each in hostings]
        standings = self._connection.execute(operation("check_sessions", sessions=sessions))
        return [standing.decode() for standing in standings]

    def workspace_heads(self) -> set[str]:
        """The manifest of every workspace and saved session, and each that an unfinished call starts from."""
        return {head for _, head in self._scan_workspaces()}

    def has_files(self, tenant: str, workspace_id: str) -> bool:
        """False for a workspace that is gone, has been emptied by deletion, or has never had a file."""
        return bool(self._connection.execute(("HGET", key("workspaces"), owned(tenant, workspace_id))))

    def heads_by_tenant(self) -> dict[str, set[str]]:
        """The manifests of each tenant's workspaces."""
        heads: dict[str, set[str]] = {}
        for name, head in self._scan_workspaces():
            if "/" in name:
                heads.setdefault(name.partition("/")[0], set()).add(head)
        return heads

    def count_files(self, bytes_by_tenant: Mapping[str, int]) -> None:
        self._connection.execute(operation("count_files", bytes=bytes_by_tenant))

    def _scan_workspaces(self) -> Iterator[tuple[str, str]]:
        cursor = b"0"
        while True:
            cursor, fields = self._connection.execute(("HSCAN", key("workspaces"), cursor, "COUNT", 1000))
            pairs = zip(fields[::2], fields[1::2], strict=True)
            yield from ((name.decode(), head.decode()) for name, head in pairs if head)
            if cursor == b"0":
                return

    def claim_chore(self, chore: str, every_seconds: int) -> bool:
        """True for one role in each period."""
        return bool(self._connection.execute(("SET", key("chore", chore), 1, "NX", "EX", every_seconds)))

    def may_broadcast(self) -> bool:
        """Celery's remote control needs Redis's channels, which a user has only if it is given them."""
        try:
            self._connection.execute(("PUBLISH", key("probe"), ""))
        except UnavailableError:
            return False
        return True

    def durability_faults(self) -> list[str]:
        """The settings by which this Redis could lose an acknowledged write."""
        wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
        try:
            reply = [part.decode() for part in self._connection.execute(("CONFIG", "GET", *wanted))]
        except UnavailableError:
            return ["it does not allow CONFIG GET, so its persistence could not be checked"]
        found = dict(zip(reply[::2], reply[1::2], strict=True))
        return [
            f"{name} is {found.get(name)} and should be {value}"
            for name, value in wanted.items()
            if found.get(name) != value
        ]


def _limits_of(settings: Settings) -> str | None:
    """The limits that the ledger holds tenants to, as JSON. The empty name stands for all other tenants."""
    limits = {
        tenant: settings.ceiling_for(tenant).model_dump(
            include={"jobs", "calls", "held", "daily_tokens"}, exclude_none=True
        )
        for tenant in ("", *settings.tenants)
    }
    return to_json(limits).decode() if any(limits.values()) else None
