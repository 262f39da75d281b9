"""The command that says why a job waits, or what the stack is doing."""

from typing import TYPE_CHECKING

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import AnyJob, Json

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient
    from toolcell.client.blocking import Job
    from toolcell_runtime.ledger.status import RoleStatus


def status(job: AnyJob = None, json: Json = False) -> None:
    """Say why a job waits, or show the roles, their sandboxes and the queues.

    \b
    Examples:
      toolcell status
      toolcell status 5f0c9a1e7b2d4c6a8e10
    """
    with open_client() as client:
        if job:
            _show_job(client, client.job(job), json)
        else:
            _show_stack(client, json)


def _show_job(client: "CommandClient", job: "Job", json: bool) -> None:
    from toolcell.cli.attending import explain_requests
    from toolcell.cli.follow import explain_approvals

    state = job.state()
    if json:
        waits = {"waiting": state.waiting, "pending": state.pending, "requests": state.requests}
        console.show_json(state.summary.model_dump(mode="json") | waits)
        return
    console.show(f"{job.id}: {state.summary.status}")
    if state.waiting:
        console.show(f"{state.waiting}, for {console.age(state.waiting.since)}")
        if not (state.pending or state.requests or client.status().roles):
            client.note_if_nothing_runs(job.id)
    if state.summary.status.finished and not (result := job.result()).ok:
        console.show(f"{result.finish_reason}: {result.error or ''}")
    explain_approvals(state.pending)
    explain_requests(state.requests)


def _show_stack(client: "CommandClient", json: bool) -> None:
    stack = client.status()
    if json:
        console.show_json(stack)
        return
    if stack.roles:
        headings = ("ROLE", "HOST", "BUSY", "MEMORY", "SANDBOXES", "TOOLSETS", "QUEUES")
        console.show_table(headings, map(_role_row, stack.roles))
        for role in stack.roles:
            if role.outage:
                console.show(f"{role.id} is waiting for {role.outage}.")
    else:
        console.show("No worker or orchestrator is running. `toolcell up` starts one of each.")
    console.show()
    rows = ((q.name, q.depth, f"{q.oldest_seconds:.0f} s" if q.depth else "") for q in stack.queues)
    console.show_table(("QUEUE", "WAITING", "OLDEST"), rows)


def _role_row(role: "RoleStatus") -> tuple[object, ...]:
    sandboxes, toolsets = sum(role.sandboxes.values()), len(role.sandboxes)
    memory = role.memory and f"{role.engine_used_bytes / 2**30:.1f}/{role.memory.budget_bytes / 2**30:.1f} GB"
    slots = f"{role.busy}/{role.slots}"
    return role.id, role.host, slots, memory or "", sandboxes, toolsets, " ".join(role.queues)
