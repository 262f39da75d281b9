"""Commands that start jobs and follow them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from toolcell.cli import console
from toolcell.cli.agent_options import AgentOptions, RequestOptions
from toolcell.cli.connect import open_client
from toolcell.cli.groups import MaxCost, MaxTokens, change_budget
from toolcell.cli.options import AnyJob, Files, Group, Json, Out, ToolOptions, check_job_or_group
from toolcell_proto.errors import UsageError
from toolcell_proto.limits import MAX_PROMPT_BYTES

if TYPE_CHECKING:
    from toolcell.client.blocking import Job

After = Annotated[str | None, Option(metavar="JOB", help="Continue this job's messages and workspace.")]

_PROMPT_HELP = "What to ask, or - to read it."


def run(
    prompt: Annotated[str, Argument(metavar="PROMPT", help=_PROMPT_HELP, show_default=False)],
    options: AgentOptions,
    loading: ToolOptions,
    request: RequestOptions,
    files: Files = None,
    out: Out = None,
    after: After = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Cancel the job after this long.")
    ] = None,
    json: Json = False,
) -> None:
    """Run a job and stream it. Ctrl-C cancels it.

    \b
    Examples:
      toolcell run "What is 15 + 27?" --tools tools.py --model google:gemini-3.8-flash
      toolcell run "What is 15 + 27?" --agent agent.toml --max-cost 0.50
    """
    from toolcell.cli.agents import AgentPlan, read_request
    from toolcell.cli.follow import approval_prompt, follow, report_and_exit
    from toolcell.cli.time_limit import time_limit

    asked = read_request(console.read_if_dash(prompt, MAX_PROMPT_BYTES), request)
    plan = AgentPlan(options, loading)
    with open_client(loads_tools=True) as client:
        client.stack.ensure_roles("orchestrator")  # It takes longer to start than the tools take to load.
        with time_limit(timeout):
            agent = plan.build(client, has_files=bool(files), out=out)
            job = client.submit(agent, **asked, files=files or (), after=after, on_approval=approval_prompt())
            try:
                with redirect_stdout(sys.stderr) if json else _typed_answer(job):
                    finished = follow(job, is_own=True)
            except BaseException:
                job.cancel()
                console.note(f"Cancelled job {job.id}.")
                if out:
                    console.note_how_to_get_files(job.id)
                raise
        if finished:
            report_and_exit(job, out, json=json)
        if json:
            waits = {"status": job.status, "pending": job.pending, "requests": job.requests}
            console.show_json({"ok": False, "job_id": job.id, **waits})
        console.note(f"The job is kept. When it has what it needs, continue with: toolcell watch {job.id}")
        raise Exit(1)


def submit(
    *,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help=_PROMPT_HELP, show_default=False)] = None,
    jsonl: Annotated[Path | None, Option(metavar="FILE", help="One job a line. Needs --group.")] = None,
    group: Group = None,
    key: Annotated[str | None, Option(help="Submit once: the same key again gives the first job.")] = None,
    group_max_cost: MaxCost = None,
    group_max_tokens: MaxTokens = None,
    options: AgentOptions,
    loading: ToolOptions,
    request: RequestOptions,
    files: Files = None,
    after: After = None,
    json: Json = False,
) -> None:
    """Queue a job, or a file of them, and return at once.

    A line of the file is a JSON string, or an object with "prompt" and, if you like, "key", "context",
    "files" and "metadata". Any other field is added to "metadata", which only the export shows. Submitting
    the file to the same group again adds only its new lines.

    \b
    Examples:
      toolcell submit "What is 15 + 27?" --tools tools.py --model google:gemini-3.8-flash
      toolcell submit --jsonl prompts.jsonl --group sums --tools tools.py --model google:gemini-3.8-flash
    """
    from toolcell.cli.agents import AgentPlan, read_request
    from toolcell.cli.bulk import submit_lines
    from toolcell.cli.job_lines import read_lines

    if (prompt is None) == (jsonl is None):
        raise UsageError("Give either a prompt or --jsonl FILE.")
    if jsonl and (key or not group):
        raise UsageError("--jsonl needs --group NAME, and takes each job's key from its line's \"key\".")
    if jsonl and request != RequestOptions():
        raise UsageError('--history, --prompt-image and --context are for one job. A line has its "context".')
    lines = read_lines(jsonl, group) if jsonl and group else {}
    asked = None if prompt is None else read_request(console.read_if_dash(prompt, MAX_PROMPT_BYTES), request)
    plan = AgentPlan(options, loading)
    with open_client(runs_jobs=False) as client:
        has_files = bool(files) or any(line.files for line in lines.values())
        agent = plan.build(client, has_files=has_files)
        change_budget(client, group, group_max_cost, group_max_tokens)
        if asked:
            job = client.submit(agent, **asked, files=files or (), after=after, key=key, group=group)
            console.show_either(json, job.summary, job.id)
            client.note_if_nothing_runs(job.id)
        elif group:
            submit_lines(client, agent, lines, group, files or (), after, json=json)


def watch(
    job: AnyJob = None,
    group: Group = None,
    after: Annotated[str | None, Option(metavar="EVENT", help="Resume after this event's id.")] = None,
    out: Out = None,
    json: Json = False,
) -> None:
    """Follow a job, or show a group's progress, until it finishes. Ctrl-C only stops watching.

    \b
    Examples:
      toolcell watch 5f0c9a1e7b2d4c6a8e10
      toolcell watch --group sums
    """
    from toolcell.cli.bulk import watch_group
    from toolcell.cli.follow import approval_prompt, follow, report_and_exit
    from toolcell.cli.servers import save_servers_of

    check_job_or_group(job, group)
    if group and (after or out):
        raise UsageError("--after and --out are for one job. For a group, see `toolcell jobs --export`.")
    with open_client() as client:
        if group:
            watch_group(client, group, json=json)
        elif job:
            found = client.job(job, on_approval=approval_prompt())
            with nullcontext() if json else _typed_answer(found):
                follow(found, after=after, json=json)
            if out:
                save_servers_of(client, found, out)
            report_and_exit(found, out)


@contextmanager
def _typed_answer(job: "Job") -> Iterator[None]:
    """If the job's answer has a schema, it is all that stdout gets, so that a program can read it."""
    is_typed = job.spec().agent.output_schema is not None
    with redirect_stdout(sys.stderr) if is_typed else nullcontext():
        yield
    if is_typed and job.status.finished and (result := job.result()).ok:
        console.show_json(result.output)
