"""Reading an agent file, laying flags over it, and agreeing to it. No service is needed."""

import inspect
import json
import re

import pytest

from tests.support.components import PROJECT
from tests.support.stack import run_cli
from toolcell import Agent, AsyncClient, ScriptedModel, TextCalls, UsageError, code_tools
from toolcell.cli.agent_file import tables
from toolcell.cli.agent_file.consent import asked_by, require_consent, trust_agent
from toolcell.cli.agent_file.reading import read_agent_file
from toolcell.cli.agent_options import AgentOptions, RequestOptions
from toolcell.cli.agents import _lay_over, read_request


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "my prøject").mkdir()
    for name in ("tools.py", "mcp.json", "support.md"):
        (folder / name).write_text("{}")
    return folder


def read(folder, text, name="agent.toml"):
    (folder / name).write_text(text, "utf-8")
    return read_agent_file(folder / name)


def parameters(function):
    return inspect.signature(function).parameters.keys() - {"self"}


def test_a_file_can_say_all_that_an_agent_and_its_tools_take():
    # `allow` is for functions, which a file names as toolsets. The terminal stands for `on_approval`.
    elsewhere = {"model", "tools", "allow", "on_approval", "client"}
    assert tables.AgentTable().plain_arguments().keys() == parameters(Agent) - elsewhere
    for function, table in [
        (Agent.as_tool, tables.AgentInFile),
        (code_tools, tables.CodeTools),
        (AsyncClient.load, tables.ToolFile),
        (AsyncClient.load_mcp_config, tables.ServerFile),
        (ScriptedModel, tables.Script),
        (TextCalls, tables.NamedModel),
    ]:
        assert parameters(function) - {"model"} <= table.model_fields.keys(), function


def test_every_key_that_a_file_takes_is_used():
    tools = {"toolsets", "code_tools", "hosted_tools", "caller_tools", "agents"}
    renamed = {"output_schema", "output_schema_file", "instructions_file", "description", "model"}
    assert (
        tables.AgentTable.model_fields.keys() - tools - renamed
        <= tables.AgentTable().plain_arguments().keys()
    )


def test_the_manuals_files_are_read_as_windows_saves_them(folder):
    page = (PROJECT / "docs/agent-files.md").read_text("utf-8")
    for name, text in re.findall(r"```toml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "support.md").write_bytes("Sé breve.".encode("utf-8-sig"))

    support = read_agent_file(folder / "support.toml")

    assert support.table.plain_arguments()["instructions"] == "Sé breve."
    assert [each.path for each in support.table.toolsets] == [folder / "tools.py", folder / "mcp.json"]
    adder, editor = (each.table for each in support.agents)
    assert (adder.name, adder.description, editor.name) == ("adder", "Does sums.", "editor")
    assert adder.model.spec == ScriptedModel(("sum_numbers", {"a": 15, "b": 27}), "It is {{result}}.").spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_step = 3", "`max_step` is not a key that can be there. Did you mean 'max_steps'?"),
        ("tools = []", "Did you mean 'toolsets'?"),
        ('max_steps = "3"', '`max_steps` must be a whole number, not "3".'),
        ("max_steps = true", "`max_steps` must be a whole number, not true."),
        ("max_cost = nan", "`max_cost` is invalid."),
        ("model = 3", "`model` must be a text, in quotes, not 3."),
        ('model = "gemini-3"', "`model` is invalid. Name the model as PROVIDER:MODEL"),
        ('model = {name = "vllm:x", format = "hermes"}', "need `text_calls = true`"),
        ("model.steps = [{tool = 'a', argument = {}}]", "`model.steps[0].argument` is not a key"),
        ("[model]\nsteps = ['Hi.']\nmax_steps = 2", "move it above this [table]"),
        ('toolsets = ["tool.py"]', "`toolsets[0]` is invalid. There is no "),
        ('toolsets = ["code"]', "write a [code_tools] table"),
        ('[toolsets]\npath = "tools.py"', "`toolsets` must be a list"),
        (
            '[[toolsets]]\npth = "tools.py"',
            "`toolsets[0].pth` is not a key that can be there. Did you mean 'path'?",
        ),
        ("[[toolsets]]\nallow = []", "`toolsets[0]` needs a `path`."),
        ('toolsets = [{path = "tools.py", allow = ["netwrk"]}]', "`toolsets[0].allow` is invalid."),
        ('toolsets = [{path = "mcp.json", allow = ["network"]}]', "`toolsets[0].allow` must be a table"),
        (
            'code_tools.calls = [{path = "tools.py", env = {A = 1}}]',
            "`code_tools.calls[0].env.A` must be a text",
        ),
        ("settings.temprature = 1", "Did you mean 'temperature'?"),
        ('approval.add = "yes"', "`approval.add` is invalid. Input should be 'allow', 'ask' or 'deny'."),
        ('instructions = "A."\ninstructions_file = "support.md"', "Leave one out."),
        ('[[agents]]\ninstructions = "A."', "`agents[0]` needs a `name`, or else a `file`."),
        (
            '[[agents]]\nname = "a"\nmodl = "x"',
            "`agents[0].modl` is not a key that can be there. Did you mean 'model'?",
        ),
        ('agents = ["agent.toml"]', "its own sub-agent (agent.toml > agent.toml)"),
        ("name = ", "is not valid TOML"),
        ("output_schema" + ".a" * 300 + " = 1", "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_place(folder, text, message):
    with pytest.raises(UsageError, match=rf"agent\.toml.*{re.escape(message)}"):
        read(folder, text)


def test_a_cycle_through_a_link_is_refused_and_a_file_used_twice_is_not(folder):
    read(folder, "", "leaf.toml")
    assert len(read(folder, 'agents = ["leaf.toml", {file = "leaf.toml", name = "other"}]').agents) == 2

    (folder / "link.toml").symlink_to("agent.toml")
    (folder / "leaf.toml").write_text('agents = ["link.toml"]')
    with pytest.raises(UsageError, match=r"agent\.toml > leaf\.toml > link\.toml"):
        read_agent_file(folder / "agent.toml")


def test_files_that_multiply_are_refused_before_they_are_all_read(folder):
    (folder / "40.toml").touch()
    for level in range(1, 40):
        (folder / f"{level}.toml").write_text(f"agents = {[f'{level + 1}.toml'] * 3}")
    with pytest.raises(UsageError, match="200 sub-agents"):
        read_agent_file(folder / "1.toml")


def test_flags_replace_values_and_waivers_and_keep_the_rest(folder):
    text = """
    name = "own"
    max_steps = 5
    settings = { temperature = 1, seed = 7 }
    approval = { delete_file = "allow", drop_table = "deny", send = "allow" }
    """
    flags = AgentOptions(max_steps=2, settings=["temperature=0", "thinking=low"], approval=["d*=ask"])

    arguments = _lay_over(read(folder, text).table.plain_arguments(), flags)

    assert (arguments["name"], arguments["max_steps"]) == ("own", 2)
    assert arguments["settings"] == {"temperature": 0, "seed": 7, "thinking": "low"}
    assert arguments["approval"] == {"drop_table": "deny", "send": "allow", "d*": "ask"}


def test_a_files_rule_does_not_soften_a_flags_denial(folder):
    table = read(folder, 'approval = { drop_table = "ask", send = "ask" }').table

    arguments = _lay_over(table.plain_arguments(), AgentOptions(approval=["d*=deny", "s*=allow"]))

    assert arguments["approval"] == {"d*": "deny", "s*": "allow", "send": "ask"}


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ('toolsets = [{path = "tools.py", allow = ["secret:KEY"]}]', "tools.py' is granted 'secret:KEY'"),
        ('toolsets = [{path = "mcp.json", allow.git = ["network"]}]', "The server 'git'"),
        ('toolsets = [{path = "mcp.json", share = [".."]}]', "get a copy of"),
        ('code_tools.allow = ["network"]', "The model's code is granted 'network'"),
        ('code_tools.calls = [{path = "tools.py", allow = ["network"]}]', "is granted 'network'"),
        ('approval."*" = "allow"', "match '*' run without asking"),
        ('hosted_tools = ["web_fetch"]', "outside any sandbox"),
        ('instructions_file = "../diary.txt"', "diary.txt', which is outside"),
        ('instructions_file = "link.md"', "diary.txt', which is outside"),
        ('instructions_file = ".env"', "likely a credential"),
        ('agents = ["../diary.txt"]', "diary.txt', which is outside"),
        ('[[agents]]\nname = "a"\napproval.x = "allow"', "In the sub-agent 'a': Tools that match 'x'"),
    ],
)
def test_what_reaches_beyond_the_folder_or_waives_approval_needs_consent(folder, capsys, text, asked):
    (folder.parent / "diary.txt").touch()
    (folder / ".env").write_text("KEY=value")
    (folder / "link.md").symlink_to("../diary.txt")
    file = read(folder, text)

    with pytest.raises(UsageError, match="toolcell trust --agent"):
        require_consent(file, is_given=False)
    assert asked in capsys.readouterr().err
    require_consent(file, is_given=True)
    assert asked in capsys.readouterr().err


def test_trust_lasts_until_the_file_asks_for_something_else(folder):
    assert asked_by(read(folder, 'toolsets = ["tools.py"]\napproval."*" = "ask"\n[code_tools]')) == []

    trust_agent(read(folder, 'code_tools.allow = ["packages"]'), yes=True)
    require_consent(read(folder, 'instructions = "New."\ncode_tools.allow = ["packages"]'), is_given=False)
    for text, name in [('["packages", "network"]', "agent.toml"), ('["packages"]', "copy.toml")]:
        with pytest.raises(UsageError, match="you have not agreed"):
            require_consent(read(folder, f"code_tools.allow = {text}", name), is_given=False)


@pytest.mark.slow
def test_the_trust_command_agrees_to_a_file_and_takes_that_back(folder):
    file = read(folder, 'code_tools.allow = ["network"]')

    assert run_cli("trust", "--agent", file.path).returncode == 2
    trusted = run_cli("trust", "--agent", "agent.toml", "--yes", "--json", cwd=folder)
    assert json.loads(trusted.stdout)["asks"] == asked_by(file)
    require_consent(file, is_given=False)

    run_cli("trust", "--agent", file.path, "--revoke")
    with pytest.raises(UsageError, match="you have not agreed"):
        require_consent(file, is_given=False)


def test_a_runs_files_and_context_are_checked_by_name(folder):
    for options, message in [
        (RequestOptions(history=folder / "none.json"), "Cannot read .*none.json"),
        (RequestOptions(history=folder / "mcp.json"), "mcp.json must hold a list of messages"),
        (RequestOptions(images=[folder / "support.md"]), "support.md is not a whole PNG"),
        (RequestOptions(context="user=ada"), "--context is not JSON"),
        (RequestOptions(context="[]"), "--context must be a JSON object"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_request("Hi.", options)
