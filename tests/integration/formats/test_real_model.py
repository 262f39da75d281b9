"""SmolLM2-135M, served by llama.cpp. It downloads 270 MB once, into `.cache`."""

import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.components import PROJECT, free_port
from tests.support.stack import eventually
from toolcell import Agent

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE, CACHE = Path(__file__).parent, PROJECT / ".cache"


def llama_server():
    installed = CACHE / "llama.cpp/bin/llama-server"
    if found := shutil.which("llama-server") or shutil.which(installed):
        return found
    if not shutil.which("micromamba"):
        pytest.skip("Neither llama-server nor micromamba is on the path.")
    install = [
        "micromamba",
        "create",
        "-y",
        "-p",
        installed.parents[1],
        "-c",
        "conda-forge",
        "llama.cpp=*=cpu*",
    ]
    subprocess.run(install, check=True)
    return installed


def model_file():
    path = CACHE / "SmolLM2-135M-Instruct.gguf"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        convert = [sys.executable, "-m", "uv", "run", "--script", HERE / "convert_model.py", partial]
        subprocess.run(convert, check=True)
        partial.rename(path)
    return path


@pytest.fixture
def server_url():
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--parallel", "1", "-c", "2048"]
    command = [llama_server(), "--model", model_file(), *options]

    def is_ready():
        assert server.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(is_ready, every=0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_real_model_calls_a_sandboxed_tool_through_the_queue(server_url, start_stack):
    client = start_stack(env={"COMPLETION_BASE_URL": server_url}).client()
    tools = client.load(HERE / "tools.py").only("sum_numbers")
    settings = {"temperature": 0, "max_tokens": 64}
    # So small a model writes a valid call only when it is held to the schema.
    agent = Agent(
        "completion:smollm2", tools=[tools], tool_choice="sum_numbers", max_steps=2, settings=settings
    )
    job = client.submit(agent, "What is 15 + 27?")
    result = job.result(timeout=600)
    called, finished = [event for event in job.events() if event.type in ("tool_call", "tool_result")][:2]
    print(f"It called {called.name}({called.arguments}) and got {finished.result.output}.")
    print(f"Then it said {result.text!r} ({result.finish_reason}).")
    assert finished.result.output == called.arguments["a"] + called.arguments["b"]
    assert result.usage.requests == 2
