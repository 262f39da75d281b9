import pytest

from tests.support.stack import eventually
from toolcell import Agent, LoadError, ScriptedModel, UsageError
from toolcell_proto.limits import MB


def test_a_job_with_a_field_past_its_limit_is_not_submitted(stack):
    client = stack.client("verbose")
    with pytest.raises(UsageError, match="The agent's instructions cannot be over 16 MB"):
        client.submit(Agent(ScriptedModel("Hello."), instructions="x" * 100 * MB), "Go.")
    with pytest.raises(UsageError, match="The model's options cannot be over 32 MB"):
        client.submit(Agent(ScriptedModel("x" * 33 * MB)), "Go.")
    assert not client.jobs()


def test_what_a_caller_puts_in_a_toolset_or_a_session_is_limited(client, tools_path):
    with pytest.raises(UsageError, match="The toolset's image cannot be over 4 kB"):
        client.load(tools_path, image="x" * 5000)
    with pytest.raises(UsageError, match="image cannot be over 4 kB"):
        client.session(image="x" * 5000)
    with pytest.raises(UsageError, match="The toolset's grants cannot be over 1 MB"):
        client.load(tools_path, allow=[f"scope:{number:0120}" for number in range(10_000)])
    with pytest.raises(UsageError, match="The server's command cannot be over 1 MB"):
        client.load_mcp("x" * 100 * MB)


def test_what_a_toolset_says_of_itself_is_limited(client, tmp_path):
    source = f'from toolcell import tool\n@tool\ndef talk() -> None:\n    "{"word " * 300_000}"\n'
    (tmp_path / "talk.py").write_text(source)
    with pytest.raises(LoadError, match="The tool talk's description cannot be over 1 MB"):
        client.load(tmp_path / "talk.py")


def test_the_command_line_gives_the_same_refusal(stack, tools_path):
    ran = stack.cli("tools", tools_path, "--image", "x" * 5000)
    assert (ran.returncode, ran.stderr) == (
        2,
        "Error: The toolset's image cannot be over 4 kB. Shorten it.\n",
    )


def test_a_decisions_fields_are_limited_and_the_call_still_waits(client, tools):
    job = client.submit(Agent(ScriptedModel(("wipe", {"name": "a"}), "Done."), tools=[tools]), "Go.")
    [request] = eventually(lambda: job.pending)
    with pytest.raises(UsageError, match="The decision's reason cannot be over 1 MB"):
        job.deny(request.call_id, "x" * (MB + 1))
    with pytest.raises(UsageError, match="The decision's by cannot be over 4 kB"):
        job.approve(request.call_id, by="x" * 5000)
    job.deny(request.call_id, "x" * MB)
    assert job.result().text == "Done."
