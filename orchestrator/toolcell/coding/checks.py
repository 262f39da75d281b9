"""Checks on what callers choose for the code tools."""

import math
import re
from collections.abc import Iterable, Mapping

from toolcell_proto.errors import UsageError
from toolcell_proto.grants import parse_grants
from toolcell_proto.sizes import parse_size

_MAX_ENV_BYTES = 64 * 1024


def check_grants(allow: Iterable[str]) -> tuple[str, ...]:
    """The network comes with `filesystem`, since the code tools cannot work without their files."""
    grants = parse_grants(allow)
    for grant in grants:
        if grant.startswith(("secret:", "scope:")):
            raise UsageError(
                f"The code tools cannot be given {grant}: they run whatever a model writes, which could use "
                "it for anything. Write a tool that asks for it, and give the agent both."
            )
    return parse_grants([*grants, "filesystem"]) if grants else ()


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise UsageError('env maps names to text, as in env={"TZ": "UTC"}.')
    variables = dict(env or {})
    for name, value in variables.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise UsageError(f"{str(name)[:80]!r} is not a variable's name. Use letters, digits and _.")
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise UsageError(f"The value of {name} in env must be valid text, with no NUL character.")
    if sum(len(f"{name}={value}".encode()) for name, value in variables.items()) > _MAX_ENV_BYTES:
        raise UsageError(f"env is over {_MAX_ENV_BYTES // 1024} KB. Pass large data as files.")
    return variables


def check_seconds(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise UsageError(f"timeout is {timeout!r}. Give a number of seconds, above 0.")
    return float(timeout)


def check_size(option: str, size: int | str) -> int:
    try:
        if (count := parse_size(str(size))) > 0:
            return count
        reason = "It must be above 0"
    except ValueError as error:
        reason = str(error)
    raise UsageError(f"{option} is {size!r}. {reason}.")
