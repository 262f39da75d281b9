"""How time grows with size: payloads through each interface, batches, large toolsets and many toolsets."""

import asyncio
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import mcp
from anyio.from_thread import start_blocking_portal

from benchmarks.machine import ADD, add, running_stack, write_tools
from benchmarks.report import median_seconds, ms, print_table
from tests.support.server import TOKENS, Server
from tests.support.stack import Stack
from toolcell import Agent, AsyncClient, ScriptedModel

ECHO = """
from toolcell import tool

@tool
def echo(text: str) -> str:
    return text
"""
PAYLOADS = {"1 kB": 10**3, "100 kB": 10**5, "1 MB": 10**6, "10 MB": 10**7}
GAP_SECONDS = 0.02

Echo = Callable[[str], str]


@contextmanager
def through_python(stack: Stack, path: Path) -> Iterator[Echo]:
    tools = stack.client().load(path)
    yield lambda text: tools.call("echo", {"text": text}).output


@contextmanager
def through_async(stack: Stack, path: Path) -> Iterator[Echo]:
    with asyncio.Runner() as runner:
        run, client = runner.get_loop().run_until_complete, AsyncClient(settings=stack.settings())
        tools = run(client.load(path))
        yield lambda text: run(tools.call("echo", {"text": text})).output
        run(client.close())


@contextmanager
def through_http(stack: Stack, path: Path) -> Iterator[Echo]:
    with Server(stack) as server, server.http(TOKENS["bakery"]) as http:
        toolset = http.post("/v1/toolsets", files={"file": (path.name, path.read_bytes())}).json()["id"]
        url = f"/v1/toolsets/{toolset}/calls"
        yield lambda text: http.post(url, json={"tool": "echo", "arguments": {"text": text}}).json()["output"]


@contextmanager
def through_mcp(stack: Stack, path: Path) -> Iterator[Echo]:
    arguments = ["-m", "toolcell", "mcp", "--tools", str(path)]
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=stack.env)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(mcp.Client(server)) as client:
        yield lambda text: portal.call(client.call_tool, "echo", {"text": text}).content[0].text


@contextmanager
def through_command(stack: Stack, path: Path) -> Iterator[Echo]:
    yield lambda text: stack.cli("call", path, "echo", "-", input=json.dumps({"text": text})).stdout[:-1]


def payloads(stack: Stack) -> None:
    interfaces = {
        "Python": through_python,
        "Python, async": through_async,
        "HTTP": through_http,
        "MCP": through_mcp,
        "Command line": through_command,
    }
    rows = []
    for name, interface in interfaces.items():
        with interface(stack, write_tools(stack, ECHO)) as echo:
            rows.append((name, *(ms(echo_seconds(echo, size)) for size in PAYLOADS.values())))
    print_table(("Arguments and result", *PAYLOADS), rows)


def echo_seconds(echo: Echo, size: int) -> float:
    text = ('\nHe said "é", twice.' * size)[:size]

    def check() -> None:
        assert echo(text) == text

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
