"""Files, connections and pools. A `with` block leaves a closed one behind, which is no loss to report."""

import gc
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from .base import Reducer, refuse


class Closed:
    closed = True

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<closed {self._kind}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ValueError(f"The {self._kind} is closed.")

    def close(self) -> None:
        pass


def _if_closed(is_closed: Callable[[Any], object]) -> Reducer:
    return lambda obj: (Closed, (type(obj).__name__,)) if is_closed(obj) else refuse(obj)


def _reduce_file(file: Any) -> Any:
    if file.closed:
        return _make_closed_file, (getattr(file, "name", None), isinstance(file, io.TextIOBase))
    if isinstance(file, io.TextIOWrapper) and file not in (sys.stdout, sys.stderr):
        refuse(file)  # cloudpickle would make a StringIO of it.
    return None


def _make_closed_file(name: Any, is_text: bool) -> Any:
    with io.FileIO(os.devnull) as file:
        file.name = name
        return io.TextIOWrapper(file, "utf-8") if is_text else file


def _is_disconnected(connection: Any) -> bool:
    with suppress(sys.modules["sqlite3"].ProgrammingError):
        return connection.total_changes < 0  # type: ignore[no-any-return]
    return True


def _has_closed_file(reader_or_writer: Any) -> bool:
    files = (getattr(part, "__self__", part) for part in gc.get_referents(reader_or_writer))
    return any(isinstance(file, io.IOBase) and file.closed for file in files)


REDUCERS: dict[str, Reducer] = {
    "pandas.ExcelWriter": _if_closed(lambda writer: writer._handles.handle.closed),
    "_io._IOBase": _reduce_file,
    "tempfile._TemporaryFileWrapper": _reduce_file,
    "_csv.reader": _if_closed(_has_closed_file),
    "_csv.writer": _if_closed(_has_closed_file),
    "zipfile.ZipFile": _if_closed(lambda archive: not archive.fp),
    "socket.socket": _if_closed(lambda socket: socket.fileno() < 0),
    "sqlite3.Connection": _if_closed(_is_disconnected),
    "sqlite3.Cursor": _if_closed(lambda cursor: _is_disconnected(cursor.connection)),
    "concurrent.ThreadPoolExecutor": _if_closed(lambda executor: executor._shutdown),
    "concurrent.ProcessPoolExecutor": _if_closed(lambda executor: executor._shutdown_thread),
    "multiprocessing.Pool": _if_closed(lambda pool: pool._state != "RUN"),
}
