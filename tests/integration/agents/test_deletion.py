"""After a deletion, a job's words and files are nowhere: in Redis, its log, the store or a warm sandbox."""

import os
import time
from contextlib import closing, suppress

import pytest

from tests.support.stack import Stack, eventually, run_cli
from toolcell import Agent, NotFoundError, ScriptedModel, UsageError
from toolcell_runtime.ledger.script import key
from toolcell_runtime.store import collect_garbage

pytestmark = pytest.mark.slow


def holders(folder, word):
    """The files that hold the word."""
    found = []
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            found += [path.name] * (word.encode() in path.read_bytes())
    return found


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    options = ("--aof-use-rdb-preamble", "no")  # A log in plain text shows all that Redis holds.
    with closing(Stack(tmp_path_factory.mktemp("deletion"), redis_options=options)) as stack:
        yield stack


@pytest.fixture
def is_anywhere(stack, monkeypatch):
    """Whether a word is on disk, once the waits of the store and of the log are over."""
    redis, store = stack.redis.connection, stack.client().inner.services.store

    def search(word):
        redis.delete(key("chore", "rewrite_log"))
        with monkeypatch.context() as patch:
            for hours in (3, 6):
                patch.setattr(time, "time", lambda hours=hours: time.time_ns() / 1e9 + hours * 3600)
                collect_garbage(
                    store, lambda: filter(None, map(bytes.decode, redis.hvals(key("workspaces")))), 3600
                )
        for marks in stack.folder.rglob("condemned.json"):
            marks.unlink()
        return holders(stack.folder, word)

    return search


def test_a_deleted_jobs_prompt_and_files_go_and_the_job_that_continued_it_works(
    stack, is_anywhere, tools_path
):
    client = stack.client()
    model = ScriptedModel(("append", {"line": "private result"}), "Done.")
    agent = Agent(model, tools=[client.load(tools_path)])
    alone = client.submit(agent, "lonely prompt " * 3000, files={"a": "lonely file"}, key="lonely key")
    first = client.submit(agent, "private prompt", files={"a": "private file"})
    assert alone.result().ok and first.result().ok
    second = client.submit(Agent(ScriptedModel("Yes.")), "More.", after=first)
    assert second.result().ok and is_anywhere("lonely prompt") and is_anywhere("lonely file")

    assert (alone.delete(), first.delete()) == ([], [second.id])

    eventually(lambda: not is_anywhere("lonely"), every=0.3)
    with pytest.raises(NotFoundError):
        first.result()
    third = client.submit(Agent(ScriptedModel("Still.")), "And more.", after=second)
    assert "private prompt" in str(third.result().messages) and third.files.read("a") == b"private file"
    assert any(role.sandboxes for role in client.status().roles)

    second.delete(), third.delete()

    eventually(lambda: not is_anywhere("private"), every=0.3)
    assert "damaged" not in stack.logs()


def test_sub_agents_go_with_their_job_or_with_the_last_job_that_continued_it(stack, is_anywhere):
    client = stack.client()
    inner = Agent(ScriptedModel("Done."), instructions="hidden orders " * 2000).as_tool(name="inner")
    job = client.submit(
        Agent(ScriptedModel(("inner", {"prompt": "hidden task"}), "Done."), tools=[inner]), "Go."
    )
    later = client.submit(Agent(ScriptedModel("Yes.")), "More.", after=job.result())
    [child] = (client.job(event.job_id) for event in job.history() if event.type == "agent_started")
    with pytest.raises(UsageError, match=f"part of job {job.id}"):
        child.delete()

    job.delete()
    with pytest.raises(NotFoundError):
        child.state()
    assert later.result().ok and is_anywhere("hidden task")
    later.delete()

    eventually(lambda: not is_anywhere("hidden "), every=0.3)


def test_a_warm_sandbox_goes_with_the_workspace_that_it_holds(stack, tools_path):
    client = stack.client("warm")
    tools, workspace = client.load(tools_path, env={"FOR": "warm"}), client.workspace({"log.txt": "held"})
    assert tools.call("read_log", workspace=workspace).output == "held"

    def count():
        return sum(role.sandboxes.get(tools.inner.spec.source.id, 0) for role in client.status().roles)

    before = eventually(lambda: count() > 1 and count())  # The load left one too.
    workspace.delete()

    eventually(lambda: count() < before, every=0.3)


def test_a_deleted_session_leaves_neither_its_files_nor_its_save(stack, is_anywhere):
    session = stack.client().session(files={"a": "session file"})
    assert session.run_python("x = 'session variable'").ok
    session.fork().delete()  # Forking saves it.
    assert is_anywhere("session file")

    session.delete()

    eventually(lambda: not is_anywhere("session file") and not is_anywhere("session variable"), every=0.3)
    assert not [
        name for name in stack.redis.connection.hkeys(key("workspaces")) if session.id.encode() in name
    ]


def test_the_embedded_redis_rewrites_its_log_with_no_role_running(tmp_path):
    env = {"TOOLCELL_HOME": str(tmp_path), "TOOLCELL_REDIS_URL": ""}
    word = os.urandom(8).hex()
    job = run_cli("submit", word, "--model", "google:gemini-3.8-flash", env=env).stdout.strip()
    assert holders(tmp_path, word)

    assert run_cli("delete", job, env=env).stdout == f"Deleted job {job}.\n"

    eventually(lambda: not holders(tmp_path, word), every=0.1)
