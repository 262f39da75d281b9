"""Reads request bodies and writes call results. JSON with very many values is given to a child process.

Ten megabytes of small records take most of a second to parse and check. A thread would not help: it would
hold Python's lock, and so still stop the server for every other tenant.
"""

import logging
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import anyio.to_thread
from pydantic_core import from_json, to_json

from toolcell.loop.values import parse_json
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UnavailableError

log = logging.getLogger(__name__)

_MANY_VALUES = 20_000
# That many commas outside strings. It never backtracks, and reads no further than the last of them.
_MANY_COMMAS = re.compile(rb'(?:[^",]*+(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"[^",]*+)*+,){%d}+' % _MANY_VALUES)

Convert = Callable[[bytes], bytes]
Turn = AbstractAsyncContextManager[Any]
"""Entered for as long as a child works, so that a tenant has one at a time."""


async def read_body(body: bytes, turn: Turn) -> Any:
    """Raises ValueError, in words that complete "The body is"."""
    return from_json(await _in_child(_flatten_body, body, turn)) if _is_dense(body) else _parse_body(body)


async def write_result(result: bytes, turn: Turn) -> bytes:
    """A `ResultView` as JSON, from a `CallResult` as JSON."""
    if _is_dense(result):
        try:
            return await _in_child(_view_result, result, turn)
        except UnavailableError as error:  # The call has run, and a 503 would invite a repeat.
            log.warning("The server has to convert a large result itself. %s", error)
    return _view_result(result)


def _is_dense(text: bytes) -> bool:
    may_be = len(text) > 10 * _MANY_VALUES and text.count(b",") > _MANY_VALUES  # This is far quicker.
    return may_be and _MANY_COMMAS.match(text) is not None


def _parse_body(body: bytes) -> Any:
    """Python's own parser admits NaN, lone surrogates and depths that the ledger could not read back."""
    if b"\0" not in body:  # UTF-16 with no byte order mark can pass for UTF-8 that is full of NULs.
        with suppress(UnicodeDecodeError):
            return parse_json(body.decode("utf-8-sig"))
    raise ValueError("not UTF-8 text. Encode it as UTF-8")


def _flatten_body(body: bytes) -> bytes:
    """A call also takes its arguments as JSON text, which the server then has no need to parse."""
    value = _parse_body(body)
    if isinstance(value, dict) and isinstance(value.get("arguments"), dict):
        value["arguments"] = to_json(value["arguments"]).decode()
    return to_json(value)


def _view_result(result: bytes) -> bytes:
    from toolcell.server.views import ResultView  # A child that reads a body need not wait for this.

    return to_json(ResultView.of(CallResult.model_validate_json(result)))


class _Child:
    """It converts one text after another, and exits when the server does."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)

    def convert(self, convert: Convert, text: bytes) -> bytes | str:
        """A string is the message of a ValueError."""
        try:
            self._connection.send((convert, text))
            answer: bytes | str = self._connection.recv()
        except (OSError, EOFError):
            self.close()
            raise
        return answer

    def close(self) -> None:
        self._connection.close()
        self.process.wait()


_spare: list[_Child] = []
"""One is kept, since starting it takes longer than most conversions."""


async def _in_child(convert: Convert, text: bytes, turn: Turn) -> bytes:
    try:
        async with turn:
            child = _spare.pop() if _spare else None
            if not child or child.process.poll() is not None:
                child = _Child()
            answer = await anyio.to_thread.run_sync(child.convert, convert, text)
    except (OSError, EOFError) as error:
        raise UnavailableError("A process that converts JSON did not start, or ended too soon.") from error
    if _spare:
        await anyio.to_thread.run_sync(child.close)
    else:
        _spare.append(child)
    if isinstance(answer, str):
        raise ValueError(answer)
    return answer


def _serve() -> None:
    server = Connection(sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        while True:
            server.send(_try(*server.recv()))


def _try(convert: Convert, text: bytes) -> bytes | str:
    try:
        return convert(text)
    except ValueError as error:
        return str(error)
