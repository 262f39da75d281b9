"""A tour that needs no key. Only the model is scripted: the queue, the sandboxes and the results are real."""

import shutil
import statistics
import sys
import threading
import time
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from toolcell.cli import console
from toolcell.cli.connect import open_client
from toolcell.cli.options import Json
from toolcell.cli.trace import trace
from toolcell_proto.errors import ToolcellError, UnavailableError

if TYPE_CHECKING:
    from toolcell.cli.client import CommandClient
    from toolcell.client.blocking import Client, Toolset
    from toolcell.models.script import ScriptedStep
    from toolcell_proto.events import ApprovalRequested
    from toolcell_proto.jobs import JobResult

_TIMED_CALLS = 100
_NEXT_STEPS = """
What to try next:
  toolcell session   Type Python into a sandbox yourself.
  toolcell up        Keep toolcell running, with Jaeger to show the traces of later jobs.
To write a tool of your own, follow docs/tutorial.md in toolcell's repository."""


class _Scene(NamedTuple):
    title: str
    prompt: str
    script: "list[ScriptedStep]"
    writes_code: bool = False
    """The model gets a session, and can use the tools only from its code."""


_SCENES = (
    _Scene(
        "The model calls two tools, which run in parallel",
        "What is 15 + 27, and how many r's are in strawberry?",
        [
            [("sum_numbers", {"a": 15, "b": 27}), ("count_letter", {"word": "strawberry", "letter": "r"})],
            "15 + 27 is {{results[0]}}, and strawberry has {{results[1]}} r's.",
        ],
    ),
    _Scene(
        "Each call starts clean, with no root, no network and a time limit",
        "Look around twice, then loop forever. What did you find?",
        [
            ("look_around", {}),
            ("look_around", {}),
            ("loop_forever", {}),
            "On my second visit the counter was {{results[1].visits}} again. "
            "The loop ended with a {{result.error.kind}}.",
        ],
    ),
    _Scene(
        "A destructive call waits for a person's approval",
        "Delete draft.txt and thesis.txt.",
        [
            [("delete_file", {"path": "draft.txt"}), ("delete_file", {"path": "thesis.txt"})],
            "I {{results[0]}}. Deleting thesis.txt was {{results[1].error.kind}}.",
        ],
    ),
    _Scene(
        "A session keeps the variables of the model's code from call to call",
        "In one cell, read the words of thesis.txt. In another, print the longest.",
        [
            ("run_python", {"code": "words = open('thesis.txt').read().split()"}),
            ("run_python", {"code": "print(max(words, key=len), end='')"}),
            "The longest word is {{result.stdout}}.",
        ],
        writes_code=True,
    ),
    _Scene(
        "The model's code can call tools, each in a sandbox of its own",
        "In one cell, use count_letter to total the r's in red, green and purple.",
        [
            (
                "run_python",
                {"code": "print(sum(count_letter(w, 'r') for w in ['red', 'green', 'purple']), end='')"},
            ),
            "They have {{result.stdout}} r's in all.",
        ],
        writes_code=True,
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
    from toolcell.models.specs import to_model_spec

    driver = to_model_spec(model).name if model else "scripted, so it needs no key. The calls are real"
    results: list[JobResult] = []
    with open_client() as client, redirect_stdout(sys.stderr) if json else nullcontext():
        console.show("Each tool call runs in a Docker sandbox. Below, > is a call and < is its result.")
        console.show(f"The model is {driver}.")
        client.stack.ensure_roles("orchestrator", "worker")
        threading.Thread(target=_build_session_image, args=(client,), daemon=True).start()
        tools = load_demo_tools(client)
        for number, scene in enumerate(_SCENES, 1):
            _heading(number, scene.title)
            results.append(_play(client, tools, scene, model))
            if not results[-1].ok:
                break
        else:
            _heading(len(_SCENES) + 1, "Calls are quick")
            _time_calls(tools)
            _heading(len(_SCENES) + 2, "Each job is one trace, which shows where its time went")
            console.show(f"$ toolcell trace {results[0].job_id}")
            trace(results[0].job_id)
            console.show(_NEXT_STEPS)
    if json:
        jobs = [*map(console.result_record, results)]
        console.show_json({"ok": results[-1].ok, "model": model or "scripted", "jobs": jobs})
    raise typer.Exit(0 if results[-1].ok else 1)


def load_demo_tools(client: "Client") -> "Toolset":
    """Load a copy of the file. The original would bring all of toolcell along, and its dependencies."""
    with TemporaryDirectory() as folder:
        return client.load(shutil.copy(Path(__file__).with_name("demo_tools.py"), folder))


def _build_session_image(client: "CommandClient") -> None:
    """On a new machine this takes longer than the first scenes, so it is done while they play."""
    from toolcell.client.client import AsyncClient
    from toolcell.coding import code_tools
    from toolcell_runtime.ledger.connection import run_now

    silent = AsyncClient.over(client.services.telling(None))
    with suppress(ToolcellError):  # The scene that needs the image reports it.
        run_now(silent.load(code_tools().as_session()))


def _heading(number: int, title: str) -> None:
    console.end_line()
    typer.secho(f"\n{number}. {title}", bold=True)


def _play(client: "CommandClient", tools: "Toolset", scene: _Scene, model: str | None) -> "JobResult":
    from toolcell.agent import Agent
    from toolcell.cli.follow import follow, report_and_exit
    from toolcell.coding import code_tools
    from toolcell.models.script import ScriptedModel

    agent = Agent(
        model or ScriptedModel(*scene.script),
        instructions="Be brief.",
        tools=[code_tools(calls=[tools]) if scene.writes_code else tools],
        name="demo",
    )
    console.show(f"Prompt: {scene.prompt}")
    files = {"draft.txt": b"A first try.", "thesis.txt": b"Four years of painstaking work."}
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
        f"The median of {_TIMED_CALLS} calls, through the queue to a clean process, is {median_ms:.1f} ms."
    )
