"""Each feature through Python, HTTP, MCP and the command line, at a small size and a large one.

python -m benchmarks.interfaces [WORD]    Only the features that have this word in their name.

Every answer is checked. A command's time includes its start, and so does MCP's where a feature needs a new
server: to load tools, or to take files. A dash means that the interface does not offer the feature.
"""

import itertools
import json
import random
import shutil
import ssl
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.drivers import Command, Http, Mcp, Python
from benchmarks.machine import running_stack
from benchmarks.report import ms, print_table, seconds_for
from tests.support.https import make_authority, web_service
from tests.support.stack import Stack

TOOLS = """
import http.client, pathlib
from toolcell import Permissions, ToolContext, tool

ORDER = {"properties": {"id": {"type": "integer"}, "note": {"type": "string"}}, "required": ["id"]}

@tool
def measure(text: str): return {"length": len(text)}

@tool(json_schema={"type": "object", "properties": {"orders": {"type": "array", "items": ORDER}}})
def total(**arguments): return {"total": sum(order["id"] for order in arguments["orders"])}

@tool(permissions=Permissions(filesystem=True))
def reverse():
    for file in pathlib.Path("data").iterdir():
        file.write_bytes(file.read_bytes()[::-1])
    return {}

@tool(permissions=Permissions(network=True, secrets=["KEY"]))
def mirror(ctx: ToolContext, port: int, size: int):
    connection = http.client.HTTPSConnection("127.0.0.1", port)
    connection.request("POST", "/mirror", b"sk-?" * (size // 4), {"Authorization": ctx.secrets["KEY"]})
    return {"size": len(connection.getresponse().read())}

@tool(permissions=Permissions(secrets=["PASSWORD"]))
def leak(ctx: ToolContext, lines: int):
    return {"log": [f"{number}: signed in with {ctx.secrets['PASSWORD']}" for number in range(lines)]}
"""
FRAMES = """
# /// script
# dependencies = ["pandas"]
# ///
import pandas as pd
from toolcell import tool

@tool
def sales(rows: int):
    days = pd.date_range("2020-01-01", periods=rows, freq="h", name="hour")
    return pd.DataFrame({"shop": "Café", "count": range(rows), "price": [n / 4 for n in range(rows)]}, days)
"""
MCP_SERVER = """
import json, sys

for message in map(json.loads, sys.stdin):
    if message["method"] == "initialize":
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
    elif message["method"] == "tools/list":
        result = {"tools": [{"name": "split", "inputSchema": {"type": "object"}}]}
    elif message["method"] == "tools/call":
        data = {"words": message["params"]["arguments"]["text"].split()}
        result = {"content": [{"type": "text", "text": json.dumps(data)}], "structuredContent": data}
    else:
        continue
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""
KEY, PASSWORD = "sk-9fQx7Lm2Zp4Tt8Vw1", "correct-horse-battery"
SECONDS_FOR_EACH, MOST_SAMPLES = 0.5, 15

Work = Callable[[], None]

numbers = itertools.count()


def expect(expected: object, work: Callable[..., object], *arguments: object) -> Work:
    def check() -> None:
        answer = work(*arguments)
        assert answer == expected, str(answer)[:500]

    return check


def prose(words: int) -> str:
    vocabulary = ["the", "order", "wasn't", '"late",', "Zoë", "paid", "£12.50", "in", "東京.\n", "C:\\shop"]
    return " ".join(random.Random(words).choices(vocabulary, k=words))


def printed(run: Callable[[Any, str], Any], session: Any, code: str) -> str:
    output = run(session, code)
    assert output["exit_code"] == 0, output
    return output["stdout"]


def frame(way: Any, rows: int) -> Work:
    def last_row() -> object:
        output = way.call("frames.py", "sales", {"rows": rows})
        return len(output["rows"]), output["rows"][-1][1:]

    return expect((rows, ["Café", rows - 1, (rows - 1) / 4]), last_row)


def declared_schema(way: Any, count: int) -> Work:
    orders = [{"id": number, "note": prose(number % 8)} for number in range(count)]
    return expect({"total": sum(range(count))}, way.call, "tools.py", "total", {"orders": orders})


def repeated_key(way: Any, words: int) -> Work:
    text = prose(words)
    return expect({"length": len(text)}, way.call_once, f"key-{next(numbers)}", "measure", {"text": text})


def redaction(way: Any, lines: int) -> Work:
    def count_clean() -> int:
        return sum(PASSWORD not in line for line in way.call("tools.py", "leak", {"lines": lines})["log"])

    return expect(lines, count_clean)


def bound_secret(port: int, way: Any, size: int) -> Work:
    return expect({"size": size}, way.call, "tools.py", "mirror", {"port": port, "size": size})


def mcp_server(way: Any, words: int) -> Work:
    text = prose(words)
    return expect({"words": text.split()}, way.call, "servers.json", "split", {"text": text})


def many_calls(way: Any, count: int) -> Work:
    texts = [prose(number % 50) for number in range(count)]
    return expect([{"length": len(text)} for text in texts], way.map, "measure", [{"text": t} for t in texts])


def job(way: Any, words: int) -> Work:
    prompt, run_job = f"{prose(words)}.", way.run_job
    return expect({"length": len(prompt)}, lambda: json.loads(run_job(prompt)))


def edited_project(way: Any, modules: int) -> Work:
    project = Path(tempfile.mkdtemp(dir=way.stack.folder))
    (package := project / "src" / "shop").mkdir(parents=True)
    (project / "pyproject.toml").write_text('[project]\nname = "shop"\nversion = "1"\n')
    (package / "__init__.py").touch()
    for number in range(modules):
        functions = (f"def rule_{each}(x):\n    return x + {each}\n" for each in range(40))
        (package / f"part_{number}.py").write_text("".join(functions))
    imports = "".join(f"import shop.part_{number}\n" for number in range(modules))

    def work() -> None:
        version = next(numbers)
        source = f"{imports}from toolcell import tool\n@tool\ndef version(): return {{'is': {version}}}\n"
        (package / "api.py").write_text(source)
        with way.open(project) as call:
            assert call("version", {}) == {"is": version}

    return work


def files(way: Any, shape: tuple[int, int]) -> Work:
    count, size = shape
    folder = Path(tempfile.mkdtemp(dir=way.stack.folder))
    (data := folder / "data").mkdir()
    rest = random.randbytes(size)

    def work() -> None:
        # The store would recognise content that it has seen.
        contents = {f"{number}.bin": b"%d" % next(numbers) + rest for number in range(count)}
        for name, content in contents.items():
            (data / name).write_bytes(content)
        with way.open(way.stack.folder / "tools.py", data, folder / "out") as call:
            call("reverse", {})
        assert {file.name: file.read_bytes()[::-1] for file in (folder / "out/data").iterdir()} == contents
        shutil.rmtree(folder / "out")

    return work


def session_of(way: Any) -> Any:
    if not hasattr(way, "session"):
        way.session = way.new_session()
        way.exits.callback(way.close_session, way.session)
    return way.session


def cell(way: Any, lines: int) -> Work:
    code = f"for number in range({lines}): print(number, 'of', {lines})"
    run = partial(printed, way.run_python, session_of(way), code)
    return expect(f"{lines - 1} of {lines}", lambda: run().splitlines()[-1])


def figure(way: Any, points: int) -> Work:
    code = f"import numpy, matplotlib.pyplot as plt; plt.plot(numpy.sin(numpy.arange({points}) / 999));"
    run = partial(way.run_python, session_of(way), code)
    return expect(["[image 1: image/png]"], lambda: run()["images"])


def shell(way: Any, lines: int) -> Work:
    run = partial(printed, way.run_shell, session_of(way), f"seq {lines}")
    return expect(str(lines), lambda: run().rsplit(None, 1)[-1])


def session_file(way: Any, lines: int) -> Work:
    read, session = way.read, session_of(way)
    printed(way.run_shell, session, f"seq {lines} > /tmp/log")
    return expect(b"".join(b"%d\n" % (number + 1) for number in range(lines)), read, session, "/tmp/log")


def fork(way: Any, rows: int) -> Work:
    copy_of, session = way.fork, session_of(way)
    printed(way.run_python, session, f"records = [{{'id': n, 'name': str(n)}} for n in range({rows})]")

    def work() -> None:
        copy = copy_of(session)
        assert printed(way.run_python, copy, "len(records)") == f"{rows}\n"
        way.close_session(copy)

    return work


class Feature(NamedTuple):
    name: str
    prepare: Callable[[Any, Any], Work]
    sizes: dict[str, Any]
    needs: str = "call"
    """The method without which an interface does not offer it."""


def list_features(port: int) -> list[Feature]:
    def sizes(unit: str, *counts: int) -> dict[str, int]:
        return {f"{count:,} {unit}": count for count in counts}

    shapes = {"1 of 1 kB": (1, 1000), "500 of 1 kB": (500, 1000), "1 of 20 MB": (1, 20 * 10**6)}
    return [
        Feature("A data frame as a result", frame, sizes("rows", 10, 50_000)),
        Feature("Arguments with a declared schema", declared_schema, sizes("records", 10, 10_000)),
        Feature("A call repeated with its key", repeated_key, sizes("words", 10, 500_000), "call_once"),
        Feature("A secret redacted from a result", redaction, sizes("lines", 10, 50_000)),
        Feature("HTTPS with a bound secret", partial(bound_secret, port), sizes("bytes", 1000, 10**7)),
        Feature("A call of an MCP server", mcp_server, sizes("words", 10, 200_000)),
        Feature("Many calls", many_calls, sizes("calls", 10, 300)),
        Feature("A job whose prompt goes to a tool", job, sizes("words", 10, 500_000), "run_job"),
        Feature("An edited project's first result", edited_project, sizes("modules", 2, 200)),
        Feature("Files in, changed and out", files, shapes),
        Feature("A cell that prints", cell, sizes("lines", 2, 50_000)),
        Feature("A cell that plots", figure, sizes("points", 10, 500_000)),
        Feature("A shell command that prints", shell, sizes("lines", 2, 500_000)),
        Feature("Reading a session's file", session_file, sizes("lines", 2, 2_000_000), "read"),
        Feature("A fork, a cell in it, and its end", fork, sizes("records", 10, 200_000), "fork"),
    ]


def typical_seconds(work: Work) -> float:
    """The median of as many runs as there is time for, after one that warms up."""
    work()
    samples: list[float] = []
    while sum(samples) < SECONDS_FOR_EACH and len(samples) < MOST_SAMPLES:
        samples.append(seconds_for(work))
    return statistics.median(samples)


@contextmanager
def stack_with_service() -> Iterator[tuple[Stack, int]]:
    """Also gives the port of a web service, to which the secret KEY is bound."""
    with tempfile.TemporaryDirectory() as folder:
        authority, tls = make_authority(Path(folder))
        usual = ssl.create_default_context().get_ca_certs(binary_form=True)  # Building an image needs these.
        authority.write_text(authority.read_text() + "".join(map(ssl.DER_cert_to_PEM_cert, usual)))
        with web_service(tls) as service:
            environment = {
                "TOOLCELL_PRIVATE_HOSTS": f"127.0.0.1:{service.port}",
                "TOOLCELL_SECRET_KEY": KEY,
                "TOOLCELL_SECRET_HOSTS__KEY": "127.0.0.1",
                "TOOLCELL_SECRET_PASSWORD": PASSWORD,
                "SSL_CERT_FILE": str(authority),
            }
            with running_stack(environment) as stack:
                servers = {"mcpServers": {"words": {"command": "python", "args": ["words.py"]}}}
                sources = {"tools.py": TOOLS, "frames.py": FRAMES, "words.py": MCP_SERVER}
                for name, text in (sources | {"servers.json": json.dumps(servers)}).items():
                    (stack.folder / name).write_text(text)
                yield stack, service.port
            assert all(request["authorization"] == KEY for request in service.requests)


def main(word: str = "") -> None:
    with stack_with_service() as (stack, port), ExitStack() as exits:
        ways = [exits.enter_context(closing(kind(stack))) for kind in (Python, Http, Mcp, Command)]

        def time_each(feature: Feature, size: object) -> Iterator[str]:
            for way in ways:
                yield ms(typical_seconds(feature.prepare(way, size))) if hasattr(way, feature.needs) else "-"

        rows = [
            (feature.name, label, *time_each(feature, size))
            for feature in list_features(port)
            if word.lower() in feature.name.lower()
            for label, size in feature.sizes.items()
        ]
    print_table(("Feature", "Size", *(way.name for way in ways)), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
