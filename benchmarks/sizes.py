"""How time grows with size: payloads through each interface, batches, large toolsets and many toolsets."""

import itertools
import json
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.drivers import AsyncPython, Call, Command, Http, Mcp, Python
from benchmarks.machine import ADD, add, running_stack, write_tools
from benchmarks.report import median_seconds, ms, print_table
from tests.support.stack import Stack
from toolcell import Agent, ScriptedModel

ECHO = """
from toolcell import tool

@tool
def echo(text: str) -> str:
    return text
"""
PAYLOADS = {"1 kB": 10**3, "100 kB": 10**5, "1 MB": 10**6, "10 MB": 10**7}
GAP_SECONDS = 0.02


class PlainCommand(Command):
    """Without `--json`, so that it prints the text itself."""

    def run_tool(self, path: Path, options: list[str], tool: str, arguments: dict[str, Any]) -> str:
        return self.run("call", path, tool, "-", *options, input=json.dumps(arguments))[:-1]


def payloads(stack: Stack) -> None:
    path, rows = write_tools(stack, ECHO, "echo"), []
    for kind in (Python, AsyncPython, Http, Mcp, PlainCommand):
        with closing(kind(stack)) as way, way.open(path) as call:
            rows.append((way.name, *(ms(echo_seconds(call, size)) for size in PAYLOADS.values())))
    print_table(("Arguments and result", *PAYLOADS), rows)


def echo_seconds(call: Call, size: int) -> float:
    text = ('\nHe said "é", twice.' * size)[:size]

    def check() -> None:
        assert call("echo", {"text": text}) == text

    return warm_seconds(check, 21 if size < 10**6 else 5)


def warm_seconds(work: Callable[[], object], count: int) -> float:
    for _ in range(3):
        work()
    return median_seconds(work, count, GAP_SECONDS)


def show(heading: str, times: Mapping[int, Mapping[str, float]]) -> None:
    names = next(iter(times.values()))
    print_table(
        (heading, *map(str, times)), ((name, *(ms(each[name]) for each in times.values())) for name in names)
    )


def batch(stack: Stack, calls: int) -> dict[str, float]:
    client = stack.client()
    script = ScriptedModel([("add", {"a": 15, "b": 27})] * calls, "{{result}}")
    agent = Agent(script, tools=[client.load(write_tools(stack, ADD))])

    def job() -> None:
        assert client.submit(agent, "Add.").result().text == "42"

    seconds = warm_seconds(job, 9)
    return {"The job": seconds, "For each call": seconds / calls}


def large_toolset(stack: Stack, tools: int) -> dict[str, float]:
    client = stack.client()
    others = (
        ADD.replace("def add", f"def add_{number}").replace("from toolcell import tool", "")
        for number in range(1, tools)
    )
    path = write_tools(stack, "".join([ADD, *others]))
    toolset = client.load(path)
    agent = Agent(ScriptedModel(("add", {"a": 15, "b": 27}), "{{result}}"), tools=[toolset])
    return {
        "Loading it again": warm_seconds(lambda: client.load(path), 9),
        "A call": warm_seconds(lambda: add(toolset), 41),
        "A job of one call": warm_seconds(lambda: client.submit(agent, "Add.").result(), 21),
    }


def many_toolsets(stack: Stack, count: int) -> dict[str, float]:
    client = stack.client()
    toolsets = itertools.cycle(
        [client.load(write_tools(stack, f"{ADD}# {number}")) for number in range(count)]
    )
    return {"A call, each toolset in turn": warm_seconds(lambda: add(next(toolsets)), 101)}


if __name__ == "__main__":
    with running_stack() as stack:
        payloads(stack)
        show("Calls in a batch", {calls: batch(stack, calls) for calls in (1, 10, 100)})
        show("Tools in a toolset", {tools: large_toolset(stack, tools) for tools in (1, 20, 200)})
    with running_stack(orchestrators=0) as stack:
        show("Toolsets on a worker", {count: many_toolsets(stack, count) for count in (1, 5, 50)})
