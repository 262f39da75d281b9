"""Code calls tools over HTTP and through `toolcell mcp`, and calls the tools of MCP servers."""

import asyncio
import json
import os
import sys

import mcp
import pytest

from tests.integration.nested.conftest import SHOP
from tests.support.components import PROJECT
from tests.support.server import TOKENS, Server
from toolcell import Agent, ScriptedModel, code_tools

pytestmark = pytest.mark.slow

NOTEBOOK = PROJECT / "tests/integration/interop/notebook_server.py"
NOTES = "note(line='a'); print(note(line='b')['notes'])"


def test_a_jobs_cells_share_an_mcp_servers_state_with_the_model(client):
    notebook = client.load_mcp(["python", str(NOTEBOOK)]).only("note")
    model = ScriptedModel(("note", {"line": "first"}), ("run_python", {"code": NOTES}), "{{result.stdout}}")
    agent = Agent(model, tools=[notebook, code_tools(calls=[notebook])])

    assert agent.run("Go.").text == "['first', 'a', 'b']\n"


@pytest.mark.parametrize("mode", ["2026-07-28", "legacy"])
def test_an_mcp_client_is_asked_about_each_destructive_call_of_one_cell(nested_stack, mode):
    words = ["-m", "toolcell", "mcp", "--call-from-code", "--tools", "code", "--tools", str(SHOP)]
    words += [
        "--tools",
        f"mcp:python {NOTEBOOK}",
        f"--allow={SHOP}=filesystem",
        f"--allow={SHOP}=secret:SHOP_KEY",
    ]
    server = mcp.StdioServerParameters(command=sys.executable, args=words, env=os.environ | nested_stack.env)
    cell = f"{NOTES}\nfor _ in range(2):\n  try: print(refund(1))\n  except ToolError as error: print(error)"
    questions = []

    async def person(_, params):
        questions.append(params.message)
        return mcp.types.ElicitResult(action="accept", content={"approve": len(questions) == 1})

    async def converse():
        async with mcp.Client(server, mode=mode, elicitation_callback=person) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert (
                "add" not in tools
                and "def add(a: int, b: int = 1) -> int:" in tools["run_python"].description
            )
            return (await client.call_tool("run_python", {"code": cell})).content[0].text

    said = json.loads(asyncio.run(converse()))["stdout"].splitlines()
    assert said == ["['a', 'b']", "Refunded 1.", "refund: denied: A person denied this call."]
    assert questions == ['Run refund with {"order": 1}?'] * 2


def test_over_http_a_session_calls_its_own_tenants_toolsets(nested_stack):
    tools = {"file": ("tools.py", (PROJECT / "examples/tools.py").read_bytes())}
    with (
        Server(nested_stack) as server,
        server.http(TOKENS["bakery"]) as bakery,
        server.http(TOKENS["florist"]) as florist,
    ):
        body = {"calls": [bakery.post("/v1/toolsets", files=tools).json()["id"]]}
        assert florist.post("/v1/sessions", json=body).status_code == 404
        path = f"/v1/sessions/{bakery.post('/v1/sessions', json=body).json()['id']}"
        result = bakery.post(f"{path}/python", json={"code": "sum_numbers(15, 27)"}).json()
        bakery.delete(path)
    assert result["output"]["stdout"] == "42.0\n"
