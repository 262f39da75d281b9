"""Turns a sandbox's ANSWER or FAILURE into a result, trusting only what a tool may claim."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from toolcell_proto.calls import KINDS_FROM_SANDBOX, CallError, CallResult, ErrorKind, Image
from toolcell_proto.errors import LoadError, UnavailableError
from toolcell_proto.limits import MAX_JSON_DEPTH, MAX_RESULT_BYTES, MAX_TOOLS, MB, is_too_deep
from toolcell_proto.message import Message
from toolcell_proto.tools import ToolSpec
from toolcell_proto.wire.frames import FrameError
from toolcell_proto.wire.messages import Failure
from toolcell_workers import unparsed

_NO_RESULT = "The tool gave no result: "
_FILES_DROPPED = (
    "The files that the tool wrote in its working directory were not kept. "
    "To keep them, it needs Permissions(filesystem=True). Temporary files belong in /tmp."
)
_MAX_LOAD_MESSAGE = 10_000


class _Answer(Message):
    output: Any = None
    message: str | None = None
    images: tuple[Image, ...] = ()
    error: CallError | None = None
    left_files: bool = False


def read_answer(payload: bytes) -> CallResult:
    try:
        if len(payload) > unparsed.LARGE_BYTES:
            answer = _Answer.model_validate(unparsed.read_fields(payload))
        else:
            answer = _Answer.model_validate_json(payload)
    except RecursionError:
        return _too_deep()
    except ValueError as invalid:
        if (
            isinstance(invalid, ValidationError)
            and "recursion limit" in invalid.errors(include_input=False)[0]["msg"]
        ):
            return _too_deep()
        return crashed("what it sent back is not a result")
    error = answer.error
    if error and error.kind not in KINDS_FROM_SANDBOX:
        return crashed("it claimed an outcome that is not a tool's to claim")
    if is_too_deep(error.details if error else answer.output):
        return _too_deep()
    if error:
        retryable = error.retryable and error.kind is ErrorKind.FAILED
        return CallResult(error=error.model_copy(update={"retryable": retryable, "may_have_run": False}))
    notices = (_FILES_DROPPED,) if answer.left_files else ()
    return CallResult(output=answer.output, images=answer.images, message=answer.message, notices=notices)


def read_failure(payload: bytes, seconds: float, memory_bytes: int) -> CallResult:
    """The supervisor's account of why there is no answer."""
    kind, detail = Failure.decode(payload)
    match kind:
        case ErrorKind.TIMEOUT:
            return timed_out(seconds, importing=bool(detail))
        case ErrorKind.OUT_OF_MEMORY:
            return out_of_memory(memory_bytes)
        case ErrorKind.CANCELLED:
            return cancelled()
        case ErrorKind.CRASHED:
            return crashed(detail)
        case ErrorKind.OUTPUT_TOO_LARGE:
            return CallResult.failure(
                ErrorKind.OUTPUT_TOO_LARGE,
                f"The result is {detail} bytes, and the most is {MAX_RESULT_BYTES // MB} MB. "
                "Return less, or write it to a file in the workspace.",
            )
    raise FrameError("an unknown failure")


def read_tools(result: CallResult, toolset: str, seconds: float, memory_bytes: int) -> tuple[ToolSpec, ...]:
    """The tools that a sandbox described, or an error that says why it did not."""
    match result.error:
        case None:
            return _validate_tools(unparsed.parsed(result.output), toolset)
        case CallError(kind=ErrorKind.CANCELLED):
            raise UnavailableError(f"The loading of {toolset} was stopped.")
        case CallError(kind=ErrorKind.UNAVAILABLE):
            raise UnavailableError(result.error.message)
        case CallError(kind=ErrorKind.TIMEOUT):
            reason = (
                f"its import hit the timeout of {seconds:g} s. "
                "Move slow work into the tools, or raise TOOLCELL_LOAD_SECONDS on the worker."
            )
        case CallError(kind=ErrorKind.OUT_OF_MEMORY):
            reason = (
                f"its import needs more than {memory_bytes / MB:g} MB of memory, "
                "the operator's ceiling or all that the worker has."
            )
        case CallError(kind=ErrorKind.EXCEPTION):
            raise LoadError(result.error.message[:_MAX_LOAD_MESSAGE])
        case _:
            reason = f"{result.error.message.removeprefix(_NO_RESULT)}\n{result.stderr[-2000:]}".rstrip()
    raise LoadError(f"{toolset} cannot be loaded: {reason[:_MAX_LOAD_MESSAGE]}")


def timed_out(seconds: float, *, importing: bool = False) -> CallResult:
    message = f"The tool did not finish in {seconds:g} s, and was stopped. The limit is its `timeout` option."
    if importing:
        message = "The tool's file did not finish importing in time, and was stopped."
    return CallResult.failure(ErrorKind.TIMEOUT, message)


def out_of_memory(memory_bytes: int) -> CallResult:
    return CallResult.failure(
        ErrorKind.OUT_OF_MEMORY,
        f"The tool needed more than {memory_bytes / MB:g} MB of memory, and was stopped. "
        "The limit is its `memory` option.",
    )


def crashed(reason: str) -> CallResult:
    return CallResult.failure(ErrorKind.CRASHED, f"{_NO_RESULT}{reason}.")


def unavailable(cause: str) -> CallResult:
    """A fault of the infrastructure. No sandbox can claim one."""
    return CallResult.failure(ErrorKind.UNAVAILABLE, cause)


def cancelled() -> CallResult:
    return CallResult.failure(ErrorKind.CANCELLED, "The call was cancelled.")


def _validate_tools(described: Any, toolset: str) -> tuple[ToolSpec, ...]:
    with suppress(ValidationError):
        if isinstance(described, list) and 0 < len(described) <= MAX_TOOLS:
            tools = tuple(ToolSpec.model_validate(each) for each in described)
            if len({tool.name for tool in tools}) == len(tools):
                return tools
    raise LoadError(f"{toolset} cannot be loaded: what its sandbox sent back is not a list of tools.")


def _too_deep() -> CallResult:
    message = f"The result is nested more than {MAX_JSON_DEPTH} levels deep. Return something flatter."
    return CallResult.failure(ErrorKind.OUTPUT_TOO_LARGE, message)
