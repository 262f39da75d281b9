"""Reads request bodies and writes call results. JSON with very many values is given to a child process.

Ten megabytes of small records take most of a second to parse and check. A thread would not help: it would
hold Python's lock, and so still stop the server for every other tenant.
"""

import logging
import re
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import anyio
from pydantic_core import from_json, to_json

from toolcell.loop.values import parse_json
from toolcell_proto.calls import CallResult
from toolcell_proto.errors import UnavailableError

log = logging.getLogger(__name__)

_MANY_VALUES = 20_000
# That many commas outside strings. It never backtracks, and reads no further than the last of them.
_MANY_COMMAS = re.compile(rb'(?:[^",]*+(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"[^",]*+)*+,){%d}+' % _MANY_VALUES)
_REFUSED = 3  # The child's exit status when its output is the message of a ValueError.

Turn = AbstractAsyncContextManager[Any]
"""Entered for as long as a child runs, so that a tenant has one at a time."""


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


async def _in_child(convert: Callable[[bytes], bytes], text: bytes, turn: Turn) -> bytes:
    command = [sys.executable, "-P", "-m", __name__, convert.__name__]
    try:
        async with turn:
            child = await anyio.run_process(command, input=text, check=False, start_new_session=True)
    except* (anyio.BrokenResourceError, OSError) as errors:
        raise UnavailableError("A process that converts JSON did not start, or ended too soon.") from errors
    if child.returncode == _REFUSED:
        raise ValueError(child.stdout.decode())
    if child.returncode:
        cause = child.stderr.decode(errors="replace")[-500:]
        raise UnavailableError(f"A process that converts JSON ended with status {child.returncode}. {cause}")
    return child.stdout


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(globals()[sys.argv[1]](sys.stdin.buffer.read()))
    except ValueError as error:
        sys.stdout.buffer.write(str(error).encode())
        sys.exit(_REFUSED)
