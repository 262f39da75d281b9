"""The worker process."""

import os
from contextlib import closing

from toolcell_proto.calls import Call, Load
from toolcell_proto.errors import UsageError
from toolcell_proto.routing import CALL_QUEUES, LOAD_QUEUE
from toolcell_runtime.descriptors import allow_many_connections
from toolcell_runtime.ledger.lease import Lease
from toolcell_runtime.role import Role, RoleOptions
from toolcell_runtime.settings import Settings
from toolcell_runtime.store import FileStore, bytes_held, collect_garbage
from toolcell_runtime.telemetry import Telemetry
from toolcell_workers.engine.connection import engine_answers
from toolcell_workers.engine.engine import Engine
from toolcell_workers.executor import Executor
from toolcell_workers.memory import TEND_SECONDS, MemoryManager
from toolcell_workers.secrets import check_bindings, held_secrets
from toolcell_workers.tasks import Tasks

_MAINTAIN_SECONDS = 10
_COLLECT_SECONDS = 600
_RECOVER_SECONDS = 0.5


def run_worker(settings: Settings, options: RoleOptions, engine: Engine | None = None) -> None:
    """`engine` is given if it has been opened already."""
    if unknown := set(options.queues) - set(CALL_QUEUES):
        raise UsageError(f"There is no queue {min(unknown)!r}. Choose from: {', '.join(CALL_QUEUES)}.")
    queues = (*(options.queues or CALL_QUEUES), LOAD_QUEUE)
    # Tools wait on the network as often as they compute, so there are more slots than cores.
    slots = options.concurrency or max(8, 2 * (os.cpu_count() or 1))
    check_bindings(settings)
    about = {"stack_id": options.stack_id, "secrets": held_secrets(settings)}
    allow_many_connections()  # The gate holds a socket for each connection of each call.
    role = Role("worker", settings, options, queues, slots)
    store = FileStore(settings.store_url, role.ledger_id)

    def live_workers() -> set[str]:
        return {role.id} | {other.id for other in role.membership.status().roles}

    def collect_files() -> None:
        # A running call may still need a manifest that is no longer any workspace's head.
        longest_call = max(each.timeout_seconds for each in (settings.ceiling, *settings.tenants.values()))
        if role.membership.claim_chore("collect", _COLLECT_SECONDS):
            collect_garbage(store, role.membership.workspace_heads, longest_call + _COLLECT_SECONDS)

    def count_files() -> None:
        if role.membership.claim_chore("count_files", _MAINTAIN_SECONDS):
            heads = role.membership.heads_by_tenant()
            limited = (tenant for tenant in heads if settings.ceiling_for(tenant).held is not None)
            role.membership.count_files({tenant: bytes_held(store, heads[tenant]) for tenant in limited})

    def recover() -> None:
        if role.outage and engine_answers():
            role.outage = ""

    with (
        closing(Telemetry("worker")) as telemetry,
        closing(Executor(settings, store, engine or Engine(settings, role.id), role.membership)) as executor,
    ):
        telemetry.observe_queues(lambda: role.membership.status().queues)
        tasks = Tasks(settings, executor, telemetry)
        memory = MemoryManager(
            settings, role.id, role.membership, executor.sandboxes, executor.sessions.keeper, executor.builder
        )
        role.serve("call", Lease, memory.within_allotment(tasks.run_call, Call))
        role.serve("load", Lease, memory.within_allotment(tasks.load_toolset, Load))
        role.every(TEND_SECONDS, memory.tend)
        role.every(_MAINTAIN_SECONDS, lambda: executor.maintain(live_workers))
        role.every(_MAINTAIN_SECONDS, lambda: executor.sandboxes.drop_deleted(role.membership.has_files))
        role.on_message("tend", executor.sessions.keeper.nudge)
        role.every(_MAINTAIN_SECONDS, collect_files)
        if any(each.held is not None for each in (settings.ceiling, *settings.tenants.values())):
            role.every(_RECOVER_SECONDS, count_files)
        role.every(_RECOVER_SECONDS, recover)
        role.run(
            lambda: about | {"sandboxes": executor.sandboxes.count_by_toolset(), "memory": memory.status()},
            executor.sessions.keeper.drain,
            executor.sessions.keeper.close,
        )
