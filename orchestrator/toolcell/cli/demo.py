"""A tour that needs no key. Only the model is scripted: the queue, the sandboxes and the results are real."""

import statistics
import sys
import time
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import Json
from toolcell_proto.errors import UnavailableError

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient
    from toolcell.client.blocking import Toolset
    from toolcell.models.script import ScriptedStep
    from toolcell_proto.events import ApprovalRequested
    from toolcell_proto.jobs import JobResult

_TIMED_CALLS = 100


class _Scene(NamedTuple):
    title: str
    prompt: str
    script: "list[ScriptedStep]"


_SCENES = (
    _Scene(
        "A job with two calls at once",
        "What is 15 + 27, and how many r are in strawberry?",
        [
            [("sum_numbers", {"a": 15, "b": 27}), ("count_letter", {"word": "strawberry", "letter": "r"})],
            "15 + 27 is {{results[0]}}, and strawberry has {{results[1]}} of the letter r.",
        ],
    ),
    _Scene(
        "Every call starts clean, and limits hold",
        "Look around twice, then spin. What did you find?",
        [
            ("look_around", {}),
            ("look_around", {}),
            ("spin", {}),
            "My second visit was number {{results[1].visits}}, and spin ended with {{result.error.kind}}.",
        ],
    ),
    _Scene(
        "A destructive call waits for a decision",
        "Delete draft.txt and thesis.txt.",
        [
            [("delete_file", {"path": "draft.txt"}), ("delete_file", {"path": "thesis.txt"})],
            "I {{results[0]}}. The other call was {{results[1].error.kind}}.",
        ],
    ),
)


def demo(
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="PROVIDER:MODEL", help="Use a real model.")
    ] = None,
    json: Json = False,
) -> None:
    """Take a short tour. It needs no key: a scripted model drives real sandboxes.

    \b
    Examples:
      toolcell demo
      toolcell demo --model google:gemini-3.8-flash
    """
    from toolcell.cli.follow import result_record
    from toolcell.models.specs import to_model_spec

    driver = to_model_spec(model).name if model else "scripted, and its answers quote the real results"
    results: list[JobResult] = []
    with open_client() as client, redirect_stdout(sys.stderr) if json else nullcontext():
        console.show(f"Each tool call goes through the queue into a Docker sandbox.\nThe model is {driver}.")
        client.stack.ensure_roles("orchestrator", "worker")
        tools = client.load(Path(__file__).with_name("demo_tools.py"))
        for number, scene in enumerate(_SCENES, 1):
            _heading(number, scene.title)
            results.append(_play(client, tools, scene, model))
            if not results[-1].ok:
                break
        else:
            _heading(len(_SCENES) + 1, "Calls are quick")
            _time_calls(tools)
            _suggest_next(results[0].job_id)
    if json:
        console.show_json(
            {"ok": results[-1].ok, "model": model or "scripted", "jobs": [*map(result_record, results)]}
        )
    raise typer.Exit(0 if results[-1].ok else 1)


def _heading(number: int, title: str) -> None:
    console.end_line()
    typer.secho(f"\n{number}. {title}", bold=True)


def _play(client: "CommandClient", tools: "Toolset", scene: _Scene, model: str | None) -> "JobResult":
    from toolcell.agent import Agent
    from toolcell.cli.follow import follow, report_and_exit
    from toolcell.models.script import ScriptedModel

    agent = Agent(model or ScriptedModel(*scene.script), instructions="Be brief.", tools=[tools], name="demo")
    console.show(f"Prompt: {scene.prompt}")
    files = {"draft.txt": b"A first try.", "thesis.txt": b"Four years of work."}
    job = client.submit(agent, scene.prompt, files=files, on_approval=_decide)
    try:
        follow(job)
    finally:
        job.cancel()
    with suppress(typer.Exit):
        report_and_exit(job, None)
    return job.result()


def _decide(request: "ApprovalRequested") -> bool | str:
    approved = request.arguments.get("path") == "draft.txt"
    question = f"? {request.arguments.get('path')}: {request.reason}"
    console.note(f"{question} The demo says {'yes' if approved else 'no'} for you.", "yellow")
    return approved or "That file must stay."


def _time_calls(tools: "Toolset") -> None:
    seconds = []
    for number in range(_TIMED_CALLS):
        start = time.perf_counter()
        if error := tools.call("sum_numbers", {"a": number, "b": 1}).error:
            raise UnavailableError(error.message)
        seconds.append(time.perf_counter() - start)
    median_ms = statistics.median(seconds) * 1000
    console.show(
        f"{_TIMED_CALLS} calls with no model, each in a clean process: {median_ms:.1f} ms at the median."
    )


def _suggest_next(job_id: str) -> None:
    console.show("\nSee where the first job's time went, then try tools of your own:")
    console.show(f"  toolcell trace {job_id}")
    console.show('  toolcell run "What is 15 + 27?" --tools tools.py --model google:gemini-3.8-flash')
