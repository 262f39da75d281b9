"""The environment variables that a caller gives a toolset."""

import re
from collections.abc import Mapping

from toolcell_proto.errors import UsageError

_MAX_ENV_BYTES = 64 * 1024
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def check_env(env: Mapping[str, str] | None) -> dict[str, str]:
    """Sorted, so that the same variables give a toolset the same id."""
    if not isinstance(env, Mapping | None):
        raise UsageError('env maps names to text, as in env={"TZ": "UTC"}.')
    variables = dict(env or {})
    for name, value in variables.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise UsageError(f"{str(name)[:80]!r} is not a variable's name. Use letters, digits and _.")
        if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
            raise UsageError(f"The value of {name} in env must be valid text, with no NUL character.")
        if value and name.lower() in _PROXY_VARIABLES:
            raise UsageError(
                f"env cannot set {name}, since a sandbox reaches the network only through its worker. "
                "Remove it, and set it in the workers' environment if they need a proxy."
            )
    if sum(len(f"{name}={value}".encode()) for name, value in variables.items()) > _MAX_ENV_BYTES:
        raise UsageError(f"env is over {_MAX_ENV_BYTES // 1024} KB. Pass large data as files.")
    return dict(sorted(variables.items()))
