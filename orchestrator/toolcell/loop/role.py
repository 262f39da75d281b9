"""The orchestrator process."""

from contextlib import closing

from toolcell.loop.step import run_step
from toolcell.trace.exporter import TraceExporter
from toolcell_proto.routing import STEP_QUEUE
from toolcell_runtime.ledger.step_lease import StepLease
from toolcell_runtime.role import Role, RoleOptions
from toolcell_runtime.settings import Settings
from toolcell_runtime.telemetry import Telemetry

_SLOTS = 32  # A step spends nearly all its time waiting for a model.


def run_orchestrator(settings: Settings, options: RoleOptions) -> None:
    role = Role("orchestrator", settings, options, (STEP_QUEUE,), options.concurrency or _SLOTS)
    with (
        closing(Telemetry("orchestrator")) as telemetry,
        closing(TraceExporter.start(role, settings, options.stack_id, telemetry)),
    ):
        telemetry.observe_queues(lambda: role.membership.status().queues)
        role.serve("step", StepLease, lambda lease: run_step(lease, settings, telemetry))
        role.run()
