"""What a caller or an operator allows, and whether that covers what a tool asks for."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from toolcell_proto.errors import UsageError
from toolcell_proto.hosts import Host
from toolcell_proto.permissions import Permissions, check_scope_name, check_secret_name
from toolcell_proto.tools import ToolSpec

_NAME_CHECKS = {"secret": check_secret_name, "scope": check_scope_name}


def parse_grants(allow: Iterable[str]) -> tuple[str, ...]:
    """The grants, normalised and sorted. Raises UsageError for one that means nothing."""
    if isinstance(allow, str):
        raise UsageError(f"Grants come in a list, even of one: allow=[{allow!r}].")
    if not isinstance(allow, Iterable):
        raise UsageError(f"allow is {allow!r}. Give a list of grants, as in allow=['network'].")
    return tuple(sorted({_parse_grant(str(grant).strip()) for grant in allow}))


def needed_grants(permissions: Permissions) -> list[str]:
    """The narrowest grants that would let a tool run."""
    network = permissions.network
    needed = ["network"] if network is True else [f"network:{host}" for host in network or ()]
    if network and permissions.filesystem:  # Files can leave a sandbox only by the network.
        needed.append("filesystem")
    if permissions.packages:
        needed.append("packages")
    needed += [f"secret:{name}" for name in permissions.secrets]
    return needed + [f"scope:{name}" for name in permissions.scopes]


def missing_grants(permissions: Permissions, grants: Sequence[str]) -> list[str]:
    return [need for need in needed_grants(permissions) if not any(_covers(grant, need) for grant in grants)]


def describe_missing(tool: ToolSpec, grants: Sequence[str]) -> str | None:
    """Why the tool may not run with these grants, and how to let it. None if it may."""
    missing = missing_grants(tool.permissions, grants)
    if not missing:
        return None
    return (
        f"The tool {tool.name} needs {', '.join(missing)}, which the caller has not granted. "
        f"To grant it, pass `{' '.join(map(allow_flag, missing))}`, or allow={missing!r} in Python."
    )


def allow_flag(grant: str) -> str:
    """The flag as it can be pasted into a shell."""
    return f"--allow '{grant}'" if "*" in grant or "[" in grant else f"--allow {grant}"


def _parse_grant(grant: str) -> str:
    kind, _, target = grant.partition(":")
    try:
        if grant in ("network", "filesystem", "packages"):
            return grant
        if kind == "network":
            return "network" if target == "*" else f"network:{Host.parse(target)}"
        if kind in _NAME_CHECKS:
            _NAME_CHECKS[kind](target.replace("*", "_"))
            return grant
        reason = (
            "The grants are network, network:HOST[:PORT], packages, secret:NAME, scope:NAME and filesystem"
        )
    except ValueError as error:
        reason = str(error)
    raise UsageError(f"{grant[:300]!r} is not a grant. {reason}.")


def _covers(grant: str, need: str) -> bool:
    kind, _, granted = grant.partition(":")
    needed_kind, _, needed = need.partition(":")
    if grant == need or kind != needed_kind:
        return grant == need
    if kind != "network":
        return fnmatchcase(needed, granted)
    return grant == "network" or (bool(needed) and Host.parse(granted).covers(Host.parse(needed)))
