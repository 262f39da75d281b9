"""The defaults. In a bundle, this file holds what the caller chose instead."""

from typing import Any

IS_SESSION = False
TIMEOUT_SECONDS: float = 300
MEMORY_BYTES = 2 * 1024**3  # Enough for pandas to read, clean and write a CSV file of 200 MB.
DISK_BYTES = 2 * 1024**3
PACKAGES: tuple[str, ...] = ()
ACCESS: dict[str, Any] = {}
"""The fields `network` and `packages` of `Permissions`, where they are asked for."""
