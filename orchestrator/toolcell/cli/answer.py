"""Answering a call of one of the caller's tools."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import Json
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_RESULT_BYTES

if TYPE_CHECKING:
    from toolcell_proto.events import ToolRequested


def answer(
    call: Annotated[str, Argument(metavar="CALL", help="The call's id.", show_default=False)],
    output: Annotated[
        str | None, Argument(metavar="[OUTPUT]", help="What the model reads, or - to read it from stdin.")
    ] = None,
    error: Annotated[str | None, Option(metavar="TEXT", help="Why there is no output.")] = None,
    json: Json = False,
) -> None:
    """Give its result to a call of one of the caller's tools.

    \b
    Example:
      toolcell answer 5f0c9a1e7b2d4c6a8e10.1.0 "Oslo"
    """
    if (output is None) == (error is None):
        raise UsageError("Give either an output or --error TEXT.")
    with open_client() as client:
        job = client.job(call.partition(".")[0])
        job.answer(call, output and console.read_if_dash(output, MAX_RESULT_BYTES), error=error)
        requests = job.requests
        console.show_either(json, {"job_id": job.id, "call": call, "requests": requests}, f"Answered {call}.")
        explain_requests(requests)
        if not requests and not client.status().roles:
            client.note_if_nothing_runs(job.id)


def explain_requests(requests: "list[ToolRequested]") -> None:
    for request in requests:
        call = f"{request.full_name}({console.as_json(request.arguments)})"
        console.note(f"Answer needed: {call}\n  toolcell answer {request.call_id} OUTPUT", color="yellow")
