"""The worker's part in admission by memory: it tells the ledger what it holds, and frees what is asked."""

import threading
import time
from collections.abc import Callable

from toolcell_proto.calls import Call, Load
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.lease import Lease
from toolcell_runtime.ledger.membership import Membership
from toolcell_runtime.ledger.memory import (
    HEADROOM_BYTES,
    LEAST_MEMORY_BYTES,
    SHARED_MEMORY_BYTES,
    Footprint,
    Shortfall,
)
from toolcell_runtime.ledger.status import MemoryStatus
from toolcell_runtime.settings import Settings
from toolcell_workers.policy import fit_to_ceiling, refusal
from toolcell_workers.sandbox.builder import Builder
from toolcell_workers.sandbox.meter import Meter
from toolcell_workers.sandbox.provisioner import Provisioner
from toolcell_workers.sandbox.sandbox import Sandbox
from toolcell_workers.session import Keeper
from toolcell_workers.sizing import LargeImportError

TEND_SECONDS = 0.2

_LEAST_RESERVE_BYTES = 512 * MB  # For the kernel, the engine and the worker.
_RESERVE_SHARE = 0.1
_DEFAULTS_SHARE = 0.45  # Two sandboxes with default limits always fit, beside a few idle ones.
_FILE_SHARE = 0.1
_WORTH_REPORTING_BYTES = 64 * MB
# An urgent shortfall must last this long before a session loses its processes for it. Meanwhile, other
# workers may free enough from their idle sandboxes.
_URGENT_SECONDS = 3

Task = Callable[[Lease], str | None]


def plan_memory(engine_id: str, engine_bytes: int, settings: Settings) -> MemoryStatus:
    """The budget that an engine of this size leaves for sandboxes, and how much of it default limits get."""
    budget = max(engine_bytes - max(_LEAST_RESERVE_BYTES, _RESERVE_SHARE * engine_bytes), engine_bytes / 2)
    ceilings = [settings.ceiling_for(tenant) for tenant in ("", *settings.tenants)]
    files = min(_FILE_SHARE * budget, 2 * max(each.disk for each in ceilings) + SHARED_MEMORY_BYTES)
    processes = min(_DEFAULTS_SHARE * budget - files - HEADROOM_BYTES, max(each.memory for each in ceilings))
    return MemoryStatus(
        engine=engine_id,
        budget_bytes=_whole_megabytes(budget),
        process_share_bytes=_whole_megabytes(max(0, processes - LEAST_MEMORY_BYTES)),
        file_share_bytes=_whole_megabytes(files),
    )


class MemoryManager:
    def __init__(
        self,
        settings: Settings,
        role_id: str,
        membership: Membership,
        sandboxes: Provisioner,
        keeper: Keeper,
        builder: Builder,
    ) -> None:
        self._settings, self._role_id, self._membership = settings, role_id, membership
        self._sandboxes, self._keeper, self._builder = sandboxes, keeper, builder
        self._plan = self._reported = plan_memory(
            sandboxes.engine_id, sandboxes.engine_memory_bytes, settings
        )
        self._meter = Meter(self._measure)
        self._reporting = threading.Lock()
        self._last_not_urgent_at = time.monotonic()
        keeper.on_growth = self._report_change

    def status(self) -> MemoryStatus:
        measured = self._keeper.measure()
        building = sum(each.sandbox.memory_bytes for each in self._builder.list_running())
        measured["stuck_bytes"] += building
        idle_bytes = self._sandboxes.idle_bytes + building + sum(measured["sessions"].values())
        return self._plan.model_copy(update={"idle_bytes": idle_bytes, **measured})

    def tend(self) -> None:
        self._meter.measure_due(
            [*self._sandboxes.list_idle(), *self._keeper.list_idle(), *self._builder.list_running()]
        )
        if not self._membership.shortfall.is_urgent:
            self._last_not_urgent_at = time.monotonic()
        if self._membership.shortfall.size_bytes:
            self._make_room()
        else:
            self._keeper.make_room(0, Shortfall())
            self._report_change()

    def within_allotment(self, task: Task, kind: type[Call | Load]) -> Task:
        """Wraps a task. Work that needs more memory than it was allotted goes back to its queue."""

        def run(lease: Lease) -> str | None:
            try:
                if lease.memory.total_bytes or lease.memory.largest_budget_bytes:
                    return task(lease)
                # It has no allotment: it was sent for a check, or an earlier release stored no footprint.
                if payload := lease.payload():
                    work = kind.model_validate_json(payload)
                    if isinstance(work, Call) and self._is_refused(work):
                        return task(lease)
                    footprint = Footprint.of(work)._replace(needs_check=False)
                    self._membership.restate_footprint(lease, footprint, is_changed=False)
            except LargeImportError as error:
                fixed_bytes = min(error.next_bytes + HEADROOM_BYTES, self._plan.budget_bytes)
                footprint = error.footprint._replace(fixed_bytes=fixed_bytes, default_memory_bytes=0)
                self._membership.restate_footprint(lease, footprint, is_changed=True)
            return "waits for memory"

        return run

    def _is_refused(self, call: Call) -> bool:
        return refusal(fit_to_ceiling(call, self._settings), self._settings) is not None

    def _make_room(self) -> None:
        """A pooled sandbox is cheaper to lose than a session's."""
        status, shortfall = self._report()  # The heartbeat's figure may be from before the last eviction.
        freed_bytes = self._sandboxes.evict(shortfall.size_bytes)
        rest = shortfall._replace(
            size_bytes=max(0, shortfall.size_bytes - freed_bytes),
            is_urgent=shortfall.is_urgent and time.monotonic() > self._last_not_urgent_at + _URGENT_SECONDS,
        )
        self._keeper.make_room(sum(status.sessions.values()), rest)
        if freed_bytes:
            self._report()

    def _measure(self, sandbox: Sandbox) -> None:
        sandbox.measure()
        self._sandboxes.recount(sandbox)

    def _report_change(self) -> None:
        """Small changes wait for the next heartbeat."""
        if abs(self.status().idle_bytes - self._reported.idle_bytes) >= _WORTH_REPORTING_BYTES:
            self._report()

    def _report(self) -> tuple[MemoryStatus, Shortfall]:
        with self._reporting:  # Or an older report could overtake a newer.
            self._reported = self.status()
            return self._reported, self._membership.report_memory(self._role_id, self._reported)


def _whole_megabytes(size_bytes: float) -> int:
    return int(size_bytes // MB) * MB
