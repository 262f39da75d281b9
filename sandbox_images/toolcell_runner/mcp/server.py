"""Answers a child's calls with an MCP server, which is started at the first call."""

import os
import re
from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.wire.layout import SCRATCH, WORKSPACE
from toolcell_proto.wire.messages import CallContext, Invocation
from toolcell_runner.authoring.results import clean_text, returned
from toolcell_runner.mcp.client import Client
from toolcell_runner.mcp.command import fill_secrets, prepare_command
from toolcell_runner.mcp.connection import Connection, ServerError
from toolcell_runner.mcp.translation import read_result, read_tools

_INVALID_PARAMS = -32602
_PLACEHOLDER = "placeholder"
_COULD_NOT_CONNECT = r"(?i)connect(ion|error)|fetch failed|getaddrinfo|name resolution|unreachable"
_NO_NETWORK = "This server has no network. If it needs one, the caller must grant it network:HOST."


class Server:
    def __init__(self, command: Sequence[str], secret_names: Sequence[str]) -> None:
        self._command = command
        self._secret_names = secret_names
        self._client: Client | None = None

    def run(self, call: Invocation) -> CallResult:
        try:
            return self._call(call) if call.tool else self._describe()
        except ServerError as error:
            has_bad_arguments = self._client and error.code == _INVALID_PARAMS
            kind = ErrorKind.INVALID_ARGUMENTS if has_bad_arguments else ErrorKind.EXCEPTION
            return CallResult.failure(kind, clean_text(str(error)))

    def _call(self, call: Invocation) -> CallResult:
        try:
            values = from_json(bytes(call.arguments).strip() or b"{}", allow_inf_nan=False)
        except ValueError as error:
            return CallResult.failure(ErrorKind.INVALID_ARGUMENTS, f"The arguments are not JSON: {error}.")
        if not isinstance(values, dict):
            return CallResult.failure(ErrorKind.INVALID_ARGUMENTS, "The arguments must be a JSON object.")
        if not self._client:
            context: CallContext = from_json(call.context)
            self._client = self._start(context["workspace"], context["secrets"])
        return _with_network_advice(read_result(self._client.call_tool(call.tool, values)))

    def _describe(self) -> CallResult:
        # A load is given no secret, and many servers will not start while their variable is unset.
        folder = WORKSPACE if os.path.ismount(WORKSPACE) else SCRATCH
        client = self._start(folder, dict.fromkeys(self._secret_names, _PLACEHOLDER))
        return returned(read_tools(client.list_tools()))

    def _start(self, folder: str, secrets: Mapping[str, str]) -> Client:
        os.chdir(folder)
        program, *words = prepare_command(self._command)
        words = [fill_secrets(word, secrets) for word in words]
        env = {name: fill_secrets(value, secrets) for name, value in os.environ.items()}
        try:
            connection = Connection([program, *words], {**env, "PYTHONUNBUFFERED": "1", **secrets})
        except OSError as error:
            raise ServerError(
                f"The sandbox cannot run {program}: {error.strerror}. It has none of your programs. "
                "Name the server's package, as in `uvx --from PACKAGE PROGRAM` or `npx PACKAGE`, or with "
                "--package; or name an image that has the program."
            ) from None
        try:
            return Client(connection)
        except ServerError:
            connection.close()  # The next call starts another server.
            raise


def _with_network_advice(result: CallResult) -> CallResult:
    """With no network there is no gate, which would otherwise explain the refusal."""
    error = result.error
    if not error or os.environ.get("HTTPS_PROXY") or not re.search(_COULD_NOT_CONNECT, error.message):
        return result
    advised = error.model_copy(update={"message": f"{error.message}\n{_NO_NETWORK}"})
    return result.model_copy(update={"error": advised})
