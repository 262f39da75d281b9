"""Why work waits, when the reason is that no role takes it."""

from collections.abc import Iterator

from toolcell_proto.routing import STEP_QUEUE
from toolcell_runtime.ledger.status import StackStatus


def explain_unserved(status: StackStatus, *, starts_roles: bool) -> Iterator[str]:
    """An embedded stack starts its roles when they are needed, so their absence is no news."""
    for name in ("orchestrator", "worker"):
        roles = [role for role in status.roles if role.name == name]
        served = {queue for role in roles if role.slots for queue in role.queues}
        own = [queue for queue in status.queues if (queue.name == STEP_QUEUE) == (name == "orchestrator")]
        stalled = [queue for queue in own if queue.depth and queue.name not in served]
        waiting = ", ".join(f"{queue.depth:,} in the queue '{queue.name}'" for queue in stalled)
        consequence = f" Waiting: {waiting}." if stalled else ""
        outage = next((role.outage for role in roles if role.outage), None)
        if outage and (stalled or not served):
            yield f"{'A' if name == 'worker' else 'An'} {name} is waiting for {outage}.{consequence}"
        elif not served and not starts_roles:
            yield f"No {name} is taking work.{consequence} Start one with `toolcell {name}`."
        elif served and stalled:
            names = ",".join(queue.name for queue in stalled)
            yield f"Work waits that no {name} takes: {waiting}. Start `toolcell {name} --queues {names}`."
