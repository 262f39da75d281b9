"""Which queue serves what. Each class of permission has its own, so that it can have its own workers."""

from toolcell_proto.permissions import Permissions

CALL_QUEUES = ("plain", "secrets", "network", "network-secrets")
LOAD_QUEUE = "loads"  # Served by every worker: a tool file is imported with no permissions at all.
STEP_QUEUE = "steps"
QUEUES = (*CALL_QUEUES, LOAD_QUEUE, STEP_QUEUE)


def queue_for(permissions: Permissions) -> str:
    if permissions.network or permissions.packages:
        return "network-secrets" if permissions.secrets else "network"
    return "secrets" if permissions.secrets else "plain"
