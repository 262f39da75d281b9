"""The defaults. In a bundle, this file holds what the caller chose instead."""

from typing import Any

# Enough for pandas to read, clean and write a CSV file of 200 MB.
LIMITS: dict[str, Any] = {"timeout": 300, "memory": "2GB", "disk": "2GB"}
PACKAGES: tuple[str, ...] = ()
