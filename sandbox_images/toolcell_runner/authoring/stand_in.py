"""The `toolcell` that a file imports inside a sandbox, where the real package is not installed.

A file may hold both tools and the agent that uses them. So the names for writing tools are real,
and the others can be imported and constructed but do nothing.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

from toolcell_proto import errors
from toolcell_runner import authoring

# Defined up front, for `from toolcell import *`.
_USUAL_NAMES = ("Agent", "AsyncClient", "Client", "ScriptedModel", "code_tools", "hosted_tool")


class HostOnlyError(errors.UsageError):
    """Sandboxed code tried to run an agent or to use a client."""


class _Inert:
    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise HostOnlyError(f"{type(self).__name__}.{name} cannot be used inside a sandbox.")

    def as_tool(self, *arguments: object, **options: object) -> "_Inert":
        return self

    def __enter__(self, *_: object) -> NoReturn:
        raise HostOnlyError(f"{type(self).__name__} cannot be used inside a sandbox.")

    __exit__ = __aenter__ = __aexit__ = __iter__ = __enter__


def _caller_tool(function: object = None, /, **options: object) -> object:
    """Returns the function unchanged, since a caller's tool never runs in a sandbox."""
    return function or _caller_tool


class _InertModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, type(name, (_Inert,), {}))
        return getattr(self, name)


class _Importer:
    """Serves `toolcell` and every module beneath it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "toolcell":
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _InertModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: getattr(authoring, name) for name in authoring.__all__})
        vars(module).update({name: value for name, value in vars(errors).items() if isinstance(value, type)})
        vars(module).update(caller_tool=_caller_tool)
        for name in _USUAL_NAMES:
            getattr(module, name)


def install_toolcell_module() -> None:
    importer = _Importer()
    sys.meta_path.insert(0, importer)
    module = sys.modules["toolcell"] = module_from_spec(ModuleSpec("toolcell", importer, is_package=True))  # type: ignore[arg-type]
    importer.exec_module(module)
