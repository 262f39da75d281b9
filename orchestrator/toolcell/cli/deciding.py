"""Commands for a call that waits for a person: for approval, or for its answer."""

from typing import Annotated

from typer import Argument, Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import Json
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_RESULT_BYTES

Target = Annotated[
    str,
    Argument(
        metavar="CALL", help="A call's id, or the id of a job with one call waiting.", show_default=False
    ),
]
All = Annotated[bool, Option("--all", help="Decide every call that the job has waiting.")]


def approve(call: Target, all: All = False, json: Json = False) -> None:
    """Let a waiting call run.

    \b
    Example:
      toolcell approve 5f0c9a1e7b2d4c6a8e10.1.0
    """
    _decide(call, all, json, approved=True)


def deny(
    call: Target,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Told to the model.")] = None,
    all: All = False,
    json: Json = False,
) -> None:
    """Refuse a waiting call. The model is told, and the job goes on.

    \b
    Example:
      toolcell deny 5f0c9a1e7b2d4c6a8e10.1.0 --reason "Keep that file."
    """
    _decide(call, all, json, approved=False, reason=reason)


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
    from toolcell.cli.attending import explain_requests
    from toolcell_proto.jobs import job_id_of

    if (output is None) == (error is None):
        raise UsageError("Give either an output or --error TEXT.")
    with open_client() as client:
        job = client.job(job_id_of(call))
        job.answer(call, output and console.read_if_dash(output, MAX_RESULT_BYTES), error=error)
        requests = job.requests
        console.show_either(json, {"job_id": job.id, "call": call, "requests": requests}, f"Answered {call}.")
        explain_requests(requests)
        if not requests and not client.status().roles:
            client.note_if_nothing_runs(job.id)


def _decide(target: str, every: bool, json: bool, *, approved: bool, reason: str | None = None) -> None:
    from toolcell.cli.follow import explain_approvals
    from toolcell_proto.jobs import job_id_of

    with open_client() as client:
        job = client.job(job_id_of(target))
        is_call = "." in target
        if is_call and every:
            raise UsageError(f"--all takes the job's id, {job.id}, and not a call's.")
        call_ids = [target] if is_call else [request.call_id for request in job.pending]
        if not call_ids:
            raise UsageError(f"Job {job.id} is {job.status}, with no call waiting for a decision.")
        if len(call_ids) > 1 and not every:
            explain_approvals(job.pending)
            raise UsageError(f"{len(call_ids)} calls are waiting. Name one, or pass --all.")
        for each in call_ids:
            job.approve(each) if approved else job.deny(each, reason)
        pending = job.pending
        record = {"job_id": job.id, "approved": approved, "calls": call_ids, "pending": pending}
        console.show_either(json, record, f"{'Approved' if approved else 'Denied'} {', '.join(call_ids)}.")
        explain_approvals(pending)
        if not pending and not client.status().roles:
            client.note_if_nothing_runs(job.id)
