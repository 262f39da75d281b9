"""Checks on what callers choose for the code tools."""

import math
from collections.abc import Iterable

from toolcell_proto.errors import UsageError
from toolcell_proto.grants import parse_grants
from toolcell_proto.sizes import parse_size


def check_grants(allow: Iterable[str]) -> tuple[str, ...]:
    """Any list of grants also gets `filesystem`, since the code tools cannot work without their files."""
    grants = parse_grants(allow)
    for grant in grants:
        if grant.startswith("secret:") and "*" in grant:
            raise UsageError(f"The code tools cannot be given {grant}. Name each secret in full.")
        if grant.startswith("scope:"):
            raise UsageError(
                f"The code tools cannot be given {grant}: they run whatever a model writes, which could use "
                "it for anything. Write a tool that asks for it, and give the agent both."
            )
    return parse_grants([*grants, "filesystem"]) if grants else ()


def check_seconds(timeout: float, option: str = "timeout") -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"{option} is {timeout!r}. Give a number of seconds, above 0.")
    return float(timeout)


def check_size(option: str, size: int | str) -> int:
    try:
        if (count := parse_size(str(size))) > 0:
            return count
        reason = "It must be above 0"
    except ValueError as error:
        reason = str(error)
    raise UsageError(f"{option} is {size!r}. {reason}.")
