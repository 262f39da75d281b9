"""Fits a call or a load to the memory that the ledger has allotted it, and explains a lack of memory."""

from toolcell_proto.calls import Call, CallResult, ErrorKind, Load
from toolcell_proto.limits import MB
from toolcell_runtime.ledger.memory import HEADROOM_BYTES, Allotment, Footprint
from toolcell_workers.engine.options import ContainerSpec, default_spec


class LargeImportError(Exception):
    """A toolset's import needs more memory than its load was given, and its tenant may have more."""

    def __init__(self, load: Load, next_bytes: int) -> None:
        self.footprint, self.next_bytes = Footprint.of(load), next_bytes


def fit_to_allotment(call: Call, allotment: Allotment) -> Call:
    """Lower the limits that a tool left at their defaults, so that it runs on a small engine."""
    tool = allotment.fit(call.tool)
    return call if tool is call.tool else call.model_copy(update={"tool": tool})


def refusal_for_memory(call: Call, allotment: Allotment) -> str | None:
    """The message for a `denied` result if no worker could ever hold the call, or else None."""
    if allotment.largest_budget_bytes is None:
        return None
    tool, needed_bytes = call.tool, Footprint.of(call).fixed_bytes
    subject = "The session" if call.toolset.has_kernel else f"The tool {tool.name}"
    return (
        f"{subject} needs {needed_bytes // MB:,} MB for its sandbox, with `memory` of "
        f"{tool.memory_bytes // MB:,} MB and `disk` of {tool.disk_bytes // MB:,} MB (files count as memory), "
        f"but the largest worker has {allotment.largest_budget_bytes // MB:,} MB for sandboxes. Lower "
        "`memory` or `disk`, or give Docker more memory. If the worker has `engine_memory` set, raise that."
    )


def spec_for_load(allotment: Allotment, most_bytes: int) -> ContainerSpec:
    """What the tools need is unknown until they are imported, so a load starts with the default."""
    spec = default_spec(allotment.total_bytes)
    memory_bytes = allotment.total_bytes - HEADROOM_BYTES if allotment.is_restated else spec.memory_bytes
    return spec._replace(memory_bytes=min(memory_bytes, most_bytes))


def explain_total(result: CallResult, spec: ContainerSpec) -> CallResult:
    """A sandbox that is allotted less than its limits come to can run out of memory before reaching any."""
    error = result.error
    if not (error and error.kind is ErrorKind.OUT_OF_MEMORY and 0 < spec.total_bytes < spec.wanted_bytes):
        return result
    message = (
        f"{error.message} On this worker, its processes and files have {spec.total_bytes // MB:,} MB "
        "together. A `memory` or `disk` other than the default is given in full."
    )
    return result.model_copy(update={"error": error.model_copy(update={"message": message})})
