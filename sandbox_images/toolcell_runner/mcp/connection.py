"""A server's process, and JSON-RPC over its standard streams. The supervisor holds it to the limits."""

import itertools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

from toolcell_proto.limits import MAX_RESULT_BYTES, MB

MAX_MESSAGE_BYTES = 3 * MAX_RESULT_BYTES  # A result may come twice, as data and as escaped text.

_METHOD_NOT_FOUND = -32601
_EXIT_SECONDS = 2


class ServerError(Exception):
    """The server cannot be started or understood, or has answered with an error."""

    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._ids = itertools.count(1)
        # A thread writes, or a long request would deadlock with a server that prints before it reads.
        self._writer = ThreadPoolExecutor(max_workers=1)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._writer.shutdown()
        self._output.close()
        with suppress(BrokenPipeError):
            self._input.close()

    def notify(self, method: str) -> None:
        self._send({"method": method})

    def request(self, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        id = next(self._ids)
        self._send({"id": id, "method": method, "params": params})
        while True:
            message = self._receive()
            if "method" in message:
                self._answer(message)
            elif message.get("id") == id or (message.get("id") is None and "error" in message):
                return _result_of(message)

    def _answer(self, request: Mapping[str, Any]) -> None:
        """Refuse a server's own requests, such as for sampling, elicitation or roots, but answer a ping."""
        if "id" in request:
            refusal = {"error": {"code": _METHOD_NOT_FOUND, "message": "This client only calls tools."}}
            self._send({"id": request["id"], **({"result": {}} if request["method"] == "ping" else refusal)})

    def _send(self, message: Mapping[str, Any]) -> None:
        self._writer.submit(self._write, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _write(self, line: bytes) -> None:
        self._input.write(line)  # If the server has gone, the reader says how.
        self._input.flush()

    def _receive(self) -> dict[str, Any]:
        """The next message. Whatever else the server writes is passed on as the call's prints."""
        while True:
            if not (line := self._read_line()):
                self._end_as_the_server_did()
            junk, message = split_line(line)
            os.write(1, junk)
            if message:
                return message
            if b'"jsonrpc"' in junk and junk.startswith(b"{"):
                raise ServerError("The MCP server sent a message that is not valid JSON.")

    def _read_line(self) -> bytes:
        line = self._output.readline(MAX_MESSAGE_BYTES)
        if len(line) < MAX_MESSAGE_BYTES:
            return line
        while line and not line.endswith(b"\n"):
            line = self._output.readline(MB)
        raise ServerError(
            f"The MCP server sent a message of over {MAX_MESSAGE_BYTES // MB} MB. Ask it for less."
        )

    def _end_as_the_server_did(self) -> NoReturn:
        """Exit with the server's status, since the supervisor reports a crash from how this process ends."""
        try:
            code = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            print("The MCP server closed its standard output.", file=sys.stderr)
            code = 1
        if code < 0:
            with suppress(OSError):  # SIGKILL has no handler to reset.
                signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        os._exit(code)


def split_line(line: bytes) -> tuple[bytes, dict[str, Any] | None]:
    """A line's stray text, such as a print with no newline, and the message that follows it."""
    start = max(line.find(b"{"), 0)
    with suppress(ValueError, RecursionError):
        message = json.loads(line[start:].decode(errors="replace"))
        if isinstance(message, dict) and "jsonrpc" in message:
            return line[:start], message
    return line, None


def _result_of(response: Mapping[str, Any]) -> dict[str, Any]:
    match response:
        case {"error": {"message": str(message), **rest}}:
            raise ServerError(f"The MCP server answered with an error: {message}", rest.get("code", 0))
        case {"result": dict(result)}:
            return result
    raise ServerError("The MCP server's answer is neither a result nor an error.")
