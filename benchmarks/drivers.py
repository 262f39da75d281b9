"""The same operations through each interface: Python, HTTP, MCP and the command line."""

import asyncio
import io
import json
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import mcp
from anyio.from_thread import start_blocking_portal

from tests.support.server import Server
from tests.support.stack import Stack
from toolcell import Agent, AsyncClient, CallResult, ScriptedModel

TOKEN = "token-for-the-benchmark"
GRANTS = ["network", "secret:KEY", "secret:PASSWORD"]  # For the `tools.py` of `interfaces`.
PACKAGES = ["pandas", "matplotlib"]
CALLERS = 8  # For many calls, where an interface has no map.

Call = Callable[[str, dict[str, Any]], Any]


class Interface:
    """Each method gives a call's `output`. A subclass lacks the methods for what it does not offer."""

    name: str

    def __init__(self, stack: Stack) -> None:
        self.stack, self.exits = stack, ExitStack()
        self._loaded: dict[str, Call] = {}

    def close(self) -> None:
        self.exits.close()

    def open(self, path: Path, files: Path | None = None, out: Path | None = None) -> Any:
        """A context manager that gives a `Call`. Its workspace starts with `files`, and goes to `out`."""
        raise NotImplementedError

    def call(self, file: str, tool: str, arguments: dict[str, Any]) -> Any:
        if file not in self._loaded:
            self._loaded[file] = self.exits.enter_context(self.open(self.stack.folder / file))
        return self._loaded[file](tool, arguments)

    def map(self, tool: str, arguments: list[dict[str, Any]]) -> list[Any]:
        first = self.call("tools.py", tool, arguments[0])
        with ThreadPoolExecutor(CALLERS) as threads:
            return [first, *threads.map(partial(self.call, "tools.py", tool), arguments[1:])]


def grants_for(path: Path) -> list[str]:
    return GRANTS if path.name == "tools.py" else []


def flags(name: str, *values: object) -> list[str]:
    return [word for value in values if value for word in (name, str(value))]


def output_of(result: CallResult | dict[str, Any]) -> Any:
    fields = result if isinstance(result, dict) else dict(result)
    assert not fields.get("error"), fields["error"]
    return fields["output"]


class Python(Interface):
    name = "Python"

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        self.client = stack.client()

    @cached_property
    def tools(self) -> Any:
        return self.client.load(self.stack.folder / "tools.py", allow=GRANTS)

    @contextmanager
    def open(self, path: Path, files: Path | None = None, out: Path | None = None) -> Iterator[Call]:
        is_servers = path.suffix == ".json"
        tools = (
            self.client.load_mcp_config(path)
            if is_servers
            else self.client.load(path, allow=grants_for(path))
        )
        workspace = files and self.client.workspace([files])
        yield lambda tool, arguments: output_of(tools.call(tool, arguments, workspace=workspace))
        if workspace:
            workspace.download(out)

    def map(self, tool: str, arguments: list[dict[str, Any]]) -> list[Any]:
        return [output_of(result) for result in self.tools.map(tool, arguments)]

    def call_once(self, key: str, tool: str, arguments: dict[str, Any]) -> Any:
        return output_of(self.tools.call(tool, arguments, key=key))

    def run_job(self, prompt: str) -> str:
        agent = Agent(ScriptedModel(("measure", {"text": "{{prompt}}"}), "{{result}}"), tools=[self.tools])
        return self.client.submit(agent, prompt).result().text

    def new_session(self) -> Any:
        return self.client.session(PACKAGES)

    def close_session(self, session: Any) -> None:
        session.close()

    def fork(self, session: Any) -> Any:
        return session.fork()

    def run_python(self, session: Any, code: str) -> Any:
        return output_of(session.run_python(code))

    def run_shell(self, session: Any, command: str) -> Any:
        return output_of(session.run_shell(command))

    def read(self, session: Any, path: str) -> bytes:
        return session.files.read(path)


class AsyncPython(Interface):
    """It is timed only for plain calls."""

    name = "Python, async"

    @contextmanager
    def open(self, path: Path, files: Path | None = None, out: Path | None = None) -> Iterator[Call]:
        with asyncio.Runner() as runner:
            run, client = runner.get_loop().run_until_complete, AsyncClient(settings=self.stack.settings())
            tools = run(client.load(path))
            yield lambda tool, arguments: output_of(run(tools.call(tool, arguments)))
            run(client.close())


class Http(Interface):
    name = "HTTP"

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        options = flags("--tools", *stack.folder.glob("servers.json"))  # Only the operator can add those.
        self.server = self.exits.enter_context(Server(stack, {"default": TOKEN}, options=options))
        self.http = self.exits.enter_context(self.server.http(TOKEN))

    def post(self, path: str, **options: Any) -> Any:
        return self.http.post(f"/v1/{path}", **options).raise_for_status().json()

    def load(self, path: Path) -> str:
        if path.suffix == ".json":
            return next(iter(self.server.announcement["toolsets"]))
        if path.is_dir():
            with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
                for file in path.rglob("*"):
                    packed.write(file, file.relative_to(path))
        upload = ("project.zip", archive.getvalue()) if path.is_dir() else (path.name, path.read_bytes())
        return self.post("toolsets", files={"file": upload}, data={"allow": grants_for(path)})["id"]

    @cached_property
    def tools(self) -> str:
        return self.load(self.stack.folder / "tools.py")

    @contextmanager
    def open(self, path: Path, files: Path | None = None, out: Path | None = None) -> Iterator[Call]:
        url, workspace = f"toolsets/{self.load(path)}/calls", None
        if files:
            uploads = [
                ("files", (f"{files.name}/{file.name}", file.read_bytes())) for file in files.iterdir()
            ]
            workspace = self.post("workspaces", files=uploads)["id"]
        yield lambda tool, arguments: output_of(
            self.post(url, json={"tool": tool, "arguments": arguments, "workspace": workspace})
        )
        if out:
            content = self.http.get(f"/v1/workspaces/{workspace}/archive").raise_for_status().content
            with tarfile.open(fileobj=io.BytesIO(content)) as archive:
                archive.extractall(out, filter="data")

    def call_once(self, key: str, tool: str, arguments: dict[str, Any]) -> Any:
        body, headers = {"tool": tool, "arguments": arguments}, {"Idempotency-Key": key}
        return output_of(self.post(f"toolsets/{self.tools}/calls", json=body, headers=headers))

    def run_job(self, prompt: str) -> str:
        model = {"steps": [[{"tool": "measure", "arguments": {"text": "{{prompt}}"}}], ["{{result}}"]]}
        job = self.post("jobs", json={"prompt": prompt, "model": model, "toolsets": [self.tools]})["id"]
        last_event = self.http.get(f"/v1/jobs/{job}/events").text.rpartition("data: ")[2]
        return json.loads(last_event.partition("\n")[0])["result"]["text"]

    def new_session(self) -> str:
        return self.post("sessions", json={"packages": PACKAGES})["id"]

    def close_session(self, session: str) -> None:
        self.http.delete(f"/v1/sessions/{session}").raise_for_status()

    def fork(self, session: str) -> str:
        return self.post(f"sessions/{session}/fork")["id"]

    def run_python(self, session: str, code: str) -> Any:
        return output_of(self.post(f"sessions/{session}/python", json={"code": code}))

    def run_shell(self, session: str, command: str) -> Any:
        return output_of(self.post(f"sessions/{session}/shell", json={"command": command}))

    def read(self, session: str, path: str) -> bytes:
        return self.http.get(f"/v1/workspaces/{session}/files/{path}").raise_for_status().content


class Mcp(Interface):
    name = "MCP"

    @contextmanager
    def serve(self, *options: str) -> Iterator[Call]:
        server = mcp.StdioServerParameters(
            command=sys.executable, args=["-m", "toolcell", "mcp", *options], env=self.stack.env
        )

        def call(tool: str, arguments: dict[str, Any]) -> Any:
            result = portal.call(client.call_tool, tool, arguments)
            assert not result.is_error, result.content
            return result.structured_content or result.content[0].text

        with (
            (self.stack.folder / "mcp.log").open("a") as log,
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(mcp.Client(mcp.stdio_client(server, log))) as client,
        ):
            yield call

    def open(self, path: Path, files: Path | None = None, out: Path | None = None) -> Any:
        options = [*flags("--allow", *grants_for(path)), *flags("--file", files), *flags("--out", out)]
        return self.serve("--tools", str(path), *options)

    def new_session(self) -> tuple[Call, ExitStack]:
        exits = ExitStack()
        return exits.enter_context(self.serve("--tools", "code", *flags("--package", *PACKAGES))), exits

    def close_session(self, session: tuple[Call, ExitStack]) -> None:
        session[1].close()

    def run_python(self, session: tuple[Call, ExitStack], code: str) -> Any:
        return session[0]("run_python", {"code": code})

    def run_shell(self, session: tuple[Call, ExitStack], command: str) -> Any:
        return session[0]("run_shell", {"command": command})


class Command(Interface):
    name = "Command line"

    def run(self, *arguments: object, input: str = "") -> str:
        finished = self.stack.cli(*arguments, input=input)
        assert finished.returncode == 0, finished.stderr or finished.stdout
        return finished.stdout

    def run_tool(self, path: Path, options: list[str], tool: str, arguments: dict[str, Any]) -> Any:
        options = [*options, *flags("--allow", *grants_for(path)), "--json"]
        return output_of(json.loads(self.run("call", path, tool, "-", *options, input=json.dumps(arguments))))

    @contextmanager
    def open(self, path: Path, files: Path | None = None, out: Path | None = None) -> Iterator[Call]:
        yield partial(self.run_tool, path, [*flags("--file", files), *flags("--out", out)])

    def map(self, tool: str, arguments: list[dict[str, Any]]) -> list[Any]:
        command = ["call", self.stack.folder / "tools.py", tool, "--each", "-", *flags("--allow", *GRANTS)]
        lines = self.run(*command, input="\n".join(map(json.dumps, arguments))).splitlines()
        return [output_of(json.loads(line)) for line in lines]

    def call_once(self, key: str, tool: str, arguments: dict[str, Any]) -> Any:
        return self.run_tool(self.stack.folder / "tools.py", ["--key", key], tool, arguments)

    def run_job(self, prompt: str) -> str:
        agent = self.stack.folder / "agent.toml"
        agent.write_text(
            '[model]\nsteps = [{tool = "measure", arguments = {text = "{{prompt}}"}}, "{{result}}"]'
        )
        options = ["--agent", agent, "--tools", self.stack.folder / "tools.py", *flags("--allow", *GRANTS)]
        return self.run("run", "-", *options, input=prompt)

    def new_session(self) -> str:
        return self.run("session", "--keep", "-c", "", *flags("--package", *PACKAGES)).strip()

    def close_session(self, session: str) -> None:
        self.run("sessions", "--close", session)

    def fork(self, session: str) -> str:
        return self.run("sessions", "--fork", session).strip()

    def run_python(self, session: str, code: str) -> Any:
        return output_of(json.loads(self.run("session", session, "--json", input=code)))

    def run_shell(self, session: str, command: str) -> Any:
        return self.run_python(session, f"!{command}")

    def read(self, session: str, path: str) -> bytes:
        return self.run("files", session, path).encode()
