"""The format of a save: one pickle for each setting and variable, then a table of contents.

The pickles share one memo, so an object that two variables hold is still one object after a restore.
A pickler that has failed must not go on, as its memo then counts objects that were never written.
"""

import io
import json
import pickle
import warnings
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from toolcell import ToolFailure
from toolcell_runner.template.channel import RequestError

from . import interrupts, settings
from .chunks import Chunks, Reader, Writer
from .pickling import MEMO_PRELUDE, Pickler
from .unpickling import TolerantUnpickler

_FORMAT = 1
_CELLS = "(the source of cells)"


def save(chunks: Chunks, variables: dict[str, Any], cells: list[str]) -> list[str]:
    """Returns the names of what could not be pickled."""
    # Code comes first, since loading an object may call a method that uses modules and other globals.
    ordered = sorted(variables.items(), key=lambda item: _rank(type(item[1])))
    records = settings.read_settings() | dict(ordered) | {_CELLS: cells}
    with warnings.catch_warnings(action="ignore"):
        unsaved: list[str] = []
        nowhere = SimpleNamespace(write=lambda _: interrupts.check())
        untried = iter(records.items())
        while failed := _dump(Pickler(nowhere, lambda _: False, variables), untried):
            unsaved.append(failed)

        writer = Writer(chunks)
        while True:  # It is repeated only if a value fails now that did not in the trial.
            kept = {name: value for name, value in records.items() if name not in unsaved}
            writer.write(MEMO_PRELUDE)
            pickler = Pickler(writer, writer.write_buffer, variables)
            if not (failed := _dump(pickler, iter(kept.items()), writer)):
                break
            unsaved.append(failed)
            writer.start_over()
    writer.flush()
    contents = {"format": _FORMAT, "names": list(kept), "stream": writer.stream, "buffers": writer.buffers}
    chunks.append(json.dumps(contents).encode())
    return sorted(unsaved)


def restore(chunks: Chunks, namespace: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Returns the names of what could not be loaded, and the source of the cells."""
    contents = json.loads(chunks.read(-1))
    if contents["format"] != _FORMAT:
        raise ToolFailure("unreadable", "The variables were saved by another version of toolcell.")
    try:
        lost = _load(pickle.Unpickler, chunks, contents, namespace)
    except RequestError:
        raise
    except BaseException:
        lost = None
    if lost is None:  # Out here, the exception no longer holds what was loaded.
        for name in contents["names"]:
            namespace.pop(name, None)
        lost = _load(TolerantUnpickler, chunks, contents, namespace)
    return sorted(lost), namespace.pop(_CELLS, [])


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


def _load(kind: Any, chunks: Chunks, contents: dict[str, Any], namespace: dict[str, Any]) -> list[str]:
    file = io.BufferedReader(Reader(chunks, contents["stream"]))
    unpickler = kind(file, buffers=chunks.read_buffers(contents["buffers"]))
    unpickler.load()  # The prelude.
    lost = []
    for name in contents["names"]:
        value = unpickler.load()
        if value is TolerantUnpickler.BROKEN:
            lost.append(name)
        elif name in settings.SAVED:
            try:
                settings.write_setting(name, value)
            except Exception:
                lost.append(name)
        else:
            namespace[name] = value
    return lost
