"""Commands that start jobs and follow them."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from toolcell.cli import console
from toolcell.cli.options import (
    TOOLS_HELP,
    Allow,
    Files,
    Image,
    Isolation,
    Json,
    Out,
    Packages,
    load_tools,
    note_if_nothing_runs,
    open_client,
)
from toolcell_proto.errors import UsageError

if TYPE_CHECKING:
    from toolcell.agent import Agent
    from toolcell.client.blocking import Client
    from toolcell_proto.jobs import ModelSpec

Tools = Annotated[list[str] | None, Option("--tools", "-t", metavar="PATH", help=TOOLS_HELP)]
Model = Annotated[
    str | None, Option("--model", "-m", metavar="PROVIDER:MODEL", help="Defaults to TOOLCELL_MODEL.")
]
Instructions = Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")]
MaxSteps = Annotated[int, Option(min=1, metavar="N", help="How often the model may be asked.")]
ToolChoice = Annotated[str, Option(metavar="CHOICE", help="auto, required, none, or a tool's name.")]
TextCalls = Annotated[bool, Option("--text-calls", help="Parse calls that a local model leaves in its text.")]
After = Annotated[str | None, Option(metavar="JOB", help="Continue this job's messages and workspace.")]
Group = Annotated[str | None, Option(metavar="NAME", help="A group of jobs.")]


def run(
    prompt: Annotated[str, Argument(metavar="PROMPT", show_default=False)],
    tools: Tools = None,
    model: Model = None,
    allow: Allow = None,
    files: Files = None,
    out: Out = None,
    max_steps: MaxSteps = 20,
    tool_choice: ToolChoice = "auto",
    instructions: Instructions = None,
    text_calls: TextCalls = False,
    after: After = None,
    packages: Packages = None,
    image: Image = None,
    isolation: Isolation = "process",
    json: Json = False,
) -> None:
    """Run a job and stream it. Ctrl-C cancels it.

    \b
    Example:
      toolcell run "What is 15 + 27?" --tools tools.py --model google:gemini-3.8-flash
    """
    from toolcell.cli.follow import approval_prompt, conclude, follow

    with open_client() as client:
        agent = _build_agent(
            client,
            _choose_model(client, model, text_calls),
            tools,
            (allow, packages, image, isolation),
            instructions=instructions,
            max_steps=max_steps,
            tool_choice=tool_choice,
        )
        job = client.submit(agent, prompt, files=files or (), after=after, on_approval=approval_prompt())
        try:
            with redirect_stdout(sys.stderr) if json else nullcontext():
                finished = follow(job, stay=False)
        except BaseException:
            job.cancel()
            console.note(f"Cancelled job {job.id}.")
            raise
        if finished:
            conclude(job, out, json=json)
        if json:
            console.show_json({"ok": False, "job_id": job.id, "status": job.status, "pending": job.pending})
        console.note(f"The job is kept. After deciding, continue with: toolcell watch {job.id}")
        raise Exit(1)


def submit(
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", show_default=False)] = None,
    jsonl: Annotated[Path | None, Option(metavar="FILE", help="One job a line. Needs --group.")] = None,
    group: Group = None,
    key: Annotated[str | None, Option(help="Submit once: the same key again gives the first job.")] = None,
    tools: Tools = None,
    model: Model = None,
    allow: Allow = None,
    files: Files = None,
    max_steps: MaxSteps = 20,
    tool_choice: ToolChoice = "auto",
    instructions: Instructions = None,
    text_calls: TextCalls = False,
    after: After = None,
    packages: Packages = None,
    image: Image = None,
    isolation: Isolation = "process",
    json: Json = False,
) -> None:
    """Queue a job, or a file of them, and return at once.

    A line of the file is a JSON string, or an object with "prompt" and, if you like, "key", "context" and
    "files". Submitting the file to the same group again adds only its new lines.

    \b
    Examples:
      toolcell submit "What is 15 + 27?" --tools tools.py --model google:gemini-3.8-flash
      toolcell submit --jsonl prompts.jsonl --group sums --tools tools.py --model google:gemini-3.8-flash
    """
    from toolcell.cli import bulk

    if (prompt is None) == (jsonl is None):
        raise UsageError("Give either a prompt or --jsonl FILE.")
    if jsonl and (key or not group):
        raise UsageError("--jsonl needs --group NAME, and takes each job's key from its line's \"key\".")
    lines = bulk.read_lines(jsonl, group) if jsonl and group else []
    with open_client(runs_jobs=False) as client:
        agent = _build_agent(
            client,
            _choose_model(client, model, text_calls),
            tools,
            (allow, packages, image, isolation),
            instructions=instructions,
            max_steps=max_steps,
            tool_choice=tool_choice,
        )
        if prompt is not None:
            job = client.submit(agent, prompt, files=files or (), after=after, key=key, group=group)
            console.show_json(job.summary) if json else console.show(job.id)
            note_if_nothing_runs(client, job.id)
        elif group:
            bulk.submit_lines(client, agent, lines, group, files or (), after, json=json)


def watch(
    job: Annotated[str | None, Argument(metavar="[JOB]", help="A job's id.", show_default=False)] = None,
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
    from toolcell.cli.follow import approval_prompt, conclude, follow

    if (job is None) == (group is None):
        raise UsageError("Give either a job's id or --group NAME.")
    with open_client() as client:
        if group is not None:
            watch_group(client, group, json=json)
        elif job is not None:
            found = client.job(job, on_approval=approval_prompt())
            follow(found, after=after, json=json)
            conclude(found, out)


def _choose_model(client: "Client", name: str | None, text_calls: bool) -> "ModelSpec":
    from toolcell.models import local
    from toolcell.models.specs import to_model_spec

    if not (name := name or client.inner.backend.settings.model):
        raise UsageError("Name a model, as in --model google:gemini-3.8-flash, or set TOOLCELL_MODEL.")
    return to_model_spec(local.TextCalls(name) if text_calls else name)


def _build_agent(
    client: "Client",
    model: "ModelSpec",
    tools: Sequence[str] | None,
    loading: tuple[Any, ...],
    **options: Any,
) -> "Agent":
    from toolcell.agent import Agent

    backend = client.inner.backend
    if backend.runs_jobs:
        backend.stack.ensure_roles("orchestrator", "worker")  # The orchestrator starts while the tools load.
    return Agent(model, tools=[load_tools(client, name, *loading) for name in tools or ()], **options)
