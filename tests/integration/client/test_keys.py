"""A key makes a request safe to repeat, and never stands for a different one."""

import uuid
from pathlib import Path

import pytest

from toolcell import Agent, ScriptedModel, UsageError

SENDER = """
import os
from toolcell import tool

@tool
def send(text: str = "") -> str:
    return f"{CHANNEL} {os.urandom(8).hex()}"

CHANNEL = %r
"""


@pytest.fixture
def key():
    return str(uuid.uuid4())


@pytest.fixture
def load_sender(client, tmp_path):
    def load(name, channel):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(SENDER % channel)
        return client.load(tmp_path / name)

    return load


def test_a_calls_key_is_refused_for_other_arguments_or_another_context(tools, key):
    assert tools.call("add", {"a": 1, "b": 2}, key=key).output == 3
    with pytest.raises(UsageError, match=f"{key}.*add.*differs in its arguments"):
        tools.call("add", {"a": 10, "b": 20}, key=key)
    with pytest.raises(UsageError, match="differs in its context"):
        tools.call("add", {"a": 1, "b": 2}, context={"user": 2}, key=key)
    assert tools.call("add", '{ "b": 2, "a": 1 }', key=key).output == 3


@pytest.mark.parametrize("names", [("mail.py", "sms.py"), ("mail/tools.py", "sms/tools.py")])
def test_one_key_runs_the_tool_of_each_toolset_once(load_sender, key, names):
    toolsets = load_sender(names[0], "mail"), load_sender(names[1], "sms")
    first, again = ([each.call("send", key=key).output for each in toolsets] for _ in range(2))

    assert ([output.split()[0] for output in first], again) == (["mail", "sms"], first)


def test_a_key_holds_when_its_toolset_is_edited_or_moved(client, load_sender, key):
    first = load_sender("one/tools.py", "mail").call("send", key=key).output
    edited = load_sender("one/tools.py", "mended")

    moved = load_sender("two/tools.py", "mended"), load_sender("two/tools.py", "again")
    for same in (edited, client.toolset(edited.id), *moved):
        assert same.call("send", key=key).output == first


def test_a_key_is_refused_where_a_toolset_may_be_a_later_release_or_another(
    client, key, tmp_path, monkeypatch
):
    def deploy(release):
        (tmp_path / release).mkdir()
        monkeypatch.chdir(tmp_path / release)
        Path("tools.py").write_text(SENDER % release)
        return client.load("tools.py")

    assert deploy("monday").call("send", key=key).ok
    with pytest.raises(UsageError, match="may be an earlier version"):
        deploy("tuesday").call("send", key=key)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("prompt", {"prompt": "Other."}),
        ("context", {"context": {"user": 2}}),
        ("files", {"files": {"a.txt": "edited"}}),
        ("group", {"group": "other"}),
        ("model", {"agent": Agent(ScriptedModel("Other."))}),
        ("instructions", {"agent": Agent(ScriptedModel("Hi."), instructions="Be brief.")}),
    ],
)
def test_a_jobs_key_is_refused_for_another_request(client, key, part, change):
    request = {"agent": Agent(ScriptedModel("Hi.")), "prompt": "Hi.", "files": {"a.txt": "one"}, "key": key}
    job = client.submit(**request)

    with pytest.raises(UsageError, match=f"job {job.id}.*differs in its {part}"):
        client.submit(**request | change)
    assert client.submit(**request).id == job.id


def test_a_key_holds_when_a_link_is_pointed_at_a_new_release(client, load_sender, key, tmp_path):
    def deploy(release):
        load_sender(f"{release}/tools.py", release)
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(release)
        return client.load(tmp_path / "current/tools.py").call("send", key=key).output

    assert deploy("monday") == deploy("tuesday")


def test_a_mended_tool_runs_again_with_the_same_key_for_its_service(client, key, tmp_path):
    def call(body):
        source = f"from toolcell import *\n@tool\ndef pay(ctx: ToolContext):\n    {body}\n"
        (tmp_path / "pay.py").write_text(source)
        return client.load(tmp_path / "pay.py").call("pay", key=key)

    failed = call("raise ToolFailure('broken', ctx.idempotency_key)")
    assert call("return ctx.idempotency_key").output == failed.error.message


def test_a_jobs_key_holds_for_an_edited_toolset_and_is_refused_for_another(client, load_sender, key):
    def submit(*toolset):
        return client.submit(Agent(ScriptedModel("Hi."), tools=[load_sender(*toolset)]), "Hi.", key=key).id

    assert submit("mail.py", "mail") == submit("mail.py", "mended")
    with pytest.raises(UsageError, match="differs in its toolsets"):
        submit("sms.py", "sms")


@pytest.mark.parametrize("scopes", [("tenant", "group"), ("group", "tenant")])
def test_a_key_names_one_job_of_a_group_whatever_its_scope(client, key, scopes):
    agent = Agent(ScriptedModel("Hi."))
    first, second = (client.submit(agent, "Hi.", key=key, key_scope=each, group=key) for each in scopes)

    assert first.id == second.id


def test_a_key_with_the_same_files_gives_the_same_workspace(client, key):
    first, again, other = (client.workspace({"a.txt": text}, key=key).id for text in ("one", "one", "two"))

    assert first == again != other


def test_a_misspelt_key_scope_is_refused(client):
    with pytest.raises(UsageError, match='key_scope is "tenant" or "group", not \'groups\''):
        client.submit(Agent(ScriptedModel("Hello.")), "Hi.", key="a", key_scope="groups", group="b")
