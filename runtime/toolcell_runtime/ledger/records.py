"""How messages are laid out for the ledger's script."""

from typing import Literal, NamedTuple

from toolcell_proto.calls import Call, Load
from toolcell_proto.jobs import JobSpec, OutsideCall
from toolcell_proto.routing import LOAD_QUEUE, queue_for
from toolcell_proto.sessions import Overlap
from toolcell_runtime.ledger.memory import Footprint

_TITLE_LENGTH = 200


class WorkFields(NamedTuple):
    """What the scheduler needs to know of a call or a load. It never reads the payload."""

    kind: Literal["call", "load"]
    queue: str
    toolset: str
    footprint: str
    """A `Footprint`."""
    name: str = ""
    """The tool's."""
    workspace: str | None = None
    writes: Literal[1] | None = None
    """Set if it may change the workspace."""
    session: str | None = None
    overlap: Overlap | None = None
    parent: str | None = None


def work_fields(work: Call | Load) -> WorkFields:
    if isinstance(work, Load):
        return WorkFields("load", LOAD_QUEUE, work.toolset.id, Footprint.of(work).encode())
    return WorkFields(
        "call",
        queue_for(work.tool.permissions),
        work.toolset.id,
        Footprint.of(work).encode(),
        work.tool.name,
        workspace=work.workspace_id and owned(work.tenant, work.workspace_id),
        writes=1 if work.tool.permissions.filesystem is True else None,
        session=work.session_id,
        overlap=work.overlap,
        parent=work.parent_id,
    )


def outside_fields(call: OutsideCall) -> dict[str, str]:
    """It waits in no queue, and has no payload. Its `target` is who gives its result."""
    return {"kind": "call", "queue": "", "name": call.name, "target": "agent" if call.job else "caller"}


def job_fields(spec: JobSpec) -> dict[str, str]:
    """What the ledger shows of a job without reading its spec."""
    return {
        "model": spec.agent.model.name,
        "title": spec.prompt[:_TITLE_LENGTH],
        "trace_id": spec.trace.trace_id,
    } | ({"key": spec.key} if spec.key else {})


def owned(tenant: str, name: str) -> str:
    """The ledger's name for a tenant's bundle, toolset or workspace."""
    return f"{tenant}/{name}"
