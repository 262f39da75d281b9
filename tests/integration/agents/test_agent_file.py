"""`toolcell run` and `submit` with an agent file, and with the flags that stand for its keys."""

import json
import re
import shutil

import pytest

from tests.integration.agents.test_terminal import Terminal
from tests.support.components import PROJECT
from tests.support.providers import Say
from toolcell_proto.jobs import job_id_of

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000d49444154789c6360606060000000050001a5f645400000000049454e44ae426082"
)
ASKER = """
[model]
steps = [{ tool = "ask", arguments = {} }, "{{result}}"]

[[caller_tools]]
name = "ask"
"""


@pytest.fixture
def write(tmp_path):
    (folder := tmp_path / "my prøject").mkdir()

    def write(name, text):
        (folder / name).write_text(text, "utf-8")
        return folder / name

    for page, language in [("agents.md", "python"), ("agent-files.md", "toml")]:
        text = (PROJECT / "docs" / page).read_text("utf-8")
        write(*re.search(rf"```{language}\n# (\S+)\n(.*?)```", text, re.DOTALL).groups())
    return write


@pytest.fixture
def terminal(agent_stack, request):
    def start(*arguments):
        request.addfinalizer((started := Terminal(arguments, agent_stack.env)).close)
        return started

    return start


def test_a_file_runs_with_no_key_through_a_sub_agent_to_a_typed_answer(agent_stack, write):
    write("sum.json", '{"type": "object", "properties": {"said": {"type": "string"}}}')
    text = """
    agents = ["adder.toml"]
    output_schema_file = "sum.json"
    model.steps = [
        { tool = "adder", arguments = { prompt = "{{prompt}}" } },
        { tool = "final_result", arguments = { said = "{{result}}" } },
    ]
    """
    done = agent_stack.cli("run", "What is 15 + 27?", "--agent", write("top.toml", text))

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"said": "It is 42."}


def test_flags_and_a_file_reach_the_job_and_its_cost_is_shown(agent_stack, client, provider, write):
    provider.expect(Say("A dot."))
    text = """
    model = "google:x"
    max_steps = 3
    name = "own"
    toolsets = [{ path = "tools.py", only = ["sum_numbers"] }]
    """
    history = write("history.json", '\ufeff{"messages": [{"role": "user", "content": "I am Ada."}]}')
    (image := history.with_name("dot.png")).write_bytes(PNG)
    flags = "--model openai:priced --max-cost 2 --max-tokens 9000 --setting seed=7 --approval sum_*=deny"
    request = ("--history", history, "--prompt-image", image, "--context", '{"user": "ada"}')

    done = agent_stack.cli("run", "What is it?", "--agent", write("a.toml", text), *flags.split(), *request)

    id, cost = re.search(r"job (\w+), \d+ tokens, (.*\$[\d.]+), trace", done.stderr).groups()
    spec = client.job(id).spec()
    assert (spec.history_length, spec.images, spec.context) == (1, 1, {"user": "ada"})
    agent = spec.agent
    assert (agent.model.name, agent.name, agent.max_steps) == ("openai:priced", "own", 3)
    assert (agent.max_cost, agent.max_tokens, agent.settings) == (2, 9000, {"seed": 7})
    assert (agent.approval, [tool.name for tool in agent.toolsets[0].tools]) == (
        {"sum_*": "deny"},
        ["sum_numbers"],
    )
    assert re.search(rf"{id} .* {re.escape(cost)} ", agent_stack.cli("jobs").stdout)


@pytest.mark.slow
def test_a_terminal_is_asked_for_a_sub_agents_answer(terminal, write):
    write("asker.toml", ASKER)
    text = """
    agents = ["asker.toml"]
    model.steps = [{ tool = "asker", arguments.prompt = "Go." }, "To {{result}}!"]
    """
    running = terminal("run", "Go.", "--agent", write("top.toml", text))

    assert "Answer needed: asker/ask({})" in running.read_to("or nothing to refuse")
    running.type("Oslo")
    running.read_to("Oslo!")
    assert running.process.wait(60) == 0


@pytest.mark.slow
def test_with_no_terminal_a_job_is_left_waiting_for_its_answer(agent_stack, client, write):
    left = agent_stack.cli("run", "Go.", "--agent", write("asker.toml", ASKER), "--json")

    [request] = json.loads(left.stdout)["requests"]
    assert (left.returncode, f"toolcell answer {request['call_id']}" in left.stderr) == (1, True)
    job = client.job(job_id_of(request["call_id"]))
    job.answer(request["call_id"], "Oslo")
    assert job.result(60).text == "Oslo"


@pytest.mark.slow
def test_a_timeout_ends_a_question_and_cancels_the_job(terminal, client, write):
    running = terminal("run", "Go.", "--agent", write("asker.toml", ASKER), "--timeout", "6")

    said = running.read_to("--timeout of 6 s")

    assert running.process.wait(60) == 1
    assert client.job(re.search(r"Cancelled job (\w+)", said)[1]).status == "cancelled"


@pytest.mark.slow
def test_code_calls_a_files_tools_and_servers_and_waits_for_approval(terminal, write, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    servers = write("mcp.json", '{"mcpServers": {"notes": {"command": "python", "args": ["server.py"]}}}')
    shutil.copy(PROJECT / "tests/integration/interop/notebook_server.py", servers.with_name("server.py"))
    text = """
    approval = { sum_numbers = "ask", note = "allow" }
    code_tools.calls = ["tools.py", { path = "mcp.json", only = ["note", "secret"], env.A = "b" }]
    model.steps = [
        { tool = "run_python", arguments.code = "print(sum_numbers(15, 27), secret(name='A')['value'])" },
        "Got {{result.stdout}}",
    ]
    """
    running = terminal("run", "Go.", "--agent", write("coder.toml", text))

    assert "match 'note' run without asking" in running.read_to("with this?")
    running.type("y")
    assert "Approval needed: sum_numbers" in running.read_to("Run it?")
    running.type("y")
    running.read_to("Got 42 b")
    assert running.process.wait(60) == 0


@pytest.mark.slow
def test_submit_offers_tools_to_code_with_a_flag(agent_stack, client, write):
    path = write(
        "a.toml",
        'model.steps = [{tool = "run_python", arguments.code = "sum_numbers(1, 2)"}, "{{result.stdout}}"]',
    )
    flags = ("--tools", "code", "--tools", path.with_name("tools.py"), "--call-from-code")

    submitted = agent_stack.cli("submit", "Go.", "--agent", path, *flags)

    assert client.job(submitted.stdout.strip()).result(120).text == "3\n"
