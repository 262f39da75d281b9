"""How a call or a job ended, in the words that every view uses."""

from typing import NamedTuple

from toolcell.timeline.entries import State
from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.jobs import FinishReason, JobResult
from toolcell_proto.sessions import CELL_TOOL, SHELL_TOOL

_STATES = {ErrorKind.DENIED: State.DENIED, ErrorKind.CANCELLED: State.CANCELLED}
_LABELS = {ErrorKind.TIMEOUT: "timed out", ErrorKind.OUTCOME_UNKNOWN: "worker lost"}


class Outcome(NamedTuple):
    state: State
    label: str
    error: str | None = None
    """The kind of failure, for a span."""


def outcome_of(name: str, result: CallResult) -> Outcome:
    if error := result.error:
        label = _LABELS.get(error.kind, error.kind.replace("_", " "))
        if error.may_have_run:
            return Outcome(State.UNKNOWN, f"{label}, may have run", error.kind.value)
        if error.kind is ErrorKind.CANCELLED and not result.attempts:
            label = "cancelled, never started"
        return Outcome(_STATES.get(error.kind, State.FAILED), label, error.kind.value)
    if is_program(name, result) and (code := result.output["exit_code"]):
        return Outcome(State.FAILED, f"exit code {code}", "exit_code")
    return Outcome(State.SUCCEEDED, "done")


def is_program(name: str, result: CallResult) -> bool:
    """Whether a code tool ran a program. Such a call succeeds even if the program fails."""
    output = result.output
    return (
        name in (CELL_TOOL, SHELL_TOOL) and isinstance(output, dict) and type(output.get("exit_code")) is int
    )


def cause_of(result: JobResult) -> str | None:
    """Why a job failed. None if it succeeded or was cancelled."""
    if result.finish_reason in (FinishReason.STOP, FinishReason.CANCELLED):
        return None
    return result.error or f"The job ended with {result.finish_reason}."
