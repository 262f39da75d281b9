"""Whether a call may run: what its tool asks for, against the caller's grants and the operator's ceiling."""

from toolcell_proto.calls import Call, CallResult, ErrorKind, Load
from toolcell_proto.grants import describe_missing, missing_grants
from toolcell_proto.hosts import Host
from toolcell_proto.limits import MB
from toolcell_proto.tools import McpServer, ToolSpec
from toolcell_proto.wire.allowlist import Allowlist, Flag, is_local
from toolcell_runtime.ledger.memory import HEADROOM_BYTES, Allotment, Footprint
from toolcell_runtime.settings import Settings
from toolcell_workers.engine.options import ContainerSpec, default_spec

# A tool's field, the ceiling's field, the option of @tool, and the unit in which to show it.
_LIMITS = (
    ("timeout_seconds", "timeout_seconds", "timeout", 1, " s"),
    ("memory_bytes", "memory", "memory", MB, " MB"),
    ("disk_bytes", "disk", "disk", MB, " MB"),
    ("retries", "retries", "retries", 1, ""),
)
_TOOL_DEFAULTS = {field: ToolSpec.model_fields[field].default for field, *_ in _LIMITS}


class LargeImportError(Exception):
    """A toolset's import needs more memory than its load was given, and its tenant may have more."""

    def __init__(self, load: Load, next_bytes: int) -> None:
        self.footprint, self.next_bytes = Footprint.of(load), next_bytes


def fit_to_ceiling(call: Call, settings: Settings) -> Call:
    """Lower the limits that a tool left at their defaults, so that a low ceiling suits plain tools."""
    ceiling = settings.ceiling_for(call.tenant)
    lowered = {
        field: most
        for field, ceiling_field, *_ in _LIMITS
        if getattr(call.tool, field) == _TOOL_DEFAULTS[field] > (most := getattr(ceiling, ceiling_field))
    }
    return call.model_copy(update={"tool": call.tool.model_copy(update=lowered)}) if lowered else call


def fit_to_allotment(call: Call, allotment: Allotment) -> Call:
    """The same for a small engine."""
    tool = allotment.fit(call.tool)
    return call if tool is call.tool else call.model_copy(update={"tool": tool})


def refusal(call: Call, settings: Settings) -> str | None:
    """The message for a `denied` result, or None. Give it what `fit_to_ceiling` returned."""
    tool, ceiling = call.tool, settings.ceiling_for(call.tenant)
    subject, where = (
        ("The session", "") if call.toolset.has_kernel else (f"The tool {tool.name}", " in @tool")
    )
    # The ceiling comes first: advice to pass a flag that cannot help would mislead.
    if beyond := missing_grants(tool.permissions, ceiling.allow):
        return (
            f"{subject} needs {', '.join(beyond)}, which the operator does not allow the tenant "
            f"{call.tenant}. The operator can add it to `allow` in {_section(call.tenant, settings)}."
        )
    for field, ceiling_field, option, scale, unit in _LIMITS:
        if getattr(tool, field) > (most := getattr(ceiling, ceiling_field)):
            return (
                f"{subject} asks for more than the tenant {call.tenant} may have: `{option}` can "
                f"be at most {most / scale:g}{unit}. Lower it{where}, or the operator can "
                f"raise `{ceiling_field}` in {_section(call.tenant, settings)}."
            )
    if call.toolset.has_kernel or call.toolset.bound_secrets_only:
        for name in tool.permissions.secrets:
            if name not in settings.secret_hosts:
                return (
                    f"The code tools cannot be given secret:{name}: they run whatever a model writes, which "
                    "could read it. The operator can bind it to its hosts, so that the code gets only a "
                    f"placeholder: TOOLCELL_SECRET_HOSTS__{name}=api.example.com on the workers."
                )
    return describe_missing(tool, call.grants)


def refusal_for_memory(call: Call, allotment: Allotment) -> str | None:
    """The same, if no worker could ever hold the call."""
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
    """What the tools need is unknown until they are imported, so a load has the default, then more."""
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


def allowlist_for(call: Call, settings: Settings) -> Allowlist | None:
    """The hosts that the tool declared, however many more the caller granted. None if it has no network.

    A session of the code tools has an allowlist, if only an empty one, so that a refusal can name the grant.
    """
    permissions = call.tool.permissions
    network = permissions.network
    flags = (Flag.PACKAGES if permissions.packages else 0) | (
        Flag.CODE_TOOLS if call.toolset.has_kernel else 0
    )
    if network is True:
        listed = map(Host.parse, settings.private_hosts)
        return Allowlist(tuple(filter(is_local, listed)), flags | Flag.ANY_HOST)
    return Allowlist(tuple(map(Host.parse, network or ())), flags) if network or flags else None


def confine(tool: ToolSpec, server: McpServer) -> ToolSpec:
    """Give an MCP tool the permissions and limits of its server. It may only add that it is destructive."""
    # `require_approval` marks a tool whose hints leave that open, which MCP then takes as destructive.
    # Without the network it can change only the workspace, as any tool may do unasked.
    is_presumed = tool.permissions.require_approval and bool(server.permissions.network)
    destructive = server.permissions.destructive or tool.permissions.destructive or is_presumed
    return ToolSpec(
        name=tool.name,
        description=tool.description,
        parameters=tool.parameters,
        returns=tool.returns,
        permissions=server.permissions.model_copy(update={"destructive": destructive}),
        timeout_seconds=server.timeout_seconds,
        memory_bytes=server.memory_bytes,
    )


def _section(tenant: str, settings: Settings) -> str:
    is_general = tenant == "default" and tenant not in settings.tenants
    return f"the {'[ceiling]' if is_general else f'[tenants.{tenant}]'} table of toolcell.toml"
