"""What every code tool declares. A session's tools share one container, so they all ask for the same."""

from typing import Any

from toolcell import Permissions

from .choices import ACCESS, DISK_BYTES, IS_SESSION, TIMEOUT_SECONDS
from .choices import MEMORY_BYTES as MEMORY_BYTES
from .choices import PACKAGES as PACKAGES

LIMITS: dict[str, Any] = {"timeout": TIMEOUT_SECONDS, "memory": MEMORY_BYTES, "disk": DISK_BYTES}
READS = Permissions(filesystem="read", **ACCESS)
WRITES = Permissions(filesystem=True, **ACCESS)
MAX_IMAGE_BYTES = 3_750_000  # Five megabytes in base64, which is the strictest provider's limit.
DISK_LIMIT = (
    f"/workspace and /tmp each hold {DISK_BYTES / 2**20:,.0f} MB. Delete files that you no longer need, or "
    "ask the user to raise the limit with disk=."
)


def _describe_network() -> str:
    if (hosts := ACCESS.get("network")) is True:
        return "Any public host can be reached."
    return f"The network reaches only {', '.join(hosts)}." if hosts else "There is no network."


def _describe_installing() -> str:
    if ACCESS.get("packages"):
        return "`pip install` works, from a package index that is set up."
    return "No package index is set up." if ACCESS.get("network") else "Nothing can be installed."


def _describe_secrets() -> str:
    if not (names := ACCESS.get("secrets")):
        return ""
    return (
        f" These environment variables stand for secrets: {', '.join(names)}. Use one as you would the real "
        "value, in a header, basic authentication or the query of a request to its own service."
    )


_LASTING = (
    "Python variables, imports, exported shell variables, background processes and all files last between "
    "calls. Cells do not see the shell's exports, or use a virtual environment that it has activated. "
    "The user receives the files in the working directory, /workspace, and not those in /tmp. The "
    "file tools reach both. "
    f"A call is interrupted after {TIMEOUT_SECONDS:g} seconds, so run longer work in the background."
)
_CLEAN = (
    "Files in the working directory, /workspace, last between calls, and the user receives them. Nothing "
    "else lasts: not variables, imports, background processes or /tmp. "
    f"A call that runs over {TIMEOUT_SECONDS:g} seconds or out of memory changes no file."
)
WHAT_LASTS = f"{_LASTING if IS_SESSION else _CLEAN} {_describe_network()} {_describe_installing()}"
WHAT_LASTS += _describe_secrets()
