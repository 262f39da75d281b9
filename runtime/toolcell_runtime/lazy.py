from importlib import import_module
from typing import Any


class LazyModule:
    """Stands in for a module, and imports it on first use. importlib's LazyLoader is not safe in threads."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)
