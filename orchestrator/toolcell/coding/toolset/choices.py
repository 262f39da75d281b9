"""The defaults. In a bundle, this file holds what the caller chose instead."""

from typing import Any

from toolcell_proto.limits import CODE_TOOLS_BYTES

IS_SESSION = False
TIMEOUT_SECONDS: float = 300
MEMORY_BYTES = DISK_BYTES = CODE_TOOLS_BYTES
PACKAGES: tuple[str, ...] = ()
ACCESS: dict[str, Any] = {}
"""The fields `network`, `packages` and `secrets` of `Permissions`, where they are asked for."""
STUBS = ""
FUNCTIONS = "[]"
CLASSES: tuple[str, ...] = ()
"""These three describe the tools that the code can call: see `Stubs`."""
