"""Commands for batches: their totals and budgets, retrying their failures, and deleting."""

import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import TABLE_ROWS, AnyJob, Group, Json, check_job_or_group
from toolcell_proto.errors import NotFoundError, UsageError

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient
    from toolcell_runtime.ledger.groups import GroupSummary

MaxCost = Annotated[
    float | None, Option("--group-max-cost", metavar="DOLLARS", help="The whole group's budget in dollars.")
]
MaxTokens = Annotated[
    int | None, Option("--group-max-tokens", metavar="N", help="The whole group's budget in tokens.")
]

_MAX_EXPLAINED = 10


def groups(
    group: Group = None,
    max_cost: MaxCost = None,
    max_tokens: MaxTokens = None,
    no_budget: Annotated[bool, Option("--no-budget", help="Remove the group's budget.")] = False,
    json: Json = False,
) -> None:
    """List groups with their totals, newest first, or set the budget of one.

    \b
    Examples:
      toolcell groups
      toolcell groups --group sums --group-max-cost 20
    """
    with open_client() as client:
        limit = None if json else TABLE_ROWS
        found = [client.group(group).summary()] if group else client.groups(limit=limit)
        change_budget(client, group, max_cost, max_tokens, anew=no_budget)
        if group:
            found = [found[0].model_copy(update={"budget": client.group(group).budget()})]
    if json:
        console.show_json(found[0] if group else found)
    elif found:
        console.show_table(("GROUP", "JOBS", "TOKENS", "COST", "BUDGET"), map(_group_row, found))
        if len(found) == TABLE_ROWS:
            console.note(f"These are the newest {TABLE_ROWS}; --json lists them all.", dim=True)
    else:
        console.note("There are no groups.")


def retry(
    job: AnyJob = None,
    group: Group = None,
    cancelled: Annotated[bool, Option("--cancelled", help="Retry the group's cancelled jobs too.")] = False,
    max_cost: MaxCost = None,
    max_tokens: MaxTokens = None,
    json: Json = False,
) -> None:
    """Have a job, or a group's failed jobs, go on from where they stopped. No call is repeated.

    \b
    Examples:
      toolcell retry --group sums
      toolcell retry --group sums --group-max-cost 20
    """
    check_job_or_group(job, group)
    with open_client(runs_jobs=False) as client:
        if group:
            client.check_group(group)
        change_budget(client, group, max_cost, max_tokens)
        if job:
            (found := client.job(job)).retry()
            console.show_either(json, found.summary, f"Queued job {job} again.")
            client.note_if_nothing_runs(job)
        elif group:
            done = client.group(group).retry(cancelled=cancelled)
            text = f"Queued {console.counted(done.retried, 'job')} of {group} again."
            console.show_either(json, done, text)
            for id, reason in list(done.skipped.items())[:_MAX_EXPLAINED]:
                console.note(f"Job {id} was left as it is: {reason}.", color="yellow")
            if len(done.skipped) > _MAX_EXPLAINED:
                console.note(f"In all, {len(done.skipped)} were left; --json lists them.", color="yellow")
            if done.retried:
                client.note_if_nothing_runs(f"--group {shlex.quote(group)}")
            raise Exit(1 if done.skipped else 0)


def delete(
    id: Annotated[
        str | None, Argument(metavar="[ID]", help="A job, a session or a workspace.", show_default=False)
    ] = None,
    group: Group = None,
    json: Json = False,
) -> None:
    """Delete a job, a whole group, a session or a workspace, for good. What is running is cancelled.

    \b
    Examples:
      toolcell delete 5f0c9a1e7b2d4c6a8e10
      toolcell delete --group sums
    """
    if bool(id) == bool(group):
        raise UsageError("Give either an id or --group NAME.")
    with open_client() as client:
        if group:
            console.progress.show(f"deleting {group}")
            count = client.group(group).delete()
            text = f"Deleted {group}, with {console.counted(count, 'job')}."
            console.show_either(json, {"group": group, "deleted": count}, text)
        elif id:
            kind, kept_by = _delete_by_id(client, id)
            console.show_either(json, {"id": id, "kind": kind, "kept_by": kept_by}, f"Deleted {kind} {id}.")
            if kept_by:
                later = ", ".join(kept_by)
                console.note(
                    f"Its conversation stays until the jobs that continued it go: {later}.", "yellow"
                )


def change_budget(
    client: "CommandClient",
    group: str | None,
    max_cost: float | None,
    max_tokens: int | None,
    *,
    anew: bool = False,
) -> None:
    """A limit that is not given stays as it is, unless the budget is set `anew`."""
    limits: dict[str, Any] = {"max_cost": max_cost, "max_tokens": max_tokens}
    if not (given := {name: limit for name, limit in limits.items() if limit is not None}) and not anew:
        return
    if not group:
        raise UsageError("A group's budget needs --group NAME.")
    current: dict[str, Any] = {} if anew else client.group(group).budget().model_dump()
    client.group(group).set_budget(**current | given)


def _delete_by_id(client: "CommandClient", id: str) -> tuple[str, list[str]]:
    with suppress(NotFoundError):
        return "job", client.job(id).delete()
    with suppress(NotFoundError):
        client.session(id=id).delete()
        return "session", []
    client.find_workspace(id).delete()
    return "workspace", []


def _group_row(group: "GroupSummary") -> tuple[object, ...]:
    usage, budget = group.usage, group.budget
    limits = (
        budget.max_cost and f"${budget.max_cost:g}",
        budget.max_tokens and f"{budget.max_tokens:,} tokens",
    )
    return (
        console.one_line(group.name, 60),
        ", ".join(f"{count} {status}" for status, count in group.counts.items() if count),
        f"{usage.total_tokens:,}",
        console.dollars(usage.cost) or ("unknown" if usage.requests else ""),
        ", ".join(str(limit) for limit in limits if limit),
    )
