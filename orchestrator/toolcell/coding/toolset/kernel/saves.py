"""The format of a save: one pickle for each setting and variable, then a table of contents.

The globals of the user's own modules are variables too, named `module.name`. To import such a module again
would lose its state, and repeat whatever its top level does.

The pickles share one memo, so an object that two variables hold is still one object after a restore.
A pickler that has failed must not go on, as its memo then counts objects that were never written.
"""

import io
import json
import pickle
import sys
import warnings
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from toolcell import ToolFailure
from toolcell_runner.template.channel import RequestError

from . import interrupts, settings
from .chunks import Chunks, Reader, Writer
from .imports import Imports
from .pickling import MEMO_PRELUDE, Pickler
from .reducers.code import by_value
from .tracebacks import summarize
from .unpickling import Broken, TolerantUnpickler

_FORMAT = 3  # A save names the functions that rebuild its objects, so to move one is to change the format.
_SHELL = "(the source of cells)"
_SET_BY_PYTHON = {"__builtins__", "__cached__", "__loader__", "__spec__", "__warningregistry__"}


def save(chunks: Chunks, imports: Imports, variables: dict[str, Any], shell_state: object) -> list[str]:
    """Returns the names of what could not be pickled."""
    modules = imports.own_modules()
    by_value.clear()
    by_value.update(modules, ["__main__"])
    variables = {
        f"{module}.{name}": value
        for module in modules
        for name, value in vars(sys.modules[module]).copy().items()
        if name not in _SET_BY_PYTHON
    } | variables
    # Code comes first, since loading an object may call a method that uses modules and other globals.
    ordered = sorted(variables.items(), key=lambda item: _rank(type(item[1])))
    records = settings.read_settings() | dict(ordered) | {_SHELL: shell_state}
    arrays: dict[int, int | None] = {}
    with warnings.catch_warnings(action="ignore"):
        unsaved: list[str] = []
        nowhere = SimpleNamespace(write=lambda _: interrupts.check())
        untried = iter(records.items())
        while failed := _dump(Pickler(nowhere, lambda _: False, arrays), untried):
            unsaved.append(failed)

        writer = Writer(chunks)
        while True:  # It is repeated only if a value fails now that did not in the trial.
            kept = {name: value for name, value in records.items() if name not in unsaved}
            writer.write(MEMO_PRELUDE)
            pickler = Pickler(writer, writer.write_buffer, arrays)
            if not (failed := _dump(pickler, iter(kept.items()), writer)):
                break
            unsaved.append(failed)
            writer.start_over()
    writer.flush()
    contents = {"format": _FORMAT, "names": list(kept), "stream": writer.stream, "buffers": writer.buffers}
    chunks.append(json.dumps(contents | {"modules": modules, "unsaved": unsaved}).encode())
    return sorted(unsaved)


def restore(chunks: Chunks, imports: Imports, namespace: dict[str, Any]) -> tuple[dict[str, str], Any]:
    """Returns the error of each name that could not be loaded, and the shell's state."""
    contents = json.loads(chunks.read(-1))
    if contents["format"] != _FORMAT:
        raise ToolFailure("unreadable", "The variables were saved by another version of toolcell.")
    with imports.recreating(contents["modules"]):
        places = {}
        for name in contents["names"]:
            module, _, key = name.rpartition(".")
            places[name] = (
                (vars(sys.modules[module]), key) if module in contents["modules"] else (namespace, name)
            )
        try:
            lost = _load(pickle.Unpickler, chunks, contents, places)
        except RequestError:
            raise
        except BaseException:
            lost = None
        if lost is None:  # Out here, the exception no longer holds what was loaded.
            for home, key in places.values():
                if not key.startswith("__"):  # Imports need `__name__` and `__path__`.
                    home.pop(key, None)
            lost = _load(TolerantUnpickler, chunks, contents, places)
    imports.note_losses([*lost, *contents["unsaved"]])
    return lost, namespace.pop(_SHELL, None)


def _rank(kind: type) -> int:
    ranks = (ModuleType, str | int | float, FunctionType | type, object)
    return next(rank for rank, kinds in enumerate(ranks) if issubclass(kind, kinds))


def _dump(pickler: Pickler, records: Iterator[tuple[str, Any]], writer: Writer | None = None) -> str | None:
    """Stops at the first record that fails, and returns its name."""
    for name, value in records:
        try:
            pickler.dump(value)
        except RequestError:
            raise
        except BaseException:
            interrupts.check()
            return name
        if writer:
            writer.end_record()
    return None


def _load(kind: Any, chunks: Chunks, contents: dict[str, Any], places: dict[str, Any]) -> dict[str, str]:
    file = io.BufferedReader(Reader(chunks, contents["stream"]))
    unpickler = kind(file, buffers=chunks.read_buffers(contents["buffers"]))
    unpickler.load()  # The prelude.
    lost = {}
    for name, (home, key) in places.items():
        value = unpickler.load()
        if type(value) is Broken:
            lost[name] = value.error
        elif key in settings.SAVED:
            try:
                settings.write_setting(name, value)
            except Exception as error:
                lost[name] = summarize(error)
        else:
            home[key] = value
    return lost
