"""Whether a call may run: what its tool asks for, against the caller's grants and the operator's ceiling."""

from toolcell_proto.calls import Call
from toolcell_proto.grants import describe_missing, missing_grants
from toolcell_proto.hosts import Host
from toolcell_proto.limits import MB
from toolcell_proto.tools import McpServer, ToolSpec
from toolcell_proto.wire.allowlist import Allowlist, Flag, is_local
from toolcell_runtime.settings import Settings

# A tool's field, the ceiling's field, the option of @tool, and the unit in which to show it.
_LIMITS = (
    ("timeout_seconds", "timeout_seconds", "timeout", 1, " s"),
    ("memory_bytes", "memory", "memory", MB, " MB"),
    ("disk_bytes", "disk", "disk", MB, " MB"),
    ("retries", "retries", "retries", 1, ""),
)
_TOOL_DEFAULTS = {field: ToolSpec.model_fields[field].default for field, *_ in _LIMITS}


def fit_to_ceiling(call: Call, settings: Settings) -> Call:
    """Lower the limits that a tool left at their defaults, so that a low ceiling suits plain tools."""
    ceiling = settings.ceiling_for(call.tenant)
    lowered = {
        field: most
        for field, ceiling_field, *_ in _LIMITS
        if getattr(call.tool, field) == _TOOL_DEFAULTS[field] > (most := getattr(ceiling, ceiling_field))
    }
    return call.model_copy(update={"tool": call.tool.model_copy(update=lowered)}) if lowered else call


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
    """Give an MCP tool its server's permissions and limits. Of its own, only `destructive` is kept."""
    # The runner sets `require_approval` if the server gives no hint, which in MCP means destructive. That
    # counts only with the network. Without it, the tool can change only the workspace, as any tool may.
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
