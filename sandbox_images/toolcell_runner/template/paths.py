"""Notices the relative paths that module-level code misses, since it runs before the workspace is there."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LOOKUPS = [(os, "stat"), (os, "listdir"), (os, "scandir"), (io, "open"), (builtins, "open")]


@contextmanager
def noting_missed_paths(missed: list[str]) -> Iterator[None]:
    def watch(lookup: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*positional: Any, **named: Any) -> Any:
            try:
                return lookup(*positional, **named)
            except FileNotFoundError as error:
                path = os.path.normpath(os.fsdecode(error.filename or "/"))
                # A hidden file, such as `.env`, is the author's configuration. A model must not supply it.
                if not path.startswith(("/", ".")):
                    missed.append(path)
                raise

        return staticmethod(watched)  # Like a built-in, it does not become a method if a class holds it.

    plain = [(module, name, getattr(module, name)) for module, name in _LOOKUPS]
    for module, name, lookup in plain:
        setattr(module, name, watch(lookup))
    try:
        yield
    finally:
        for module, name, lookup in plain:
            setattr(module, name, lookup)
